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


def spherical_spiral(count: int) -> Float64Array:
    """Nearly uniform unit vectors `(count, 3)` along a spiral from +y to -y (Bauer, 2000).

    Each lies beside the one before, so every Nth is spread over the sphere. On a Fibonacci sphere every 8th
    lies on one arm, which a held-out split would leave unseen.
    """
    polar = np.arccos(1 - (2 * np.arange(count) + 1) / count)
    azimuth = math.sqrt(count * math.pi) * polar
    return np.stack([np.sin(polar) * np.sin(azimuth), np.cos(polar), np.sin(polar) * np.cos(azimuth)], 1)


def solid_angle_fraction(vectors: Float64Array, cells: int) -> float:
    """The fraction of a Fibonacci sphere's `cells` that the vectors `(N, 3)` point into."""
    return len(np.unique((vectors @ fibonacci_sphere(cells)).argmax(1))) / cells
