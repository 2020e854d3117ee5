"""The structural similarity (SSIM) of two images (Wang et al., 2004)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from renderkit.errors import InputError
from renderkit.ops.checks import MAX_COUNT, TensorChecker, check_float
from renderkit.ops.native import kernels, launch_context, to_dlpack
from renderkit.ops.registry import MaybeTensors, Tensors, define_op

# Keeps the range's reciprocal within float32.
_MIN_DATA_RANGE, _MAX_DATA_RANGE = 1e-30, 1e30


def ssim(a: Tensor, b: Tensor, *, data_range: float = 1.0) -> Tensor:
    """The mean SSIM over all channels, and over the windows that lie wholly inside the images.

    The window is a Gaussian of 11x11 pixels with a sigma of 1.5, cut down for an image that is smaller. This
    is what scikit-image gives with Gaussian weights and population covariance. An image with a value that is
    not finite scores NaN.

    Gradients reach both images, and only those are saved for the backward pass. Both passes are
    deterministic, and neither synchronises with the GPU.

    Args:
        a, b: `([B,] H, W, C)`. One without the batch axis is broadcast.
        data_range: the difference between black and white.

    Returns:
        A float32 scalar, or `(B,)`.
    """
    checker = TensorChecker()
    a, b = (checker.check(name, image, ("H", "W", "C")) for name, image in (("a", a), ("b", b)))
    if 0 in a.shape[-3:]:
        raise ValueError(f"a: expected an image with at least one pixel, got shape {tuple(a.shape)}")
    if checker.sizes.get("B", 1) * math.prod(a.shape[-3:]) > MAX_COUNT:
        raise InputError(f"a: one call takes at most {MAX_COUNT:,} values, the batch included")
    data_range = check_float("data_range", data_range, _MIN_DATA_RANGE, _MAX_DATA_RANGE)
    return _op((checker.expand_batch(a, 3), checker.expand_batch(b, 3)), (data_range,))[0]


def _native_call(a: Tensor, b: Tensor, data_range: float) -> kernels.ssim.Ssim:
    *batch, height, width, channels = a.shape
    return kernels.ssim.Ssim(
        launch_context(a.device),
        to_dlpack(a),
        to_dlpack(b),
        math.prod(batch),
        height,
        width,
        channels,
        data_range,
    )


def _forward(a: Tensor, b: Tensor, data_range: float) -> Tensors:
    call, batch = _native_call(a, b, data_range), a.shape[:-3]
    partials = a.new_empty((*batch, call.num_partials() // (math.prod(batch) or 1)))
    call.forward(to_dlpack(partials))
    # Summed in float64, so that the order of torch's threads vanishes in the rounding to float32.
    return (torch.rsub(partials.sum(-1, dtype=torch.float64), 1, alpha=1 / call.num_windows()).float(),)


def _backward(
    needs_input_grad: Sequence[bool], grad: Tensor, a: Tensor, b: Tensor, data_range: float
) -> MaybeTensors:
    def grad_first(first: Tensor, second: Tensor) -> Tensor:
        result = torch.empty_like(first)
        _native_call(first, second, data_range).backward(to_dlpack(grad), to_dlpack(result))
        return result

    return grad_first(a, b) if needs_input_grad[0] else None, grad_first(b, a) if needs_input_grad[
        1
    ] else None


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
