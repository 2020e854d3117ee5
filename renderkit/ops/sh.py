"""Spherical harmonics (SH) as an op of their own, for the degree and channel counts that projection lacks."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from renderkit.geometry.tensor_math import cofactor_matrix, dot
from renderkit.ops.checks import MAX_COUNT
from renderkit.ops.native import kernels, launch_context, maybe_to_dlpack, to_dlpack
from renderkit.ops.registry import MaybeTensors, Tensors, define_op

MAX_DEGREE = 4
# Projection evaluates SH itself up to this degree, if they have three channels.
MAX_FUSED_DEGREE = 3


def check_sh_degree(degree: Any, coefficients: int, names: tuple[str, str] = ("sh_degree", "colors")) -> int:
    """Returns the SH degree as an int, having checked that there are enough coefficients for it."""
    try:
        checked = operator.index(degree)
    except TypeError:
        raise TypeError(f"{names[0]}: expected a whole number, got {degree!r}") from None
    if not 0 <= checked <= MAX_DEGREE:
        raise ValueError(f"{names[0]}: expected 0 to {MAX_DEGREE}, got {checked}")
    if coefficients < (checked + 1) ** 2:
        raise ValueError(
            f"{names[1]}: degree {checked} needs {(checked + 1) ** 2} coefficients, got {coefficients}"
        )
    return checked


def is_fused(degree: int, coeffs: Tensor) -> bool:
    """Whether projection evaluates these SH itself."""
    return degree <= MAX_FUSED_DEGREE and coeffs.shape[-1] == 3


def eval_sh(degree: int, dirs: Tensor, coeffs: Tensor, masks: Tensor | None) -> Tensor:
    """The sums `(*scenes, *views, N, C)` of the SH `(*scenes, N, K, C)` in the directions `dirs`.

    `dirs` is `(*scenes, *views, N, 3)`, of any length. Where `masks` is false, the sum is zero.
    """
    *scenes, count, stored, channels = coeffs.shape
    shape = math.prod(scenes), math.prod(dirs.shape[len(scenes) : -2]), count
    if math.prod(shape) * channels > MAX_COUNT:
        raise ValueError(f"one call evaluates at most {MAX_COUNT:,} directions times channels of SH")
    inputs = (
        dirs.reshape(*shape, 3).contiguous(),
        coeffs.reshape(shape[0], count, stored, channels).contiguous(),
        None if masks is None else masks.reshape(shape).contiguous(),
    )
    return _sh(inputs, (degree,))[0].view(*dirs.shape[:-1], channels)


def sh_colors(degree: int, means: Tensor, coeffs: Tensor, viewmats: Tensor, visible: Tensor) -> Tensor:
    """Each Gaussian's colour in each image, as projection gives it, but NaN where that would cull it."""
    dirs = insert_view_axes(means, 2, viewmats) - _camera_centers(viewmats)[..., None, :]
    sums = eval_sh(degree, dirs, coeffs, visible)
    return (sums + 0.5).clamp(min=0).where(sums.isfinite(), math.nan)


def insert_view_axes(array: Tensor, unbatched_ndim: int, viewmats: Tensor) -> Tensor:
    """Gives an array of the Gaussians an axis of size 1 for each leading axis that only the cameras have."""
    scenes = array.ndim - unbatched_ndim
    return array[(slice(None),) * scenes + (None,) * (viewmats.ndim - 2 - scenes)]


def _camera_centers(viewmats: Tensor) -> Tensor:
    """-R⁻¹ t, by cofactors: torch's inverse would synchronise."""
    rotation, translation = viewmats[..., :3, :3], viewmats[..., :3, 3:]
    cofactors = cofactor_matrix(rotation)
    centers: Tensor = -(cofactors * translation).sum(-2) / dot(rotation[..., 0, :], cofactors[..., 0, :])
    return centers


def _native_sh(
    dirs: Tensor, coeffs: Tensor, masks: Tensor | None, degree: int
) -> kernels.gaussians3d.SphericalHarmonics:
    (scenes, views, count, _), (*_, stored, channels) = dirs.shape, coeffs.shape
    return kernels.gaussians3d.SphericalHarmonics(
        launch_context(dirs.device), to_dlpack(dirs), to_dlpack(coeffs), maybe_to_dlpack(masks),
        scenes, views, count, stored, channels, degree,
    )  # fmt: skip


def _allocate(dirs: Tensor, coeffs: Tensor, *_: Any) -> Tensors:
    return (dirs.new_empty((*dirs.shape[:-1], coeffs.shape[-1])),)


def _forward(dirs: Tensor, coeffs: Tensor, masks: Tensor | None, degree: int) -> Tensors:
    (values,) = _allocate(dirs, coeffs)
    _native_sh(dirs, coeffs, masks, degree).forward(to_dlpack(values))
    return (values,)


def _backward(
    needs_input_grad: Sequence[bool], grad_values: Tensor, dirs: Tensor, coeffs: Tensor, *others: Any
) -> MaybeTensors:
    grad_dirs = torch.empty_like(dirs) if needs_input_grad[0] else None
    grad_coeffs = dirs.new_empty(coeffs.shape) if needs_input_grad[1] else None
    _native_sh(dirs, coeffs, *others).backward(*map(maybe_to_dlpack, (grad_values, grad_dirs, grad_coeffs)))
    return grad_dirs, None if grad_coeffs is None else grad_coeffs.to(coeffs.dtype), None


_sh = define_op(
    "spherical_harmonics",
    inputs=("dirs", "coeffs", "masks?"),
    options="int degree",
    outputs=("values",),
    saved=(),
    allocate=_allocate,
    forward=_forward,
    backward=_backward,
)
