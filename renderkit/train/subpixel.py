"""Subpixel steps, which keep hairlines from between the pixels of 2D Gaussians.

csrc/gaussians2d/subpixel.h explains the method. The fused step has it built in.
"""

import numpy as np
import torch
from numpy.typing import NDArray

from renderkit.ops.native import kernels, launch_context, maybe_to_dlpack, to_dlpack
from renderkit.train.data import TrainView
from renderkit.train.strategies.image import Gaussians2DStrategy
from renderkit.train.target_image import TargetImage

# The offsets that subpixel steps take in turn, in half pixels. Both signs reach the image's border.
_OFFSETS = np.array([(1, 1), (-1, 0), (-1, -1), (0, 1), (1, -1), (1, 0), (-1, 1), (0, -1)])


def subpixel_offsets(strategy: Gaussians2DStrategy, steps: NDArray[np.integer]) -> NDArray[np.integer]:
    """`(N, 2)`: the offset of the subpixel step that goes with each step, or zeros if none does."""
    interval = strategy.subpixel_interval
    number, phase = np.divmod(steps, interval or 1)
    return np.where((phase[:, None] == interval // 2) & (interval > 0), _OFFSETS[number % len(_OFFSETS)], 0)


def subpixel_settings(
    strategy: Gaussians2DStrategy, target: TargetImage
) -> kernels.gaussians2d.SubpixelSettings:
    return kernels.gaussians2d.SubpixelSettings(
        flat_weight=strategy.subpixel_weight,
        edge_weight=strategy.subpixel_edge_weight,
        flat_contrast=strategy.subpixel_contrast * target.median_level,
    )


class SubpixelView:
    """The target of a subpixel step through autograd. Its tensors stay in place, for a CUDA graph to read."""

    def __init__(self, strategy: Gaussians2DStrategy, target: TargetImage) -> None:
        self._strategy, self._target = strategy, target
        self._values, self._weights = torch.empty_like(target.pixels), torch.empty_like(target.pixels[0])
        self.view = TrainView(self._values.permute(1, 2, 0), self._weights)
        """The interpolated image. Its mask holds the weights, which may pass 1."""
        self.offset = target.pixels.new_zeros(2)
        """Where that is sampled, in pixels."""

    def prepare(self, step: int) -> bool:
        """Returns whether a subpixel step goes with this one, and if so makes its target."""
        target, ((x, y),) = self._target, subpixel_offsets(self._strategy, np.array([step])).tolist()
        if not (x or y):
            return False
        settings = subpixel_settings(self._strategy, target)
        kernels.gaussians2d.subpixel_target(
            launch_context(self.offset.device), to_dlpack(target.normalized), maybe_to_dlpack(target.mask),
            x, y, settings, to_dlpack(self._values), to_dlpack(self._weights),
        )  # fmt: skip
        self._values *= target.channel_scale
        self.offset[0].fill_(x / 2)
        self.offset[1].fill_(y / 2)
        return True
