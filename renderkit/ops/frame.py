"""What every 3D op and every object draws."""

from typing import NamedTuple

import torch
from torch import Tensor


class Frame(NamedTuple):
    """What a scene or an object draws."""

    color: Tensor
    """`(H, W, C)`, over the background. With none, it is premultiplied by `alpha`."""
    alpha: Tensor
    """`(H, W)`: how much of each pixel the objects cover."""
    depth: Tensor
    """`(H, W)`: the expected camera z; 0 where empty, and for objects in the picture's plane."""


def background_gradient(grad_color: Tensor, exposure: Tensor) -> Tensor:
    """`exposure`, `(..., H, W, 1)`, is the background's share of each pixel.

    In float64, the order that torch's threads add in is lost in rounding to float32. Rows are summed first,
    as torch's CUDA sum over a whole picture reads unwritten scratch, which compute-sanitizer reports.
    """
    shares = (grad_color * exposure).where(exposure != 0, 0)
    return shares.sum(-2, dtype=torch.float64).sum(-2).float()


def weighted(weight: Tensor, values: Tensor) -> Tensor:
    """`weight * values`, which passes `values` no gradient where the weight is zero, not even a NaN."""
    if values.requires_grad:
        values = values.where(weight != 0, values.detach())
    return weight * values
