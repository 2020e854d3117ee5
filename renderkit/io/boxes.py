"""Points, as `(N, 3)`, and boxes along the axes."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def bounds_of(points: NDArray[np.floating]) -> list[list[float]] | None:
    """The lowest and the highest corner around the finite points, if there are any."""
    axes = np.ascontiguousarray(points.T)
    axes = axes.compress(np.isfinite(axes).all(0), 1)
    return [axes.min(1).tolist(), axes.max(1).tolist()] if axes.size else None


def in_box(
    points: NDArray[np.floating], lowest: Sequence[float], highest: Sequence[float]
) -> NDArray[np.bool_]:
    """`(N,)`: which lie in or on the box, at their own precision: a bound of 0.1 meets a stored 0.1."""
    with np.errstate(over="ignore"):
        low, high = np.array([lowest, highest], points.dtype)
    return np.asarray(((low <= points) & (points <= high)).all(1))
