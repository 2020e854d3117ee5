"""From a job to a scene and the stepper that will optimise it."""

import warnings
import zlib
from dataclasses import dataclass, replace

import numpy as np
import torch

from renderkit.fitting.autograd import AutogradStepper
from renderkit.fitting.job import Job
from renderkit.fitting.legacy.scene import build_legacy_scene
from renderkit.fitting.names import optimised
from renderkit.io.images.buffer import ImageBuffer
from renderkit.io.images.profiles import same_color_space, to_srgb
from renderkit.primitives import recipe_class
from renderkit.primitives.goal import Goal
from renderkit.primitives.schema3d import Object3DSpec
from renderkit.primitives.stepper import Stepper
from renderkit.scene.build import build_scene
from renderkit.scene.camera_schema import CameraSpec
from renderkit.scene.color import convert_to_srgb
from renderkit.scene.module import Scene, frame_pixels, get_background, get_color_space, resize
from renderkit.scene.schema import DEFAULT_SIZE, FitSpec

_SCENE_STEPS = 1000


@dataclass(frozen=True)
class Setup:
    """A job on its device, with the defaults filled in."""

    job: Job
    fit: FitSpec
    picture: ImageBuffer
    """The target, with the channels that the scene draws."""
    goal: Goal
    scene: Scene | None
    """None if it is to be started from the target."""

    def fingerprint(self) -> int:
        """A checksum of the target, the mask, the camera and the start values. Call it before any step.

        It takes the images' values as stored, so it does not depend on how their colours are converted.
        """
        picture, weights = self.job.stored
        if self.scene is not None:
            picture = self.picture if picture is self.job.picture else _as_drawn_by(self.scene, picture)
        arrays = [picture.pixels, weights]
        if self.scene is not None:
            arrays += [value.detach().cpu().numpy() for value in self.scene.parameters()]
        checksum = zlib.crc32(repr((picture.pixels.shape, self.job.source.spec.image.background)).encode())
        if camera := self.job.source.spec.camera:
            checksum = zlib.crc32(camera.model_dump_json(exclude_defaults=True).encode(), checksum)
        for array in arrays:
            if array is not None:
                checksum = zlib.crc32(np.ascontiguousarray(array).reshape(-1).data, checksum)
        return checksum

    def in_one_color_space(self) -> "Setup":
        """With the scene and the target both converted to sRGB, if their profiles differ.

        A scene with no profile takes the target's if all of it is fitted, as its values are only a start.
        """
        job, scene = self.job, self.scene
        if scene is None:
            return self
        color = get_color_space(scene)
        adopts = not (color.profile or color.transforms or "optimize" in job.source.spec.fit.model_fields_set)
        if adopts or same_color_space(color.profile, job.picture.profile):
            return self
        convert_to_srgb(scene)
        job = replace(job, picture=to_srgb(job.picture, job.source.spec.fit.target))
        picture = _as_drawn_by(scene, job.picture)
        return replace(self, job=job, picture=picture, goal=_goal(job, picture, self.goal.values.device))

    def start(self) -> tuple[Scene, Stepper]:
        """Chooses the start values, if the scene has none."""
        source, fit, scene, recipe = self.job.source, self.fit, self.scene, None
        if scene is None:
            ((name, spec),) = source.spec.objects.items()
            assert fit.count
            recipe = recipe_class(spec.type)(spec, self.goal, count=fit.count, steps=fit.steps, seed=fit.seed)
            model = recipe.start()
            camera = CameraSpec(**block) if (block := recipe.camera()) else None
            scene = Scene({name: model}, self.goal.size, None if self.goal.has_alpha else [0.0], camera)
            scene.to(self.goal.values.device)
        get_color_space(scene).profile, get_color_space(scene).emissive = (
            self.job.picture.profile,
            self.picture.emissive,
        )
        names = optimised(source, scene, from_target=recipe is not None)
        all_by_l2 = not (fit.loss.l1 or fit.loss.ssim) and len(names) == len(list(scene.parameters()))
        fused = recipe.fused_stepper(model, fit.loss.l2) if recipe and all_by_l2 else None
        warns = "optimize" in source.spec.fit.model_fields_set
        return scene, fused or AutogradStepper(scene, self.goal, fit.loss, names, recipe, warns=warns)


def set_up(job: Job, device: torch.device, *, legacy: bool = False) -> Setup:
    """`legacy` is for a fit that renderkit 0.1.0 began."""
    source, fit = job.source, job.source.spec.fit
    if not job.starts_from_target:
        in_space = any(isinstance(spec, Object3DSpec) for spec in source.spec.objects.values())
        build = build_legacy_scene if legacy else build_scene
        scene = build(source, device, DEFAULT_SIZE if in_space else job.picture.size)
        resize(scene, job.picture.size)
        picture = _as_drawn_by(scene, job.picture)
        defaults = {"steps": fit.steps or (None if fit.time else _SCENE_STEPS)}
        return Setup(job, fit.model_copy(update=defaults), picture, _goal(job, picture, device), scene)
    ((name, spec),) = source.spec.objects.items()
    recipe = recipe_class(spec.type)
    if given := spec.model_fields_set & {*recipe.OWN_KEYS, *spec.ARRAYS}:
        raise source.error(
            ("objects", name, min(given)),
            f"is chosen by the fit, as the object has no `{spec.ARRAYS[0]}`, `file` or `random`",
        )
    if given := source.spec.image.model_fields_set:
        raise source.error(("image", min(given)), "comes from the target; set it when you render the result")
    if source.spec.camera:
        raise source.error(("camera",), "comes from the target; set it when you render the result")
    goal = _goal(job, job.picture, device)
    defaults = {
        "count": fit.count or recipe.default_count(goal),
        "steps": fit.steps or (None if fit.time else recipe.default_steps(goal)),
    }
    return Setup(job, fit.model_copy(update=defaults), job.picture, goal, None)


def _goal(job: Job, picture: ImageBuffer, device: torch.device) -> Goal:
    values = torch.from_numpy(picture.premultiply()).to(device).permute(2, 0, 1).contiguous()
    if job.weights is None:
        return Goal(values, None)
    weights = torch.from_numpy(job.weights).to(device).contiguous()
    return Goal(values * (weights > 0), weights)


def _as_drawn_by(scene: Scene, target: ImageBuffer) -> ImageBuffer:
    """The target over the scene's background, or with alpha if it has none; in RGB if the scene is."""
    background = get_background(scene)
    if background is not None and target.has_alpha:
        target = target.over(np.array(background, np.float32))
    with torch.no_grad():
        channels = frame_pixels(scene, scene.render(size=(1, 1))).shape[2]
    if channels < 3 and target.color.shape[2] == 3:
        advice = "give its colours by name or as [r, g, b]"
        warnings.warn(f"the scene has only grey levels, and the target has colour; {advice}", stacklevel=2)
    return target.expand_channels(rgb=channels >= 3, alpha=background is None)
