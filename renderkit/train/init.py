"""The scene that a trainer starts from: one initialised from the data, or one with values brought in line."""

import warnings
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from renderkit.errors import InputError
from renderkit.geometry.sim3 import Similarity
from renderkit.io.images.buffer import ImageBuffer
from renderkit.io.splats.data import sh_rest_count
from renderkit.primitives import DEFAULT_CAPTURE_TYPE, DEFAULT_TYPE, spec_class
from renderkit.primitives.base3d import Primitive3D
from renderkit.primitives.fields import ObjectSpec
from renderkit.primitives.schema3d import Transform
from renderkit.scene.camera_schema import CameraSpec
from renderkit.scene.module import (
    Scene,
    frame_pixels,
    get_background,
    get_camera,
    get_color_space,
    get_to_capture,
    rebuild,
    resize,
    set_to_capture,
)
from renderkit.scene.schema import FitSpec
from renderkit.train import config as configs
from renderkit.train.data import Dataset
from renderkit.train.strategies import is_preset_for, preset_strategy
from renderkit.train.strategies.base import PresetStrategy, Strategy
from renderkit.train.target_image import MaskedImage

# The near plane in a capture's normalised coordinates.
NEAR = 0.02
# Two normalisations of one capture that differ by less are the same, but for rounding.
_SAME_COORDINATES = 1e-7


def initialize(
    data: Dataset,
    type: str | None = None,
    *,
    count: int | None = None,
    steps: int | None = None,
    sh_degree: int | None = None,
    seed: int | None = None,
    strategy: Strategy | None = None,
) -> Scene:
    """The scene that `renderkit.fit` would start from, with these options.

    It has only some of the `count` primitives; a `Trainer` that is given the same count adds the rest.
    """
    if not (data.target or data.capture):
        raise InputError("data: must come from Dataset.from_image or from_capture; else use renderkit.load")
    type = type or (DEFAULT_TYPE if data.target else DEFAULT_CAPTURE_TYPE)
    strategy = initializer_for(type, data, strategy, None)
    config = configs.validate_options(count=count, steps=steps, sh_degree=sh_degree, seed=seed)
    config = configs.with_defaults(config, data, type)
    config.count = config.count or configs.default_count(data, type)
    name = configs.IMAGE_OBJECT if data.target else configs.CAPTURE_OBJECT
    background = data.capture.default_background if data.capture else None
    spec, strategy = spec_class(type)(type=type), strategy.for_background(data, background)
    return initialize_scene(name, spec, data, config, strategy, config.steps, background).to(data.device)


def initializer_for(
    type: str, data: Dataset, strategy: Strategy | None, values: dict[str, Any] | None
) -> PresetStrategy:
    """The caller's strategy if it derives from a preset of this type, and else the one that `values` name."""
    if isinstance(strategy, PresetStrategy) and is_preset_for(strategy, type, on_image=bool(data.target)):
        return strategy
    return preset_strategy(type, on_image=bool(data.target), values=values)


def initialize_scene(
    name: str,
    spec: ObjectSpec,
    data: Dataset,
    config: FitSpec,
    strategy: PresetStrategy,
    views: int | None,
    background: list[float] | None,
) -> Scene:
    """A scene of one new object, for a fit that will see this many views. `background` is for a capture.

    Only the object's arrays are on the data's device yet.
    """
    count = config.count or 0  # with `bpp`, there is none
    model = strategy.initialize(spec, data, count, strategy.schedule(views, count), config.seed)
    camera, model.is_initial = strategy.camera(data, count), True
    if target := data.target:
        background = None if target.has_alpha else [0.0]
        scene = Scene({name: model}, target.size, background, CameraSpec(**camera) if camera else None)
        adopt_color_space(scene, target.source.image)
        return scene
    capture = data.require_capture()
    default, size = capture.default_camera()
    scene = Scene({name: model}, size, background, CameraSpec(**default, near=NEAR, **camera))
    set_to_capture(scene, capture.to_capture)
    set_sh_degree(scene, configs.DEFAULT_SH_DEGREE if config.sh_degree is None else config.sh_degree)
    return scene


def adopt_color_space(scene: Scene, image: ImageBuffer) -> None:
    color = get_color_space(scene)
    color.profile, color.emissive = image.profile, image.emissive


@torch.no_grad()
def set_sh_degree(scene: Scene, degree: int) -> None:
    """Pads the SH of each object that can have them with zeros, or cuts them."""
    for _, model in scene.objects.items():
        if "harmonics" in model.PARAMETERS:
            arrays = model.arrays()
            harmonics = arrays.get("harmonics", arrays["colors"].new_zeros(model.count, 0, 3))
            padding = sh_rest_count(degree) - harmonics.shape[1]
            harmonics = functional.pad(harmonics, (0, 0, 0, padding)) if padding > 0 else harmonics
            model.set_arrays({"harmonics": harmonics[:, : sh_rest_count(degree)]})


def align(scene: Scene, data: Dataset) -> Dataset:
    """Gives a scene an image's size, or a capture's normalised coordinates. Its arrays keep their values.

    Returns the dataset, with an image in the channels that the scene renders.
    """
    if not (data.target or get_camera(scene)):
        raise InputError("scene: is 2D, so the views' cameras cannot see it")
    if data.capture:
        _move_to_capture(scene, data)
    if not (target := data.target):
        return data
    if scene.size != target.size:
        resize(scene, target.size)
    if target.color_channels == 3 and target.has_alpha == (get_background(scene) is None):
        return data
    image = match_channels_to(scene, target.source.image)
    if image.pixels.shape == target.source.image.pixels.shape:
        return data
    return Dataset.from_target(MaskedImage(image, target.source.weights), data.device)


def match_channels_to(scene: Scene, image: ImageBuffer) -> ImageBuffer:
    """The image over the scene's background, or with alpha if it has none; in RGB if the scene is."""
    background = get_background(scene)
    if background is not None and image.has_alpha:
        image = image.over(np.array(background, np.float32))
    with torch.no_grad():
        channels = frame_pixels(scene, scene.render(size=(1, 1))).shape[2]
    if channels < 3 and image.color.shape[2] == 3:
        advice = "give its colours by name or as [r, g, b]"
        warnings.warn(f"the scene has only grey levels, and the target has colour; {advice}", stacklevel=2)
    return image.expand_channels(rgb=channels >= 3, alpha=background is None)


def _move_to_capture(scene: Scene, data: Dataset) -> None:
    """Changes the objects' transforms, and takes the capture's default camera.

    A scene that has no transform to the capture is taken to be in the dataset's coordinates already.
    """
    capture = data.require_capture()
    change = capture.to_capture.inverse().compose(get_to_capture(scene) or capture.to_capture)
    set_to_capture(scene, capture.to_capture)
    camera = get_camera(scene)
    if not camera or np.abs(change.matrix() - np.eye(4)).max() < _SAME_COORDINATES:
        return
    for name, model in scene.objects.items():
        if any(key.startswith("transform.") for key in (model.animation.knots if model.animation else ())):
            raise InputError(
                f"objects.{name}: has keyframes of its transform, which cannot follow it into a capture's "
                "coordinates; set its `keyframes` to null"
            )
    for _, model in scene.objects.items():
        assert isinstance(model, Primitive3D)
        own = model.spec.transform
        total = change.compose(Similarity.from_trs(own.translate, own.rotate, own.scale, model.spec.up))
        rotate = total.euler_degrees((0, 0, 0)).tolist()
        model.spec = model.spec.model_copy(update={"up": "y"})
        model.set_transform(
            Transform.model_construct(scale=total.scale, rotate=rotate, translate=[*total.translation])
        )
    keys: dict[str, Any]
    keys, size = capture.default_camera()
    for key in ("near", "far", "blend_range"):
        if length := getattr(camera.spec, key):
            keys[key] = length * change.scale
    keys.setdefault("near", min(NEAR, keys.get("far", np.inf) / 2))
    resize(scene, size)
    rebuild(scene, CameraSpec(**keys), get_background(scene))
