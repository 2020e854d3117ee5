"""Rotation of spherical harmonics (SH) coefficients."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from renderkit.geometry.sim3 import Float64Array, Similarity
from renderkit.geometry.tensor_math import device_constant
from renderkit.geometry.transforms import DifferentiableSim3, Sim3

# Sample directions. Any serve at which the basis functions are linearly independent.
_PROBES = np.random.RandomState(0).normal(size=(64, 3))
_PROBES /= np.linalg.norm(_PROBES, axis=1, keepdims=True)


def rotate_sh(sh: Tensor, transform: Sim3) -> Tensor:
    """Rotates the SH coefficients above degree 0, `(N, K, 3)`, with the object that they shade."""
    if isinstance(transform, Similarity) and not transform.rotates:
        return sh
    rows = sh.flatten(1)
    if isinstance(transform, DifferentiableSim3):
        matrix = _differentiable_sh_rotation_matrix(transform).to(rows)
    else:
        matrix = device_constant(sh_rotation_matrix, transform, rows.device, rows.dtype)
    with torch.autocast(rows.device.type, enabled=False):
        return (rows @ matrix[: rows.shape[1], : rows.shape[1]]).view_as(sh)


def sh_rotation_matrix(transform: Similarity) -> Float64Array:
    """The matrix that rotates a row of 15 x 3 SH coefficients, from the right.

    The rotated SH give in direction d what the originals gave in Rᵀd. Each band is closed under rotation, so
    solving that at the probes is exact, and the matrix's top-left blocks serve the lower degrees.
    """
    mix = np.linalg.lstsq(_basis(_PROBES), _basis(_PROBES @ transform.rotation_matrix()))[0]
    return np.kron(mix.T, np.eye(3)).astype(np.float64)


def _differentiable_sh_rotation_matrix(transform: DifferentiableSim3) -> Tensor:
    probes, solver = (
        device_constant(make, None, transform.quat.device, transform.quat.dtype)
        for make in (_probes, _solver)
    )
    mix = solver @ torch.stack(_sh_polynomials(*(probes @ transform.rotation_matrix()).T), 1)
    return torch.kron(mix.T.contiguous(), torch.eye(3, dtype=mix.dtype, device=mix.device))


def _probes(_: None) -> Float64Array:
    return _PROBES


def _solver(_: None) -> Float64Array:
    return np.linalg.pinv(_basis(_PROBES)).astype(np.float64)


def _basis(directions: Float64Array) -> Float64Array:
    return np.stack(_sh_polynomials(*directions.T), 1)


def _sh_polynomials(x: Any, y: Any, z: Any) -> list[Any]:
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
