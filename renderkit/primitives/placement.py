"""Choosing pixels evenly from a density.

A fit must not depend on the thread count, and torch's float sums and powers do. So sums here are of integers,
and powers are made of square roots.
"""

from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_BLOCK = 16
# The mass of the densest pixel: the most pixels of a picture then sum to under 2^63.
_FULL_MASS = 2.0**34
_LEVELLING_ROUNDS = 4


def _hilbert_cells(columns: int, rows: int) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """The (x, y) of a grid's cells, in the order in which a Hilbert curve passes them."""
    cell_y, cell_x = np.divmod(np.arange(rows * columns, dtype=np.int32), columns)
    x, y, key = cell_x, cell_y, np.zeros(rows * columns, np.int64)
    bits = (max(columns, rows) - 1).bit_length()
    for bit in reversed(range(bits)):
        right, up = (x >> bit) & 1, (y >> bit) & 1
        key = key * 4 + ((3 * right) ^ up)
        flip = ((1 - up) & right) * (2**bits - 1)
        x, y = np.where(up, x, y ^ flip), np.where(up, y, x ^ flip)
    order = key.argsort()
    return cell_x[order], cell_y[order]


@lru_cache(maxsize=8)
def _hilbert_tensor(columns: int, rows: int) -> Tensor:
    return torch.from_numpy(np.stack(_hilbert_cells(columns, rows)))


class Placer:
    """Steps along a space-filling curve, so that picks are spread without the clumps of random draws."""

    def __init__(self, width: int, height: int, device: torch.device) -> None:
        # A curve over blocks and one within a block: it spreads as well as one over all pixels, with no big sort.
        blocks = _hilbert_tensor(-(-width // _BLOCK), -(-height // _BLOCK)).to(device)
        within = _hilbert_tensor(_BLOCK, _BLOCK).to(device)
        x, y = (blocks[:, :, None] * _BLOCK + within[:, None]).flatten(1)
        self.curve = y * width + x
        if width % _BLOCK or height % _BLOCK:
            self.curve = self.curve[(x < width) & (y < height)]

    def pick(self, density: Tensor, count: int, phase: float) -> tuple[Tensor, Tensor]:
        """`count` flat pixel indices, and the picks per pixel at each. `phase`, in [0, 1), shifts them all.

        The density is levelled off at about one pick a pixel: a crowd on one spot only overshoots together.
        """
        along = density.flatten().index_select(0, self.curve)
        mass = along.div_(along.max().clamp(min=1e-37)).mul_(_FULL_MASS).long().add_(1)
        for _ in range(_LEVELLING_ROUNDS):
            mass.clamp_(max=mass.sum() // min(count, len(mass)) + 1)
        running = mass.cumsum(0)
        spacing = running[-1].double() / count
        marks = (torch.arange(count, dtype=torch.float64, device=mass.device) + phase) * spacing
        places = torch.searchsorted(running, marks.long(), right=True).clamp_(max=len(mass) - 1)
        return self.curve[places].long(), (mass[places] / spacing).float()


def squared_length(planes: Tensor) -> Tensor:
    """The sum of squares over the first axis, added in order."""
    total = planes[0].square()
    for plane in planes[1:]:
        total += plane.square()
    return total


def edge_strength(picture: Tensor) -> Tensor:
    """The size of a `(C, H, W)` picture's gradient, averaged over 5 x 5 pixels."""
    squares = torch.zeros_like(picture[0])
    for axis in (1, 2):
        if picture.shape[axis] > 1:
            squares += squared_length(torch.gradient(picture, dim=axis)[0])
    padded = torch.nn.functional.pad(squares.sqrt_()[None], (2, 2, 2, 2))
    return torch.nn.functional.avg_pool2d(padded, 5, stride=1)[0]


def mean_of(density: Tensor) -> Tensor:
    """The mean of values that are not negative."""
    unit = density.max().clamp(min=1e-20) / _FULL_MASS
    return ((density / unit).long().sum().double() / density.numel()).float() * unit
