"""A finite substitute for the camera's `far`, for the types whose softmax blend is scaled by it."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from renderkit.geometry.camera_math import camera_coordinates
from renderkit.geometry.sim3 import Float64Array
from renderkit.primitives.base3d import Primitive3D

# Multiples of the distance to the objects' far side. The slack between them keeps the range constant while
# the camera moves, and when a run is reopened after its objects have moved.
_DEFAULT_FACTOR, _MIN_FACTOR = 2.0, 1.25


@dataclass(frozen=True)
class BlendRange:
    """Bounds of the objects that need a blend range, from which each camera's range is computed."""

    corners: Float64Array
    """`(N, 3)`: the world-space corners of each object's bounding box as it moves, outliers included."""

    @classmethod
    @torch.no_grad()
    def from_models(cls, models: Iterable[Primitive3D]) -> "BlendRange | None":
        """The bounds of the models that need a blend range, or None if there are none."""
        boxes = [
            transform.apply(corners)
            for model in models
            if model.NEEDS_BLEND_RANGE
            for posed, transforms in model.sample_motion()
            for corners, transform in itertools.product([_aabb_corners(posed)], transforms)
        ]
        return cls(np.concatenate(boxes)) if boxes else None

    def for_cameras(self, viewmats: Float64Array, near: float, preferred: float | None) -> float:
        """One blend range for all the cameras in `([B,] 4, 4)`: `preferred`, unless that is too short."""
        distances = np.linalg.norm(camera_coordinates(viewmats, self.corners), axis=-2)
        far_side = float(distances.max(initial=near, where=np.isfinite(distances)))
        return max(preferred or _DEFAULT_FACTOR * far_side, _MIN_FACTOR * far_side)


def _aabb_corners(model: Primitive3D) -> Float64Array:
    """The object-space corners `(8, 3)` of the AABB of a model's bounding spheres; none if it is empty."""
    centers, radii = model.bounding_spheres(slice(None))
    if not len(radii):
        return np.zeros((0, 3))
    low, high = (centers - radii[:, None]).amin(0).tolist(), (centers + radii[:, None]).amax(0).tolist()
    return np.array(list(itertools.product(*zip(low, high, strict=True))))
