"""`objects.NAME.transform`."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from renderkit.fitting.knobs.base import Knob, Offsets
from renderkit.primitives.motion import Motion, moved_points, product, quat_product, small_turn
from renderkit.primitives.similarity import Similarity
from renderkit.primitives.spatial import SpatialPrimitive
from renderkit.scene.camera_schema import CameraSpec
from renderkit.scene.framing import Subject
from renderkit.scene.module import Shot
from renderkit.scene.optics import axes_of, viewmat_of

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
        model: SpatialPrimitive,
        camera: CameraSpec,
        names: Collection[str],
        device: torch.device,
    ) -> None:
        self.model, self.start, self.stance = model, model.spec.transform, model.stance
        self.keys = {key: name for key, name in zip(_SIZES, self.names(owner), strict=True) if name in names}
        self.sizes = {name: _SIZES[key] for key, name in self.keys.items()}
        subject, axes = Subject.of([model]), axes_of(viewmat_of(camera))
        pivot = subject.middle if "translate" in self.keys else self.start.translate
        strides = np.array([[1], [1], [0 if camera.model == "ortho" else _DEPTH_STRIDE]])
        self.axes, self.strides, self.pivot, self.quat, self.shift = (
            torch.tensor(values, dtype=torch.float64, device=device)
            for values in (
                axes,
                subject.reach(subject.middle) * axes * strides,
                pivot,
                self.stance.quat,
                self.stance.shift,
            )
        )

    def _change(self, offsets: Offsets) -> Motion:
        """From where it stood at the start."""
        scale, rotate, translate = (
            offsets[self.keys[key]] if key in self.keys else self.pivot.new_zeros(size)
            for key, size in _SIZES.items()
        )
        about = Motion(scale[0].exp(), small_turn(product(rotate, self.axes)), self.pivot)
        return replace(about, shift=moved_points(-self.pivot, about) + product(translate, self.strides))

    def applied(self, shot: Shot, offsets: Offsets) -> Shot:
        change = self._change(offsets)
        factor, quat = change.factor * self.stance.scale, quat_product(change.quat, self.quat)
        motion = Motion(factor, quat, moved_points(self.shift, change))
        return replace(shot, view=replace(shot.view, motions={**shot.view.motions, self.model: motion}))

    def values(self, offsets: Offsets) -> dict[str, Any]:
        change = self._change(offsets)
        moved = Similarity(change.factor.item(), tuple(change.quat.tolist()), tuple(change.shift.tolist()))
        moved = moved.after(Similarity.of("y", self.start))
        values = {
            "scale": moved.scale,
            "rotate": moved.degrees(self.start.rotate).tolist(),
            "translate": list(moved.shift),
        }
        return {name: values[key] for key, name in self.keys.items()}
