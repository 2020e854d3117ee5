"""Additive 2D Gaussians."""

import math
from typing import Any

import torch
from torch import Tensor

from renderkit.ops.checks import check_image_side, check_primitive_arrays
from renderkit.ops.native import kernels, launch_context, to_dlpack, workspace
from renderkit.ops.registry import Tensors, define_op

# Where the weight falls to 1/255.
DEFAULT_CUTOFF = math.sqrt(2 * math.log(255))


def gaussians2d(
    means: Tensor,
    cholesky: Tensor,
    colors: Tensor,
    width: int,
    height: int,
    *,
    cutoff: float = DEFAULT_CUTOFF,
) -> Tensor:
    """Renders the plain sum of 2D Gaussians, with no ordering, background or clamp.

    Pixel (row i, column j) is sampled at p = (j + 0.5, i + 0.5). A Gaussian adds `color * exp(-q / 2)` there,
    with `q = |L⁻¹ (p - mean)|²`, wherever `q <= cutoff²`. One that is flat (`l11 * l22 = 0`) or holds a value
    that is not finite is culled and gets zero gradients. Both passes are deterministic.

    Args:
        means: `([B,] N, 2)`, as (x, y) in pixels.
        cholesky: `([B,] N, 3)`, as (l11, l21, l22) in pixels; the covariance is `L Lᵀ` for
            `L = [[l11, 0], [l21, l22]]`.
        colors: `([B,] N, C)`, any values. An array without the batch axis is broadcast.
        cutoff: in sigmas. The default, 3.33, is where the weight falls to 1/255.

    Returns:
        `([B,] height, width, C)`, float32.
    """
    tensors = check_primitive_arrays(means=(means, 2), cholesky=(cholesky, 3), colors=(colors, None))
    if not cutoff > 0:
        raise ValueError(f"cutoff: expected a positive number of sigmas, got {cutoff}")
    return gaussians2d_op(
        tensors,
        (
            check_image_side("width", width),
            check_image_side("height", height),
            float(cutoff),
            False,
            math.inf,
        ),
    )[0]


def _allocate(means: Tensor, shapes: Tensor, colors: Tensor, width: int, height: int, *_: Any) -> Tensors:
    *batch, _count, channels = colors.shape
    words = _SAVED_WORDS_CUDA if means.is_cuda else _SAVED_WORDS_CPU
    order = means.new_empty(means.numel() // 2 * words + _ORDER_EXTRAS, dtype=torch.int32)
    return colors.new_empty((*batch, height, width, channels)), order


def _native_call(
    means: Tensor, shapes: Tensor, colors: Tensor, options: tuple[Any, ...]
) -> kernels.gaussians2d.Rasterizer:
    *batch, count, channels = colors.shape
    launch_ctx, n_images = launch_context(means.device), batch[0] if batch else 1
    return kernels.gaussians2d.Rasterizer(
        launch_ctx,
        to_dlpack(means),
        to_dlpack(shapes),
        to_dlpack(colors),
        n_images,
        count,
        channels,
        *options,
    )


def _forward(means: Tensor, shapes: Tensor, colors: Tensor, *options: Any) -> Tensors:
    image, order = _allocate(means, shapes, colors, *options)
    call = _native_call(means, shapes, colors, options)
    call.forward(to_dlpack(workspace(call.forward_bytes(), means.device)), to_dlpack(image), to_dlpack(order))
    return image, order


def _backward(
    _needs_input_grad: Any,
    grad: Tensor,
    order: Tensor,
    means: Tensor,
    shapes: Tensor,
    colors: Tensor,
    *options: Any,
) -> Tensors:
    grads = torch.empty_like(means), torch.empty_like(shapes), torch.empty_like(colors)
    call = _native_call(means, shapes, colors, options)
    scratch = None if means.is_cuda else to_dlpack(workspace(call.backward_bytes(), means.device))
    call.backward(scratch, to_dlpack(grad), to_dlpack(order), *map(to_dlpack, grads))
    return grads


_SAVED_WORDS_CPU: int = kernels.gaussians2d.saved_words_cpu
_SAVED_WORDS_CUDA: int = kernels.gaussians2d.saved_words_cuda
_ORDER_EXTRAS: int = kernels.gaussians2d.order_extras

# `Inputs` in csrc/gaussians2d/op.h explains the options.
gaussians2d_op = define_op(
    "gaussians2d",
    inputs=("means", "shapes", "colors"),
    options="SymInt width, SymInt height, float cutoff, bool sigma_rho, float window",
    outputs=("image",),
    saved=("order",),
    allocate=_allocate,
    forward=_forward,
    backward=_backward,
)
