"""Axis-aligned bounding boxes (AABBs) of `(N, 3)` points, and tests against a box or a sphere."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def compute_aabb(points: NDArray[np.floating]) -> list[list[float]] | None:
    """The minimum and maximum corners of the finite points' AABB; None if there are none."""
    axes = np.ascontiguousarray(points.T)
    axes = axes.compress(np.isfinite(axes).all(0), 1)
    return [axes.min(1).tolist(), axes.max(1).tolist()] if axes.size else None


def in_aabb(
    points: NDArray[np.floating], aabb_min: Sequence[float], aabb_max: Sequence[float]
) -> NDArray[np.bool_]:
    """An `(N,)` mask of the points in or on an AABB, at their own precision: 0.1 meets a stored 0.1."""
    with np.errstate(over="ignore"):
        low, high = np.array([aabb_min, aabb_max], points.dtype)
    return np.asarray(((low <= points) & (points <= high)).all(1))


def in_sphere(points: NDArray[np.floating], center: Sequence[float], radius: float) -> NDArray[np.bool_]:
    """An `(N,)` mask of the points in or on a sphere, at their own precision."""
    with np.errstate(over="ignore", invalid="ignore"):
        offsets = (points - np.array(center, points.dtype)).astype(np.float64)
        return np.asarray(np.linalg.norm(offsets, axis=1).astype(points.dtype) <= points.dtype.type(radius))
