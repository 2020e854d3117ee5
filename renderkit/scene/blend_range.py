"""A finite stand-in for a camera's `far`, for the types whose blend is scaled by it."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from renderkit.geometry.camera_math import camera_coordinates
from renderkit.geometry.sim3 import Float64Array
from renderkit.primitives.spatial import SpatialPrimitive

# In distances to the objects' far side. Between the two, a range serves a moving camera unchanged, and
# serves a run that is opened again after its objects have moved.
_USUAL, _LEAST = 2.0, 1.25


@dataclass(frozen=True)
class BlendRange:
    corners: Float64Array
    """`(N, 3)`: of a box around each object, with its outliers, in the scene's coordinates."""

    @classmethod
    @torch.no_grad()
    def of(cls, models: Iterable[SpatialPrimitive]) -> "BlendRange | None":
        """None if no object needs one."""
        boxes = [_corners(model) for model in models if model.NEEDS_BLEND_RANGE]
        return cls(np.concatenate(boxes)) if boxes else None

    def seen_from(self, viewmats: Float64Array, near: float, usual: float | None) -> float:
        """One distance for all the cameras in `([B,] 4, 4)`. It is `usual` wherever that is enough."""
        distances = np.linalg.norm(camera_coordinates(viewmats, self.corners), axis=-2)
        far_side = float(distances.max(initial=near, where=np.isfinite(distances)))
        return max(usual or _USUAL * far_side, _LEAST * far_side)


def _corners(model: SpatialPrimitive) -> Float64Array:
    centres, radii = model.balls(slice(None))
    if not len(radii):
        return np.zeros((0, 3))
    low, high = (centres - radii[:, None]).amin(0).tolist(), (centres + radii[:, None]).amax(0).tolist()
    return model.stance.apply(list(itertools.product(*zip(low, high, strict=True))))
