"""Additive 2D Gaussians."""

import math
from typing import Any

import torch
from torch import Tensor

from renderkit.ops.checks import item_arrays, side
from renderkit.ops.native import kernels, place_of, view, workspace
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
    """Draws the plain sum of Gaussians: no order, background or clamp.

    Pixel (row i, column j) is sampled at p = (j + 0.5, i + 0.5). A Gaussian adds `color * exp(-q / 2)` there,
    with `q = |L⁻¹ (p - mean)|²`, wherever `q <= cutoff²`. One that is flat (`l11 * l22 = 0`) or holds a value
    that is not finite draws nothing and gets zero gradients. Both passes repeat bit for bit.

    Args:
        means: `([B,] N, 2)`, as (x, y) in pixels.
        cholesky: `([B,] N, 3)`, as (l11, l21, l22) in pixels; the covariance is `L Lᵀ` for
            `L = [[l11, 0], [l21, l22]]`.
        colors: `([B,] N, C)`, any values. An array without the batch axis serves the whole batch.
        cutoff: in sigmas. The default, 3.33, is where the weight falls to 1/255.

    Returns:
        `([B,] height, width, C)`, float32.
    """
    tensors = item_arrays(means=(means, 2), cholesky=(cholesky, 3), colors=(colors, None))
    if not cutoff > 0:
        raise ValueError(f"cutoff: expected a positive number of sigmas, got {cutoff}")
    return draw(*tensors, side("width", width), side("height", height), float(cutoff), False, math.inf)[0]


def _allocate(means: Tensor, shapes: Tensor, colors: Tensor, width: int, height: int, *_: Any) -> Tensors:
    picture = colors.new_empty((*colors.shape[:-2], height, width, colors.shape[-1]))
    return picture, means.new_empty(means.numel() // 2 + _ORDER_EXTRAS, dtype=torch.int32)


def _call(means: Tensor, shapes: Tensor, colors: Tensor, *options: Any) -> Any:
    *batch, count, channels = colors.shape
    arrays = view(means), view(shapes), view(colors)
    return kernels.gaussians2d.Call(
        place_of(means.device), *arrays, math.prod(batch), count, channels, *options
    )


def _forward(results: Tensors, means: Tensor, *rest: Any) -> None:
    call = _call(means, *rest)
    call.forward(view(workspace(call.forward_bytes(), means.device)), *map(view, results))


def _backward(grads: Tensors, grad_picture: Tensors, order: Tensors, means: Tensor, *rest: Any) -> None:
    call = _call(means, *rest)
    call.backward(*map(view, (workspace(call.backward_bytes(), means.device), *grad_picture, *order, *grads)))


_ORDER_EXTRAS: int = kernels.gaussians2d.order_extras

# `Inputs` in csrc/gaussians2d/op.h explains the options.
draw = define_op(
    "gaussians2d",
    inputs=("means", "shapes", "colors"),
    options="SymInt width, SymInt height, float cutoff, bool sigma_rho, float window",
    outputs=("picture",),
    saved=("order",),
    allocate=_allocate,
    forward=_forward,
    backward=_backward,
)
