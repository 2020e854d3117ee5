"""What a fit can vary besides the objects' arrays: the camera, the background and the transforms."""

from collections.abc import Collection
from typing import Any, ClassVar

import torch

from renderkit.fitting.knobs.background import Background
from renderkit.fitting.knobs.base import Knob, Offsets
from renderkit.fitting.knobs.camera import CameraKnob
from renderkit.fitting.knobs.transform import TransformKnob
from renderkit.primitives.base3d import Primitive3D
from renderkit.primitives.goal import Goal
from renderkit.scene.module import RenderRequest, Scene, get_background, get_camera, rebuild


def knob_names(scene: Scene) -> list[str]:
    names = [] if get_background(scene) is None else [Background.NAME]
    if rig := get_camera(scene):
        names += CameraKnob.names(rig.resolve(scene.size))
    return names + [name for owner in _in_space(scene) for name in TransformKnob.names(owner)]


def _in_space(scene: Scene) -> dict[str, Primitive3D]:
    return {name: model for name, model in scene.objects.items() if isinstance(model, Primitive3D)}


class Knobs:
    """Those that are named. They remember how the scene began, so publishing never changes the fit."""

    RATE: ClassVar[float] = 0.01

    def __init__(self, scene: Scene, goal: Goal, names: Collection[str]) -> None:
        self.scene, device = scene, goal.values.device
        self.knobs: list[Knob] = []
        self.models = _in_space(scene)
        self.camera, self.background = None, get_background(scene)
        if self.background and Background.NAME in names:
            self.knobs.append(Background(self.background, goal))
        if rig := get_camera(scene):
            self.camera = rig.resolve(scene.size)
            if any(name in names for name in CameraKnob.names(self.camera)):
                self.knobs.append(CameraKnob(self.camera, scene.size, rig.bounds, names, device))
            for owner, model in self.models.items():
                if any(name in names for name in TransformKnob.names(owner)):
                    self.knobs.append(TransformKnob(owner, model, self.camera, names, device))
        self.sizes = {name: size for knob in self.knobs for name, size in knob.sizes.items()}

    def applied(self, shot: RenderRequest, offsets: Offsets) -> RenderRequest:
        doubles = {name: offset.double() for name, offset in offsets.items()}
        for knob in self.knobs:
            shot = knob.applied(shot, doubles)
        return shot

    @torch.no_grad()
    def values(self, offsets: Offsets) -> dict[str, Any]:
        doubles = {name: offset.double() for name, offset in offsets.items()}
        return {key: value for knob in self.knobs for key, value in knob.values(doubles).items()}

    def publish(self, offsets: Offsets) -> None:
        if not (values := self.values(offsets)):
            return

        def under(prefix: str) -> dict[str, Any]:
            return {
                key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)
            }

        for owner, model in self.models.items():
            if keys := under(f"objects.{owner}.transform."):
                model.set_transform(model.spec.transform.model_copy(update=keys))
        camera = self.camera and self.camera.model_copy(update=under("camera."))
        rebuild(self.scene, camera, values.get(Background.NAME, self.background))
