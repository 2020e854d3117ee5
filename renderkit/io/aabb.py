"""Axis-aligned bounding boxes (AABBs) of `(N, 3)` points."""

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
