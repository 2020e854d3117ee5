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


def subpixel_view(strategy: Gaussians2DStrategy, target: TargetImage, offset: tuple[int, int]) -> TrainView:
    """The target, interpolated at an offset. The view's mask holds the weights, which may pass 1."""
    values, weights = torch.empty_like(target.normalized), torch.empty_like(target.normalized[0])
    kernels.gaussians2d.subpixel_target(
        launch_context(values.device), to_dlpack(target.normalized), maybe_to_dlpack(target.mask), *offset,
        subpixel_settings(strategy, target), to_dlpack(values), to_dlpack(weights),
    )  # fmt: skip
    return TrainView((values * target.channel_scale).permute(1, 2, 0), weights)
