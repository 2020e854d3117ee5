"""Turning spherical harmonics."""

import math

import numpy as np

from renderkit.primitives.similarity import Doubles, Similarity

# Any directions serve that tell all the harmonics apart.
_PROBES = np.random.RandomState(0).normal(size=(64, 3))
_PROBES /= np.linalg.norm(_PROBES, axis=1, keepdims=True)


def turning_matrix(by: Similarity) -> Doubles:
    """Multiplies a row of 15 x 3 coefficients from the right. Its top-left corners serve the lower degrees.

    The turned harmonics show towards d what the old ones showed towards Rᵀd. Each band is closed under
    rotation, so solving that at the probes is exact.
    """
    mix = np.linalg.lstsq(_basis(_PROBES), _basis(_PROBES @ by.rotation()))[0]
    return np.kron(mix.T, np.eye(3)).astype(np.float64)


def _basis(directions: Doubles) -> Doubles:
    """The real harmonics of degrees 1 to 3, in the order and with the signs of splat files."""
    x, y, z = directions.T
    xx, yy, zz = x * x, y * y, z * z
    # Each polynomial, after π times the square of its factor.
    terms = [
        (3 / 4, -y),
        (3 / 4, z),
        (3 / 4, -x),
        (15 / 4, x * y),
        (15 / 4, -y * z),
        (5 / 16, 3 * zz - 1),
        (15 / 4, -x * z),
        (15 / 16, xx - yy),
        (35 / 32, -y * (3 * xx - yy)),
        (105 / 4, x * y * z),
        (21 / 32, -y * (5 * zz - 1)),
        (7 / 16, z * (5 * zz - 3)),
        (21 / 32, -x * (5 * zz - 1)),
        (105 / 16, z * (xx - yy)),
        (35 / 32, -x * (xx - 3 * yy)),
    ]
    return np.stack([math.sqrt(square / math.pi) * polynomial for square, polynomial in terms], 1)
