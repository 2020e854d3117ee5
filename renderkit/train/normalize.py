"""A capture's normalised coordinates: y is up, and the subject is at the origin, one unit from the cameras.

They follow from the cameras and the SfM points, in float64. So one set of learning rates serves any capture,
and map coordinates lose nothing in float32.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from renderkit.geometry.camera_math import centers_and_forwards, focus_point, normalize
from renderkit.geometry.sim3 import Float64Array, Similarity
from renderkit.train.capture_views import LoadedView

_X, _Y, _Z = np.eye(3)
# The cameras' focus point counts as the subject only within these multiples of the points' depth.
_PLAUSIBLE_DEPTHS = 0.1, 3.0
# Cameras that are this near each other, over their distance from the origin, are in one spot.
_ROUNDING = 1e-9
# A photo whose principal point is further than this fraction of a side from its centre is an off-axis crop.
_MAX_OFF_CENTER = 0.25
_POINT_SAMPLES, _CAMERA_SAMPLES = 4000, 64
# People hold a camera level, but tilt it. So the photos' own up is only a hint, with this weight.
_UP_HINT = 0.02


def find_normalization(
    views: Sequence[LoadedView],
    points: Float64Array | None,
    measure_depth: Callable[[Sequence[LoadedView], Similarity], float],
) -> Similarity:
    """The transform from normalised coordinates to the capture's.

    If neither the points nor the cameras' axes tell the subject's depth, `measure_depth` is asked for it, in
    the units of a trial transform.
    """
    centers, forwards = centers_and_forwards(np.stack([aimed_viewmat(view) for view in views]))
    radius = float(np.linalg.norm(centers - centers.mean(0), axis=1).max())
    in_one_spot = radius <= _ROUNDING * np.abs(centers).max()
    focus = None if in_one_spot else focus_point(centers, forwards)
    ahead = 0.0 if focus is None else float(np.median(((focus - centers) * forwards).sum(1)))
    depth = None if points is None else _median_depth(points, views)
    if depth is None and in_one_spot:
        depth = 1.0
    elif depth is None and ahead > _PLAUSIBLE_DEPTHS[0] * radius:
        depth = ahead
    elif depth is None:
        depth = radius * measure_depth(views, Similarity(radius, translation=tuple(centers.mean(0).tolist())))
    if focus is None or not _PLAUSIBLE_DEPTHS[0] < ahead / depth < _PLAUSIBLE_DEPTHS[1]:
        focus = centers.mean(0) + depth * forwards.mean(0)
    upright = _shortest_rotation(_Y, _estimate_up(views), _X)
    front = -upright.inverse().apply(forwards.mean(0)) * (1, 0, 1)
    return Similarity(depth, upright.compose(_shortest_rotation(_Z, front, _Y)).quat, tuple(focus.tolist()))


def aimed_viewmat(view: LoadedView) -> Float64Array:
    """The view matrix, which for an off-axis crop is rotated to look through the centre of the photo."""
    intrinsics = view.intrinsics
    offset = np.divide(intrinsics.size, 2) - (intrinsics.cx, intrinsics.cy)
    if (np.abs(offset) <= np.multiply(intrinsics.size, _MAX_OFF_CENTER)).all():
        return view.source.viewmat
    x, y = offset / (intrinsics.fx, intrinsics.fy)
    radius = math.hypot(x, y)
    angle = radius if intrinsics.model == "fisheye" else math.atan(radius)
    return (
        Similarity.from_axis_angle(normalize([y, -x, 0]), math.degrees(angle)).matrix() @ view.source.viewmat
    )


def _shortest_rotation(start: Float64Array, end: Float64Array, fallback: Float64Array) -> Similarity:
    """The rotation from one direction to another, which is about `fallback` if they lie on one line."""
    axis = np.cross(start, end)
    degrees = math.degrees(math.atan2(np.linalg.norm(axis), start @ end))
    return Similarity.from_axis_angle(normalize(axis) if axis.any() else fallback, degrees)


def _median_depth(points: Float64Array, views: Sequence[LoadedView]) -> float | None:
    """The median over the cameras of the median depth of the points that each has in view."""
    points, depths = points[:: len(points) // _POINT_SAMPLES + 1], []
    for view in views[:: len(views) // _CAMERA_SAMPLES + 1]:
        viewmat, intrinsics = aimed_viewmat(view), view.intrinsics
        width, height = intrinsics.size
        with np.errstate(over="ignore", invalid="ignore"):  # a point that overflows is out of view
            x, y, z = (points @ viewmat[:3, :3].T + viewmat[:3, 3]).T
            seen = (2 * intrinsics.fx * np.abs(x) < width * z) & (2 * intrinsics.fy * np.abs(y) < height * z)
        if seen.any():
            depths.append(np.median(z[seen]))
    return float(np.median(depths)) if depths else None


def _estimate_up(views: Sequence[LoadedView]) -> Float64Array:
    """The direction that is most nearly perpendicular to the photos' horizontals."""
    axes = np.stack([view.source.viewmat[:3, :3] for view in views])
    x, y = np.array([view.up for view in views]).T[..., None]
    ups, rights = x * axes[:, 0] + y * axes[:, 1], x * axes[:, 1] - y * axes[:, 0]
    hint = (ups - _UP_HINT * axes[:, 2]).mean(0)  # photos from straight above look down
    hint = normalize(hint) if hint.any() else ups[0]
    _, eigenvectors = np.linalg.eigh(rights.T @ rights / len(views) - _UP_HINT * np.outer(hint, hint))
    up: Float64Array = eigenvectors[:, 0]
    return up if up @ hint > 0 else -up
