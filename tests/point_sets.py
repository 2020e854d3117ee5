"""Clouds that are hard on a spatial index or on rounding, as float32 arrays of shape (count, 3)."""

import numpy as np


def _replace_some(points, rng, fraction, values):
    """Replaces a fraction of the coordinates with random choices from `values`."""
    return np.where(rng.random(points.shape) < fraction, rng.choice(values, points.shape), points)


_KINDS = {
    "uniform": lambda rng, n: rng.uniform(-1, 1, (n, 3)),
    "clustered": lambda rng, n: (
        rng.normal(size=(n, 3)) * 10.0 ** rng.integers(-6, 1, (n, 1)) + rng.integers(0, 2, (n, 3)) * 100
    ),
    "outliers": lambda rng, n: _replace_some(rng.random((n, 3)), rng, 0.01, [-3e38, -1e12, 2e5, 1e19, 3e38]),
    "far_from_origin": lambda rng, n: rng.random((n, 3)) * 30 + (5e5, 4e6, 0),
    "lattice": lambda rng, n: np.stack(np.unravel_index(rng.permutation(n), (n // 144 + 1, 12, 12)), axis=1),
    "copies": lambda rng, n: rng.integers(-1, 2, (n, 3)),
    "line": lambda rng, n: np.arange(n)[::-1, None] * (0, 1, 0),
    "subnormal_squares": lambda rng, n: rng.normal(size=(n, 3)) * 10.0 ** rng.choice([-40, -21, -19], (n, 1)),
    "not_finite": lambda rng, n: _replace_some(
        rng.random((n, 3)), rng, 0.2, [np.nan, -np.nan, np.inf, -np.inf]
    ),
}
KINDS = list(_KINDS)


def point_set(kind, count, seed=0):
    return _KINDS[kind](np.random.default_rng(seed), count).astype(np.float32)
