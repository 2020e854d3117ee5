"""Losses and SSIM, on `(C, H, W)` tensors."""

import torch
from torch import Tensor
from torch.nn import functional

from renderkit.primitives.goal import Goal
from renderkit.scene.schema import LossSpec

# As in Wang et al. (2004).
_WINDOW, _WINDOW_SIGMA = 11, 1.5
_K1, _K2 = 0.01, 0.03

# The summary's SSIM goes through a picture in strips of about this many values, to bound its memory.
_STRIP_VALUES = 2**21


def _window(length: int, like: Tensor) -> Tensor:
    """The Gaussian window along one axis, cut down for a picture shorter than it."""
    taps = min(_WINDOW, (length - 1) // 2 * 2 + 1)
    offsets = torch.arange(taps, dtype=like.dtype, device=like.device) - taps // 2
    return torch.softmax(-0.5 * (offsets / _WINDOW_SIGMA) ** 2, 0)


def _local_mean(planes: Tensor) -> Tensor:
    """Over the windows that lie wholly inside."""
    count, height, width = planes.shape
    down, across = _window(height, planes), _window(width, planes)
    planes = functional.conv2d(planes[None], down[:, None].expand(count, 1, -1, 1), groups=count)
    return functional.conv2d(planes, across.expand(count, 1, 1, -1), groups=count)[0]


def ssim_map(a: Tensor, b: Tensor) -> Tensor:
    """For values from 0 to 1."""
    mean_a, mean_b, squares, products = _local_mean(torch.cat([a, b, a * a + b * b, a * b])).chunk(4)
    mean_squares, mean_product = mean_a * mean_a + mean_b * mean_b, mean_a * mean_b
    luminance = (2 * mean_product + _K1**2) / (mean_squares + _K1**2)
    return luminance * (2 * (products - mean_product) + _K2**2) / (squares - mean_squares + _K2**2)


def ssim(a: Tensor, b: Tensor) -> float:
    """The mean of the map: what scikit-image gives with Gaussian weights and population covariance."""
    channels, height, width = a.shape
    rows = max(_STRIP_VALUES // (channels * width), _WINDOW)
    total, count = 0.0, 0
    for top in range(0, max(height - _WINDOW + 1, 1), rows):
        strip = ssim_map(*(picture[:, top : top + rows + _WINDOW - 1] for picture in (a, b)))
        total, count = total + strip.sum(dtype=torch.float64).item(), count + strip.numel()
    return total / count


def loss(drawn: Tensor, goal: Goal, weights: LossSpec) -> Tensor:
    residual = drawn - goal.values
    total = residual.new_zeros(())
    if weights.l2:
        total = total + weights.l2 * goal.mean(residual.square())
    if weights.l1:
        total = total + weights.l1 * goal.mean(residual.abs())
    if weights.ssim:
        # Where the mask hides the target, the render is taken to equal it.
        seen = drawn if goal.weights is None else goal.values + residual * goal.weights
        seen, wanted = torch.broadcast_tensors(seen / goal.data_range, goal.values / goal.data_range)
        total = total + weights.ssim * (1 - ssim_map(seen, wanted).mean())
    return total
