"""The camera's keys."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from renderkit.fitting.knobs.base import Knob, Offsets
from renderkit.fitting.knobs.lens import Lens
from renderkit.fitting.knobs.pose import Aim, Pose
from renderkit.scene.camera_schema import CameraSpec
from renderkit.scene.framing import SceneBounds
from renderkit.scene.module import RenderRequest


class CameraKnob(Knob):
    @staticmethod
    def names(spec: CameraSpec) -> list[str]:
        """Of a resolved block."""
        keys = ("position", "look_at", "viewmat", "fov", "height", "K")
        return [] if spec.keyframes else [Pose.NAME, *(f"camera.{key}" for key in keys if getattr(spec, key))]

    def __init__(
        self,
        spec: CameraSpec,
        size: tuple[int, int],
        subject: SceneBounds,
        names: Collection[str],
        device: torch.device,
    ) -> None:
        lens = Lens(spec, size, device)
        self.lens = lens if lens.name in names else None
        self.pose: Pose | Aim | None = None
        if Pose.NAME in names or "camera.viewmat" in names:
            self.pose = Pose(spec, size, subject, device)
        elif aimed := [name for name in Aim.SIZES if name in names]:
            self.pose = Aim(spec, size, aimed, device)
        self.sizes = {**(self.pose.sizes if self.pose else {}), **(self.lens.sizes if self.lens else {})}

    def _zoom(self, offsets: Offsets) -> Tensor | float:
        return self.lens.zoom(offsets) if self.lens else 1.0

    def applied(self, shot: RenderRequest, offsets: Offsets) -> RenderRequest:
        camera = shot.settings.camera
        assert camera
        if self.pose:
            camera = camera._replace(viewmat=self.pose.viewmat(offsets, self._zoom(offsets)))
        if self.lens:
            camera = camera._replace(K=self.lens.intrinsics(offsets).float())
        return replace(shot, settings=replace(shot.settings, camera=camera))

    def values(self, offsets: Offsets) -> dict[str, Any]:
        values = self.pose.values(offsets, self._zoom(offsets)) if self.pose else {}
        return values | (self.lens.values(offsets) if self.lens else {})
