"""What a fit optimises besides the objects' arrays, and what the patterns of `fit.optimize` select."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from renderkit.errors import join_truncated, suggestion
from renderkit.primitives.base3d import Primitive3D
from renderkit.scene.module import RenderRequest, Scene, get_background, get_camera, rebuild
from renderkit.train.config import OptionError
from renderkit.train.data import Dataset
from renderkit.train.optim import ParamGroup
from renderkit.train.scene_params.base import Deltas, SceneParam
from renderkit.train.scene_params.camera import CameraParam
from renderkit.train.scene_params.transform import TransformParam

BACKGROUND = "image.background"
# In the target's peaks. The background then moves as fast as an object's colours.
_BACKGROUND_UNIT = 2.0


class BackgroundParam(SceneParam):
    """The background colour. A grey one takes on colour if the data has any."""

    def __init__(self, start: list[float], data: Dataset) -> None:
        self.start = torch.tensor(start, device=data.device)
        self.unit = _BACKGROUND_UNIT * (data.target.peak if data.target else 1)
        self.sizes = {BACKGROUND: data.target.color_channels if data.target else 3}

    def apply(self, request: RenderRequest, deltas: Deltas) -> RenderRequest:
        return replace(request, background=self._color(deltas))

    def values(self, deltas: Deltas) -> dict[str, Any]:
        return {BACKGROUND: self._color(deltas).tolist()}

    def _color(self, deltas: Deltas) -> Tensor:
        return (self.start + self.unit * deltas[BACKGROUND]).float()


class SceneParams:
    """The scene parameters that are named. They remember how the scene began, so syncing changes no step."""

    def __init__(self, scene: Scene, data: Dataset, names: Collection[str]) -> None:
        self.scene, self.background, self.camera = scene, get_background(scene), None
        self.params: list[SceneParam] = []
        if self.background and BACKGROUND in names:
            self.params.append(BackgroundParam(self.background, data))
        if names and (scene_camera := get_camera(scene)):
            self.camera = scene_camera.resolve(scene.size)
            if any(name in names for name in CameraParam.names(self.camera)):
                self.params.append(
                    CameraParam(self.camera, scene.size, scene_camera.bounds, names, data.device)
                )
            for name, model in _objects_3d(scene).items():
                if any(key in names for key in TransformParam.names(name)):
                    self.params.append(TransformParam(name, model, self.camera, names, data.device))
        self.sizes = {name: size for param in self.params for name, size in param.sizes.items()}
        self.groups = dict.fromkeys(self.sizes, ParamGroup(0.01) if data.target else ParamGroup(0.005, 0.01))

    def apply(self, request: RenderRequest, deltas: Mapping[str, Tensor]) -> RenderRequest:
        doubles = {name: deltas[name].double() for name in self.sizes}
        for param in self.params:
            request = param.apply(request, doubles)
        return request

    @torch.no_grad()
    def values(self, deltas: Mapping[str, Tensor]) -> dict[str, Any]:
        doubles = {name: deltas[name].double() for name in self.sizes}
        return {key: value for param in self.params for key, value in param.values(doubles).items()}

    def sync_to_scene(self, deltas: Mapping[str, Tensor]) -> None:
        if not (values := self.values(deltas)):
            return

        def under(prefix: str) -> dict[str, Any]:
            return {
                key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)
            }

        for name, model in _objects_3d(self.scene).items():
            if keys := under(f"objects.{name}.transform."):
                model.set_transform(model.spec.transform.model_copy(update=keys))
        camera = self.camera and self.camera.model_copy(update=under("camera."))
        rebuild(self.scene, camera, values.get(BACKGROUND, self.background))


def select_parameters(scene: Scene, data: Dataset, patterns: Sequence[str], *, densifies: bool) -> list[str]:
    """The names of the arrays and then the scene parameters that the patterns match.

    A name stands for all that lies under it, but a scene parameter has to be spelled out.
    """
    arrays, selected = [name for name, _ in scene.named_parameters()], set()
    others: list[str] = []
    for index, pattern in enumerate(patterns):
        if not (matches := _match(pattern, arrays)):
            others = [] if densifies else _scene_param_names(scene, data)
            if pattern.startswith(("camera", "image")):
                matches = _match(pattern, others)
            elif "transform" in pattern:
                matches = _match(pattern, (name for name in others if name.startswith("objects.")))
        if not matches:
            advice = _advice(pattern, scene, data, arrays + others, densifies)
            raise OptionError(("optimize", index), f"{pattern!r} names no parameter{advice}")
        selected |= matches
    return [name for name in arrays + others if name in selected]


def is_selected(name: str, patterns: Sequence[str]) -> bool:
    """Whether any of the patterns matches an array's dotted name."""
    return any(_match(pattern, [name]) for pattern in patterns)


def _scene_param_names(scene: Scene, data: Dataset) -> list[str]:
    names = [] if get_background(scene) is None else [BACKGROUND]
    if data.target and (camera := get_camera(scene)):
        names += CameraParam.names(camera.resolve(scene.size))
    return names + [key for name in _objects_3d(scene) for key in TransformParam.names(name)]


def _objects_3d(scene: Scene) -> dict[str, Primitive3D]:
    return {name: model for name, model in scene.objects.items() if isinstance(model, Primitive3D)}


def _match(pattern: str, names: Iterable[str]) -> set[str]:
    expression = re.compile(".*".join(map(re.escape, re.split(r"\*+", pattern))) + r"(\..*)?")
    return set(filter(expression.fullmatch, names))


def _advice(pattern: str, scene: Scene, data: Dataset, names: list[str], densifies: bool) -> str:
    """The likeliest reason that a pattern matches nothing, and the names that lie nearest."""
    camera, reason = get_camera(scene), ""
    of_camera, of_image = pattern.startswith("camera"), pattern.startswith("image")
    if of_camera and not data.target:
        reason = ", as a capture's cameras are corrected by `fit.refine`"
    elif densifies and (of_camera or of_image or "transform" in pattern):
        reason = ", as the object has no values and is initialised from the target, or has a `count` to reach"
    elif not camera and (of_camera or "transform" in pattern):
        reason = ", as the objects are 2D"
    elif camera and of_camera and camera.spec.keyframes:
        reason = ", as the camera has `keyframes`"
    elif of_image and get_background(scene) is None:
        reason = ", as the background is transparent"
    parent = pattern.rpartition(".")[0]
    siblings = [name for name in names if name.startswith(f"{parent}.")]
    # A key that cannot be fitted, such as `camera.near`, resembles its siblings without being a typo for one.
    typo = suggestion(
        pattern.removeprefix(f"{parent}."), (name.removeprefix(f"{parent}.") for name in siblings)
    )
    if not reason and ("did you mean" in typo or not siblings):
        return suggestion(pattern, siblings or names)
    return f"{reason}; these can be fitted: {join_truncated(siblings or names) or 'none'}"
