"""The covariances of 3D Gaussians, from their rotations and scales."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from renderkit.ops.native import kernels, launch_context, to_dlpack
from renderkit.ops.registry import Tensors, define_op


def covariances(quats: Tensor, scales: Tensor) -> Tensor:
    """The upper triangles `(..., 6)` of R diag(scales²) Rᵀ, for contiguous float32 arrays."""
    return _covariances((quats, scales), (False,))[0]


def precisions(quats: Tensor, scales: Tensor) -> Tensor:
    """The upper triangles `(..., 6)` of the covariances' inverses, for contiguous float32 arrays."""
    return _covariances((quats, scales), (True,))[0]


def _allocate(quats: Tensor, *_: Any) -> Tensors:
    return (quats.new_empty((*quats.shape[:-1], 6)),)


def _forward(quats: Tensor, scales: Tensor, inverse: bool) -> Tensors:
    (covars,) = _allocate(quats)
    arrays = map(to_dlpack, (quats, scales.reciprocal() if inverse else scales, covars))
    kernels.gaussians3d.covariances(launch_context(quats.device), *arrays)
    return (covars,)


def _backward(_needs: Sequence[bool], grad: Tensor, quats: Tensor, scales: Tensor, inverse: bool) -> Tensors:
    factors = scales.reciprocal() if inverse else scales
    grad_quats, grad_factors = torch.empty_like(quats), torch.empty_like(scales)
    arrays = map(to_dlpack, (quats, factors, grad, grad_quats, grad_factors))
    kernels.gaussians3d.covariances_backward(launch_context(quats.device), *arrays)
    return grad_quats, -grad_factors * factors * factors if inverse else grad_factors


_covariances = define_op(
    "gaussians3d_covariances",
    inputs=("quats", "scales"),
    options="bool inverse",
    outputs=("covars",),
    saved=(),
    allocate=_allocate,
    forward=_forward,
    backward=_backward,
)
