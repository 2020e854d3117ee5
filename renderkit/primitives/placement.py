"""Choosing pixels evenly from a density. csrc/sampling/sampling.h explains the method."""

import random
from functools import lru_cache, reduce

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from renderkit.ops.native import kernels, launch_context, to_dlpack
from renderkit.primitives.goal import Goal

_BLOCK = 16
# A density in these units sums within 63 bits over the largest picture.
_WHOLE = 2.0**34


@lru_cache(maxsize=8)
def _hilbert_cells(columns: int, rows: int) -> Tensor:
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
    return torch.from_numpy(np.stack([cell_x[order], cell_y[order]]))


class Placer:
    """Steps along a space-filling curve, so that picks are spread without the clumps of random draws."""

    def __init__(self, width: int, height: int, device: torch.device) -> None:
        # A curve over blocks and one within a block: as good as one over all pixels, with no big sort.
        blocks = _hilbert_cells(-(-width // _BLOCK), -(-height // _BLOCK)).to(device)
        within = _hilbert_cells(_BLOCK, _BLOCK).to(device)
        x, y = (blocks[:, :, None] * _BLOCK + within[:, None]).flatten(1)
        self.curve = y * width + x
        if width % _BLOCK or height % _BLOCK:
            self.curve = self.curve[(x < width) & (y < height)]

    def pick_for(
        self, goal: Goal, density: Tensor, count: int, seed: int, stage: int
    ) -> tuple[Tensor, Tensor]:
        """A stage's picks, within the goal's mask, by which `density` is multiplied in place."""
        if goal.weights is not None:
            density *= goal.weights
        return self.pick(density, count, phase=random.Random(seed << 8 | stage).random())

    def pick(self, density: Tensor, count: int, phase: float) -> tuple[Tensor, Tensor]:
        """`count` flat pixel indices, and the picks to a pixel at each.

        `density` is from 0 to 1, and `phase`, in [0, 1), shifts all the picks.
        """
        place, pixels = launch_context(density.device), len(self.curve)
        scratch = density.new_empty(pixels + kernels.sampling.num_totals, dtype=torch.int64)
        masses = scratch[:pixels]
        kernels.sampling.build_pdf(
            place,
            to_dlpack(density),
            to_dlpack(self.curve),
            count,
            to_dlpack(masses),
            to_dlpack(scratch[pixels:]),
        )
        picked, crowding = self.curve.new_empty(count), density.new_empty(count)
        kernels.sampling.sample_inverse_cdf(
            place,
            to_dlpack(masses.cumsum_(0)),
            to_dlpack(self.curve),
            phase,
            to_dlpack(picked),
            to_dlpack(crowding),
        )
        return picked, crowding


def error_density(residual: Tensor, goal: Goal) -> Tensor:
    """From 0 to 1, for a `(C, H, W)` residual in the goal's units."""
    density = residual.new_empty(residual.shape[1:])
    kernels.sampling.error_density(
        launch_context(residual.device),
        to_dlpack(residual),
        to_dlpack(goal.scaled),
        goal.level,
        to_dlpack(density),
    )
    return density


def edge_density(goal: Goal, floor: float) -> Tensor:
    """From 0 to 1: the goal's gradient over 5 x 5 pixels, to the power 1.25.

    `floor` times its mean is added everywhere.

    A fit must not depend on the thread count, and torch's float sums and powers do. So the mean is a sum of
    integers, and the power is made of square roots.
    """
    # Edges under highlights far above the picture's level count less, or those would draw every item.
    picture = goal.scaled if goal.level == 1 else goal.scaled / goal.scaled.abs().clamp_(min=goal.level)
    padded = functional.pad(picture[None], (1, 1, 1, 1), mode="replicate")[0]
    squares = (padded[:, 1:-1, 2:] - padded[:, 1:-1, :-2]).square_()
    squares += (padded[:, 2:, 1:-1] - padded[:, :-2, 1:-1]).square_()
    strength = functional.pad(reduce(torch.add, squares).sqrt()[None], (2, 2, 2, 2))
    density = functional.avg_pool2d(strength, 5, stride=1)[0]
    density *= density.sqrt().sqrt_()
    density /= 2 * density.max().clamp(min=1e-30)
    return density.add_((density * _WHOLE).long().sum() * (floor / _WHOLE / density.numel()) + 1 / _WHOLE)
