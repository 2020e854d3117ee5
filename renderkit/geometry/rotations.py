"""Differentiable quaternion products, and conversions between representations of a rotation, in torch."""

import numpy as np
import torch
from torch import Tensor

from renderkit.geometry.sim3 import Float64Array, Similarity
from renderkit.geometry.tensor_math import device_constant, matmul_exact


def quat_multiply(first: Tensor, quats: Tensor) -> Tensor:
    """The Hamilton product of one quaternion `(4,)` with each of `quats` `(..., 4)`."""
    terms = device_constant(_product_terms, None, quats.device, quats.dtype)
    return matmul_exact(quats, matmul_exact(first, terms).reshape(4, 4).T)


def _product_terms(_: None) -> Float64Array:
    return np.stack([Similarity(quat=tuple(part)).quat_left_matrix().flatten() for part in np.eye(4)])


def rotvec_to_quat(rotvec: Tensor) -> Tensor:
    """The quaternion of a small axis-angle vector, to first order. It is smooth at the identity."""
    return torch.nn.functional.normalize(torch.nn.functional.pad(rotvec / 2, (1, 0), value=1.0), dim=0)


def slerp(start: Tensor, end: Tensor, fraction: float) -> Tensor:
    """Unit quaternions `(N, 4)` that lie this fraction along the shorter arc between two rotations each."""
    start, end = (torch.nn.functional.normalize(quats, dim=1) for quats in (start, end))
    end = end.where((start * end).sum(1, keepdim=True) >= 0, -end)
    apart, along = ((start + sign * end).norm(dim=1, keepdim=True) for sign in (-1, 1))
    angle_over_pi = 2 / torch.pi * torch.atan2(apart, along)
    # sin(t θ) / sin(θ), in a form that is smooth where the two are equal.
    first, second = (t * (t * angle_over_pi).sinc() / angle_over_pi.sinc() for t in (1 - fraction, fraction))
    between: Tensor = first * start + second * end
    return between


def quat_to_rotmat(quats: Tensor) -> Tensor:
    """Rotation matrices `(N, 3, 3)` from quaternions `(N, 4)`, which need not be normalised."""
    unit = torch.nn.functional.normalize(quats, dim=1)
    terms = device_constant(_rotation_terms, None, quats.device, quats.dtype)
    return matmul_exact((unit[:, :, None] * unit[:, None]).flatten(1), terms).reshape(-1, 3, 3)


def _rotation_terms(_: None) -> Float64Array:
    """R = (w² - v·v) I + 2 v vᵀ + 2 w [v]ₓ, as the coefficients of the 16 products qᵢqⱼ."""
    eye, terms = np.eye(3), np.zeros((4, 4, 3, 3))
    terms[0, 0] = eye
    terms[0, 1:] = 2 * np.cross(eye[None], eye[:, None])
    terms[1:, 1:] = 2 * np.einsum("im,jn->ijmn", eye, eye) - np.einsum("ij,mn->ijmn", eye, eye)
    return terms.reshape(16, 9)


def rotvec_to_rotmat(rotvecs: Tensor) -> Tensor:
    """Rotation matrices `(..., 3, 3)` from axis-angle vectors `(..., 3)`, by Rodrigues' formula."""
    x, y, z = rotvecs.unbind(-1)
    zero = torch.zeros_like(x)
    skew = torch.stack([zero, -z, y, z, zero, -x, -y, x, zero], -1).unflatten(-1, (3, 3))
    # The factors are flat at the identity, where the angle's own gradient is not finite.
    angle_over_pi = (rotvecs.square().sum(-1) + 1e-30).sqrt()[..., None, None] / torch.pi
    change: Tensor = angle_over_pi.sinc() * skew + (angle_over_pi / 2).sinc().square() / 2 * skew @ skew
    return change + torch.eye(3, dtype=rotvecs.dtype, device=rotvecs.device)


def rotation_6d_to_rotmat(rows: Tensor) -> Tensor:
    """Rotation matrices `(..., 3, 3)` from their first two rows `(..., 6)`, which are orthonormalised."""
    first = torch.nn.functional.normalize(rows[..., :3], dim=-1)
    third = torch.nn.functional.normalize(torch.linalg.cross(first, rows[..., 3:]), dim=-1)
    return torch.stack([first, torch.linalg.cross(third, first), third], -2)
