"""The structural similarity of two pictures (Wang et al., 2004)."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from renderkit.errors import InputError
from renderkit.ops.checks import MAX_ITEMS, Arguments, number
from renderkit.ops.native import kernels, place_of, view
from renderkit.ops.registry import MaybeTensors, Tensors, define_op

# Leaves room in float32 for the range's reciprocal.
_LEAST_RANGE, _MOST_RANGE = 1e-30, 1e30


def ssim(a: Tensor, b: Tensor, *, data_range: float = 1.0) -> Tensor:
    """The mean SSIM over all channels, and over the windows that lie wholly inside the pictures.

    The window is a Gaussian of 11x11 pixels with a sigma of 1.5, cut down for a picture that is smaller. This
    is what scikit-image gives with Gaussian weights and population covariance. A picture with a value that is
    not finite scores NaN.

    Gradients reach both pictures, and only those are kept for the backward pass. Both passes repeat bit for
    bit, and neither waits for the GPU.

    Args:
        a, b: `([B,] H, W, C)`. One without the batch axis serves the whole batch.
        data_range: the difference between black and white.

    Returns:
        A float32 scalar, or `(B,)`.
    """
    arguments = Arguments()
    a, b = (arguments.take(name, picture, ("H", "W", "C")) for name, picture in (("a", a), ("b", b)))
    if 0 in a.shape[-3:]:
        raise ValueError(f"a: expected a picture with a pixel at least, got shape {tuple(a.shape)}")
    if arguments.sizes.get("B", 1) * math.prod(a.shape[-3:]) > MAX_ITEMS:
        raise InputError(f"a: one call takes at most {MAX_ITEMS:,} values, the batch included")
    data_range = number("data_range", data_range, _LEAST_RANGE, _MOST_RANGE)
    return _op((arguments.batched(a, 3), arguments.batched(b, 3)), (data_range,))[0]


def _call(a: Tensor, b: Tensor, data_range: float) -> Any:
    *lead, height, width, channels = a.shape
    return kernels.ssim.Call(
        place_of(a.device), view(a), view(b), math.prod(lead), height, width, channels, data_range
    )


def _forward(a: Tensor, b: Tensor, data_range: float) -> Tensors:
    call, lead = _call(a, b, data_range), a.shape[:-3]
    parts = a.new_empty((*lead, call.parts() // (math.prod(lead) or 1)))
    call.forward(view(parts))
    # In float64, the order that torch's threads add in is lost in rounding to float32.
    return (torch.rsub(parts.sum(-1, dtype=torch.float64), 1, alpha=1 / call.windows()).float(),)


def _backward(wanted: Sequence[bool], grad: Tensor, a: Tensor, b: Tensor, data_range: float) -> MaybeTensors:
    def of_first(first: Tensor, second: Tensor) -> Tensor:
        result = torch.empty_like(first)
        _call(first, second, data_range).backward(view(grad), view(result))
        return result

    return of_first(a, b) if wanted[0] else None, of_first(b, a) if wanted[1] else None


_op = define_op(
    "ssim",
    inputs=("a", "b"),
    options="float data_range",
    outputs=("score",),
    saved=(),
    allocate=lambda a, *_: (a.new_empty(a.shape[:-3]),),
    forward=_forward,
    backward=_backward,
)
