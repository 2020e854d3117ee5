"""Rotation of spherical harmonics (SH) coefficients."""

import numpy as np
import torch
from torch import Tensor

from renderkit.geometry.sh_basis import PROBES, sh_basis, sh_polynomials, sh_rotation_matrix
from renderkit.geometry.sim3 import Float64Array, Similarity
from renderkit.geometry.tensor_math import device_constant
from renderkit.geometry.transforms import DifferentiableSim3, Sim3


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


def _differentiable_sh_rotation_matrix(transform: DifferentiableSim3) -> Tensor:
    probes, solver = (
        device_constant(make, None, transform.quat.device, transform.quat.dtype)
        for make in (_probes, _solver)
    )
    mix = solver @ torch.stack(sh_polynomials(*(probes @ transform.rotation_matrix()).T), 1)
    return torch.kron(mix.T.contiguous(), torch.eye(3, dtype=mix.dtype, device=mix.device))


def _probes(_: None) -> Float64Array:
    return PROBES


def _solver(_: None) -> Float64Array:
    return np.linalg.pinv(sh_basis(PROBES)).astype(np.float64)
