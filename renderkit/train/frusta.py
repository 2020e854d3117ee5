"""What a capture's photos have in view, in its normalised coordinates."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from renderkit.geometry.camera_math import camera_coordinates, centers_and_forwards, transform_viewmat
from renderkit.geometry.sim3 import Float64Array, Similarity
from renderkit.train.capture_views import LoadedView
from renderkit.train.normalize import aimed_viewmat

# A point that is nearer to a camera than this is not in its view.
_MIN_DEPTH = 0.05


@dataclass(frozen=True)
class Frusta:
    """The viewing frusta of some views."""

    views: Sequence[LoadedView]
    viewmats: Float64Array
    """`(V, 4, 4)`."""
    centers: Float64Array
    """`(V, 3)`: the cameras' positions."""
    forwards: Float64Array
    """`(V, 3)`: the directions through the photos' centres."""

    @classmethod
    def from_views(cls, views: Sequence[LoadedView], to_capture: Similarity) -> "Frusta":
        viewmats = np.stack([transform_viewmat(view.source.viewmat, to_capture) for view in views])
        aimed = np.stack([transform_viewmat(aimed_viewmat(view), to_capture) for view in views])
        return cls(views, viewmats, *centers_and_forwards(aimed))

    def select(self, mask: NDArray[np.bool_]) -> "Frusta":
        views = list(compress(self.views, mask))
        return Frusta(views, self.viewmats[mask], self.centers[mask], self.forwards[mask])

    def locate(self, points: Float64Array) -> Float64Array:
        """`(V, 2, N)`: the x and y of points `(N, 3)` in each view, from 0 to 1. NaN outside its frame."""
        located = []
        for view, viewmat in zip(self.views, self.viewmats, strict=True):
            intrinsics, local = view.intrinsics, camera_coordinates(viewmat, points)
            matrix = intrinsics.matrix()[:2] / np.array(intrinsics.size)[:, None]
            xy = matrix[:, :2] @ project(local, fisheye=intrinsics.model == "fisheye") + matrix[:, 2:]
            located.append(np.where((local[2] > _MIN_DEPTH) & ((xy >= 0) & (xy < 1)).all(0), xy, np.nan))
        return np.stack(located)

    def contain(self, points: Float64Array) -> NDArray[np.bool_]:
        """`(V, N)`: whether each view has each of the points in its frame, occluded or not."""
        return ~np.isnan(self.locate(points)[:, 0])


def project(points: Float64Array, *, fisheye: bool) -> Float64Array:
    """Camera-space points `(3, N)` on the image plane at a focal length of 1, `(2, N)`."""
    radius = np.hypot(*points[:2]).clip(min=1e-12)
    scale = np.arctan2(radius, points[2]) / radius if fisheye else 1 / points[2].clip(min=1e-12)
    projected: Float64Array = scale * points[:2]
    return projected
