"""Turning spherical harmonics."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from renderkit.primitives.motion import Motion, Move, constant
from renderkit.primitives.similarity import Doubles, Similarity

# Any directions serve that tell all the harmonics apart.
_PROBES = np.random.RandomState(0).normal(size=(64, 3))
_PROBES /= np.linalg.norm(_PROBES, axis=1, keepdims=True)


def turned_harmonics(harmonics: Tensor, by: Move) -> Tensor:
    if isinstance(by, Similarity) and not by.turns:
        return harmonics
    rows = harmonics.flatten(1)
    if isinstance(by, Motion):
        matrix = _fitted_turning_matrix(by).to(rows)
    else:
        matrix = constant(turning_matrix, by, rows.device, rows.dtype)
    with torch.autocast(rows.device.type, enabled=False):
        return (rows @ matrix[: rows.shape[1], : rows.shape[1]]).view_as(harmonics)


def turning_matrix(by: Similarity) -> Doubles:
    """Multiplies a row of 15 x 3 coefficients from the right. Its top-left corners serve the lower degrees.

    The turned harmonics show towards d what the old ones showed towards Rᵀd. Each band is closed under
    rotation, so solving that at the probes is exact.
    """
    mix = np.linalg.lstsq(_basis(_PROBES), _basis(_PROBES @ by.rotation()))[0]
    return np.kron(mix.T, np.eye(3)).astype(np.float64)


def _fitted_turning_matrix(by: Motion) -> Tensor:
    probes, solver = (constant(make, None, by.quat.device, by.quat.dtype) for make in (_probes, _solver))
    mix = solver @ torch.stack(_harmonics(*(probes @ by.rotation()).T), 1)
    return torch.kron(mix.T.contiguous(), torch.eye(3, dtype=mix.dtype, device=mix.device))


def _probes(_: None) -> Doubles:
    return _PROBES


def _solver(_: None) -> Doubles:
    return np.linalg.pinv(_basis(_PROBES)).astype(np.float64)


def _basis(directions: Doubles) -> Doubles:
    return np.stack(_harmonics(*directions.T), 1)


def _harmonics(x: Any, y: Any, z: Any) -> list[Any]:
    """The real harmonics of degrees 1 to 3, in the order and with the signs of splat files."""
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
    return [math.sqrt(square / math.pi) * polynomial for square, polynomial in terms]
