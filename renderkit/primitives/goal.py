"""A picture to fit, on the device."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

# Enough pixels to find a picture's usual brightness.
_SAMPLES = 4096


@dataclass(frozen=True)
class Goal:
    values: Tensor
    """`(C, H, W)`, premultiplied, with alpha last if C is 2 or 4. Zero where the weight is."""
    weights: Tensor | None
    """`(H, W)`: each pixel's share in the loss, from 0 to 1."""

    @property
    def size(self) -> tuple[int, int]:
        return self.values.shape[2], self.values.shape[1]

    @property
    def has_alpha(self) -> bool:
        return len(self.values) in (2, 4)

    @property
    def color_channels(self) -> int:
        return len(self.values) - self.has_alpha

    @cached_property
    def area(self) -> int:
        """The pixels that count at all."""
        return math.prod(self.size) if self.weights is None else int(self.weights.count_nonzero())

    @cached_property
    def peak(self) -> float:
        """The size of the largest colour value; 1 for a black picture."""
        low, high = torch.stack(torch.aminmax(self.values[: self.color_channels])).tolist()
        peak: float = max(-low, high)
        return peak if peak > 1e-30 else 1.0

    def straight_peak(self, min_alpha: float) -> float:
        """The largest colour over its alpha, which counts as at least `min_alpha`; no less than `peak`."""
        if not self.has_alpha:
            return self.peak
        return max((self.values[:-1] / self.values[-1].clamp(min_alpha, 1)).max().item(), self.peak)

    @cached_property
    def level(self) -> float:
        """How bright the bulk of an HDR picture is, as a share of its peak. It is 1 for any other picture."""
        if self.peak <= 1:
            return 1.0
        colors = self.values[: self.color_channels].flatten(1)
        samples = colors[:, :: colors.shape[1] // _SAMPLES | 1].abs().amax(0).cpu()
        lit = samples[samples > 0]
        bulk = max(4 * lit.median().item(), 1.0) if len(lit) else 1.0
        return min(max(bulk / self.peak, 1e-6), 1.0)

    @cached_property
    def units(self) -> Tensor:
        """`(C, 1, 1)`: the peak for each colour channel, and 1 for alpha."""
        units = [self.peak] * self.color_channels + [1.0] * self.has_alpha
        return self.values.new_tensor(units)[:, None, None]

    @cached_property
    def scaled(self) -> Tensor:
        """The values in those units."""
        return self.values if self.peak == 1 else self.values / self.units

    @property
    def data_range(self) -> float:
        """The peak signal of PSNR and SSIM."""
        return max(self.peak, 1.0)

    def mean(self, by_pixel: Tensor) -> Tensor:
        """The weighted mean of a `(C, H, W)` tensor."""
        if self.weights is None:
            return by_pixel.mean()
        return (by_pixel * self.weights).sum() / (self._total_weight * len(by_pixel))

    @cached_property
    def _total_weight(self) -> Tensor:
        assert self.weights is not None
        return self.weights.sum()
