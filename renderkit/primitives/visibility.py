"""A visibility estimate for automatic framing, which tells visible fog from invisible haze."""

import torch
from torch import Tensor

from renderkit import ops

# Five of 255 levels.
_MIN_VISIBLE_ALPHA = 0.02
# This many overlapping primitives of the lowest rendered opacity are well above that.
_NEIGHBOURS = 16


@torch.no_grad()
def visible(centres: Tensor, areas: Tensor, opacities: Tensor, colors: Tensor, stride: int) -> Tensor:
    """`(N,)`: which primitives are visible, alone or where faint ones overlap.

    The faint ones are projected along each axis, and the alpha at each is estimated from its nearest
    neighbours in that projection. It must be visible in two of the three, as haze in line with a fog passes
    in one.

    Args:
        areas: `(N,)`, the integral of each one's falloff across the line of sight.
        stride: the subsampling stride: how many of the object's primitives each of these stands for.
    """
    alphas = opacities * colors.amax(1).clamp(min=1)
    seen = alphas >= _MIN_VISIBLE_ALPHA
    faint = ~seen
    if (count := int(faint.sum())) < 2:
        return seen
    centres, areas, alphas = centres[faint], areas[faint], alphas[faint]
    votes = torch.zeros_like(alphas)
    for keep in 1 - torch.eye(3, device=centres.device):
        index, distances = ops.knn(centres * keep, None, min(_NEIGHBOURS, count))
        near = index.long()
        covered = (areas[near] / (torch.pi * distances[:, -1:] ** 2)).nan_to_num(1).clamp(max=1)
        votes += stride * (alphas[near] * covered).sum(1) >= _MIN_VISIBLE_ALPHA
    seen[faint] = votes >= 2
    return seen
