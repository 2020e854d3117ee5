"""`objects.NAME.transform`."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from renderkit.fitting.knobs.base import Knob, Offsets
from renderkit.geometry.camera_math import camera_axes
from renderkit.geometry.rotations import quat_multiply, rotvec_to_quat
from renderkit.geometry.sim3 import Similarity
from renderkit.geometry.tensor_math import matmul_exact
from renderkit.geometry.transforms import DifferentiableSim3, transform_points
from renderkit.primitives.base3d import Primitive3D
from renderkit.scene.camera_matrices import spec_viewmat
from renderkit.scene.camera_schema import CameraSpec
from renderkit.scene.framing import SceneBounds
from renderkit.scene.module import RenderRequest

_SIZES = {"scale": 1, "rotate": 3, "translate": 3}
# A step in depth changes the picture least, so it is this many times as long.
_DEPTH_STRIDE = 3.0


class TransformKnob(Knob):
    """Turns and shifts along the camera's axes. With `translate` it turns and scales about its own middle."""

    @staticmethod
    def names(owner: str) -> list[str]:
        return [f"objects.{owner}.transform.{key}" for key in _SIZES]

    def __init__(
        self,
        owner: str,
        model: Primitive3D,
        camera: CameraSpec,
        names: Collection[str],
        device: torch.device,
    ) -> None:
        self.model, self.start, self.stance = model, model.spec.transform, model.to_world
        self.keys = {key: name for key, name in zip(_SIZES, self.names(owner), strict=True) if name in names}
        self.sizes = {name: _SIZES[key] for key, name in self.keys.items()}
        subject, axes = SceneBounds.from_models([model]), camera_axes(spec_viewmat(camera))
        pivot = subject.center if "translate" in self.keys else self.start.translate
        strides = np.array([[1], [1], [0 if camera.model == "ortho" else _DEPTH_STRIDE]])
        self.axes, self.strides, self.pivot, self.quat, self.shift = (
            torch.tensor(values, dtype=torch.float64, device=device)
            for values in (
                axes,
                subject.radius(subject.center) * axes * strides,
                pivot,
                self.stance.quat,
                self.stance.translation,
            )
        )

    def _change(self, offsets: Offsets) -> DifferentiableSim3:
        """From where it stood at the start."""
        scale, rotate, translate = (
            offsets[self.keys[key]] if key in self.keys else self.pivot.new_zeros(size)
            for key, size in _SIZES.items()
        )
        about = DifferentiableSim3(
            scale[0].exp(), rotvec_to_quat(matmul_exact(rotate, self.axes)), self.pivot
        )
        return replace(
            about, translation=transform_points(-self.pivot, about) + matmul_exact(translate, self.strides)
        )

    def applied(self, shot: RenderRequest, offsets: Offsets) -> RenderRequest:
        change = self._change(offsets)
        factor, quat = change.scale * self.stance.scale, quat_multiply(change.quat, self.quat)
        motion = DifferentiableSim3(factor, quat, transform_points(self.shift, change))
        return replace(
            shot,
            settings=replace(
                shot.settings, transform_overrides={**shot.settings.transform_overrides, self.model: motion}
            ),
        )

    def values(self, offsets: Offsets) -> dict[str, Any]:
        change = self._change(offsets)
        moved = Similarity(
            change.scale.item(), tuple(change.quat.tolist()), tuple(change.translation.tolist())
        )
        moved = moved.compose(Similarity.from_trs(self.start.translate, self.start.rotate, self.start.scale))
        values = {
            "scale": moved.scale,
            "rotate": moved.euler_degrees(self.start.rotate).tolist(),
            "translate": list(moved.translation),
        }
        return {name: values[key] for key, name in self.keys.items()}
