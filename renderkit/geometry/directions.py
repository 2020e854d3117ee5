"""Sets of directions on the unit sphere."""

import math

import numpy as np

from renderkit.geometry.sim3 import Float64Array


def fibonacci_sphere(count: int) -> Float64Array:
    """Nearly uniform unit vectors on a golden-angle spiral about y, as the columns of `(3, count)`."""
    steps = np.arange(count) + 0.5
    heights, angles = 1 - 2 * steps / count, math.pi * (3 - math.sqrt(5)) * steps
    rings = np.sqrt(1 - heights**2)
    return np.stack([rings * np.cos(angles), heights, rings * np.sin(angles)])


def solid_angle_fraction(vectors: Float64Array, cells: int) -> float:
    """The fraction of a Fibonacci sphere's `cells` that the vectors `(N, 3)` point into."""
    return len(np.unique((vectors @ fibonacci_sphere(cells)).argmax(1))) / cells
