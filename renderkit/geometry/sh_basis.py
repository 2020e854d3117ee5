"""The real spherical harmonics (SH) basis and its rotation, in NumPy, as file readers import no torch."""

import math
from typing import Any

import numpy as np

from renderkit.geometry.sim3 import Float64Array, Similarity

PROBES = np.random.RandomState(0).normal(size=(64, 3))
"""Sample directions. Any serve at which the basis functions are linearly independent."""
PROBES /= np.linalg.norm(PROBES, axis=1, keepdims=True)


def sh_rotation_matrix(transform: Similarity) -> Float64Array:
    """The matrix that rotates a row of 15 x 3 SH coefficients, from the right.

    The rotated SH give in direction d what the originals gave in Rᵀd. Each band is closed under rotation, so
    solving that at the probes is exact, and the matrix's top-left blocks serve the lower degrees.
    """
    mix = np.linalg.lstsq(sh_basis(PROBES), sh_basis(PROBES @ transform.rotation_matrix()))[0]
    return np.kron(mix.T, np.eye(3)).astype(np.float64)


def sh_basis(directions: Float64Array) -> Float64Array:
    """The 15 basis functions above degree 0 at unit vectors `(N, 3)`, as `(N, 15)`."""
    return np.stack(sh_polynomials(*directions.T), 1)


def sh_polynomials(x: Any, y: Any, z: Any) -> list[Any]:
    """The real SH basis of degrees 1 to 3, in the order and with the signs of splat files."""
    xx, yy, zz = x * x, y * y, z * z
    # Pairs of π times the squared normalisation constant, and the polynomial.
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
    return [math.sqrt(square / math.pi) * polynomial for square, polynomial in terms]
