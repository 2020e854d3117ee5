"""`Frame`, the output of every 3D op and every object, and helpers for compositing its background."""

from typing import NamedTuple

import torch
from torch import Tensor


class Frame(NamedTuple):
    """A rendered image: colour, alpha and depth."""

    color: Tensor
    """`(H, W, C)`, over the background. With none, it is premultiplied by `alpha`."""
    alpha: Tensor
    """`(H, W)`: how much of each pixel the objects cover."""
    depth: Tensor
    """`(H, W)`: the expected camera z; 0 where empty, and for objects that are 2D."""


class GeometryFrame(NamedTuple):
    """A frame with its surface, which `geometry=True` asks for."""

    color: Tensor
    alpha: Tensor
    depth: Tensor
    normal: Tensor
    """`(H, W, 3)`: unit normals in the camera's axes, which face it; 0 where empty."""
    surface_depth: Tensor
    """`(H, W)`: the camera z at which each ray meets the surface; 0 where empty."""

    @property
    def frame(self) -> Frame:
        return Frame(self.color, self.alpha, self.depth)


def background_gradient(grad_color: Tensor, transmittance: Tensor) -> Tensor:
    """The gradient of the background colour, given each pixel's `transmittance`, `(..., H, W, 1)`.

    It is summed in float64, so that the order of torch's threads vanishes in the rounding to float32. Rows
    are summed first, as torch's CUDA sum over a whole image reads unwritten scratch, which compute-sanitizer
    reports.
    """
    contributions = (grad_color * transmittance).where(transmittance != 0, 0)
    return contributions.sum(-2, dtype=torch.float64).sum(-2).float()


def masked_mul(weight: Tensor, values: Tensor) -> Tensor:
    """`weight * values`, which passes `values` no gradient where the weight is zero, not even a NaN."""
    if values.requires_grad:
        values = values.where(weight != 0, values.detach())
    return weight * values
