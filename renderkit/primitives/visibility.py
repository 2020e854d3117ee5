"""A visibility estimate for automatic framing, which tells visible fog from invisible haze."""

import torch
from torch import Tensor

from renderkit import ops

# Five of 255 levels.
_MIN_VISIBLE_ALPHA = 0.02
# This many overlapping primitives of the lowest rendered opacity are well above that.
_N_NEIGHBORS = 16


@torch.no_grad()
def visible_mask(centers: Tensor, areas: Tensor, opacities: Tensor, colors: Tensor, stride: int) -> Tensor:
    """`(N,)`: which primitives are visible, alone or where faint ones overlap.

    The faint ones are projected along each axis, and the alpha at each is estimated from its nearest
    neighbours in that projection. It must be visible in two of the three, as haze in line with a fog passes
    in one.

    Args:
        areas: `(N,)`, the integral of each one's falloff across the line of sight.
        stride: the subsampling stride: how many of the object's primitives each of these stands for.
    """
    alphas = opacities * colors.amax(1).clamp(min=1)
    visible = alphas >= _MIN_VISIBLE_ALPHA
    faint = ~visible
    if (count := int(faint.sum())) < 2:
        return visible
    centers, areas, alphas = centers[faint], areas[faint], alphas[faint]
    votes = torch.zeros_like(alphas)
    for projection in 1 - torch.eye(3, device=centers.device):
        index, distances = ops.knn(centers * projection, None, min(_N_NEIGHBORS, count))
        neighbors = index.long()
        coverage = (areas[neighbors] / (torch.pi * distances[:, -1:] ** 2)).nan_to_num(1).clamp(max=1)
        votes += stride * (alphas[neighbors] * coverage).sum(1) >= _MIN_VISIBLE_ALPHA
    visible[faint] = votes >= 2
    return visible
