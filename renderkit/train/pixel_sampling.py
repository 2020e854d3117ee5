"""Stratified sampling of pixels from a density. csrc/sampling/sampling.h explains the method."""

import random
from functools import lru_cache, reduce
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from renderkit.ops.native import kernels, launch_context, to_dlpack

if TYPE_CHECKING:
    from renderkit.train.target_image import TargetImage

_BLOCK = 16
# A density in these units sums within 63 bits over the largest image.
_FIXED_POINT_ONE = 2.0**34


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


class StratifiedSampler:
    """Samples along a space-filling curve, so that pixels are spread without the clumps of random ones."""

    def __init__(self, width: int, height: int, device: torch.device, mask: Tensor | None = None) -> None:
        # A curve over blocks and one within a block: as good as one over all pixels, with no big sort.
        blocks = _hilbert_cells(-(-width // _BLOCK), -(-height // _BLOCK)).to(device)
        within = _hilbert_cells(_BLOCK, _BLOCK).to(device)
        x, y = (blocks[:, :, None] * _BLOCK + within[:, None]).flatten(1)
        self.curve, self.mask = y * width + x, mask
        if width % _BLOCK or height % _BLOCK:
            self.curve = self.curve[(x < width) & (y < height)]

    def sample(self, density: Tensor, count: int, seed: int, stage: int) -> tuple[Tensor, Tensor]:
        """`count` flat pixel indices, and the samples per pixel at each.

        `density` is from 0 to 1, and is multiplied in place by the mask.
        """
        if self.mask is not None:
            density *= self.mask
        ctx, pixels = launch_context(density.device), len(self.curve)
        scratch = density.new_empty(pixels + kernels.sampling.num_totals, dtype=torch.int64)
        pdf, totals = scratch[:pixels], scratch[pixels:]
        kernels.sampling.build_pdf(
            ctx, to_dlpack(density), to_dlpack(self.curve), count, to_dlpack(pdf), to_dlpack(totals)
        )
        indices, sample_density = self.curve.new_empty(count), density.new_empty(count)
        phase = random.Random(seed << 8 | stage).random()
        kernels.sampling.sample_inverse_cdf(
            ctx, to_dlpack(pdf.cumsum_(0)), to_dlpack(self.curve), phase, to_dlpack(indices),
            to_dlpack(sample_density),
        )  # fmt: skip
        return indices, sample_density


def error_density(residual: Tensor, target: "TargetImage") -> Tensor:
    """A density from 0 to 1 that follows a `(C, H, W)` residual, in units of the target's `channel_scale`."""
    density = residual.new_empty(residual.shape[1:])
    kernels.sampling.error_density(
        launch_context(residual.device), to_dlpack(residual), to_dlpack(target.normalized),
        target.median_level, to_dlpack(density),
    )  # fmt: skip
    return density


def edge_density(target: "TargetImage", floor: float) -> Tensor:
    """A density from 0 to 1: the image's gradient over 5x5 pixels, to the power 1.25.

    `floor` times its mean is added everywhere. A fit must not depend on the thread count, and torch's float
    sums and powers do. So the mean is a sum of integers, and the power is made of square roots.
    """
    image, level = target.normalized, target.median_level
    if level != 1:  # edges under highlights count less, or those would attract every primitive
        image = image / image.abs().clamp_(min=level)
    padded = functional.pad(image[None], (1, 1, 1, 1), mode="replicate")[0]
    squares = (padded[:, 1:-1, 2:] - padded[:, 1:-1, :-2]).square_()
    squares += (padded[:, 2:, 1:-1] - padded[:, :-2, 1:-1]).square_()
    strength = functional.pad(reduce(torch.add, squares).sqrt()[None], (2, 2, 2, 2))
    density = functional.avg_pool2d(strength, 5, stride=1)[0]
    density *= density.sqrt().sqrt_()
    density /= 2 * density.max().clamp(min=1e-30)
    total = (density * _FIXED_POINT_ONE).long().sum()
    return density.add_(total * (floor / _FIXED_POINT_ONE / density.numel()) + 1 / _FIXED_POINT_ONE)
