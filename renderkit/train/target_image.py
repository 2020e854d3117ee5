"""The image that a fit is to match: reading it with its mask, and the statistics that scale the fit."""

import math
import warnings
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from renderkit.errors import InputError
from renderkit.io.images.buffer import Floats, ImageBuffer
from renderkit.train.pixel_sampling import StratifiedSampler

# Enough pixels to find an image's median brightness.
_SAMPLES = 4096
# Past this, squared errors overflow float32.
_MAX_VALUE = 1e12


@dataclass(frozen=True)
class MaskedImage:
    """An image on the host, with each pixel's weight in the loss."""

    image: ImageBuffer
    weights: Floats | None = None
    """`(H, W)`, from 0 to 1."""


def apply_mask(
    image: ImageBuffer, mask: ImageBuffer | None, name: Path | str, mask_name: Path | str
) -> tuple[MaskedImage, MaskedImage]:
    """Weights an image by a mask, and its pixels that are not finite by 0.

    Returns that, and the same from the values as the files store them, before any conversion of colours.
    """
    if mask is not None and mask.size != image.size:
        raise InputError("{}: is {}x{}, but the target is {}x{}".format(mask_name, *mask.size, *image.size))
    finite = np.asarray(np.isfinite(image.premultiply()).all(2)) if image.is_float else np.ones(0, bool)
    if skipped := (~finite).sum():
        warnings.warn(f"{name}: skipped {skipped} pixel(s) with a NaN or infinite value", stacklevel=2)

    def weigh(image: ImageBuffer, mask: ImageBuffer | None) -> MaskedImage:
        weights = None if mask is None else _mask_weights(mask)
        if not skipped:
            return MaskedImage(image, weights)
        weights = finite.astype(np.float32) if weights is None else weights * finite
        return MaskedImage(image.zero_where(~finite), weights)

    stored = weigh(image.as_stored, mask and mask.as_stored)
    target = weigh(image, mask) if image.unconverted or (mask and mask.unconverted) else stored
    if target.image.is_float and np.abs(target.image.premultiply()).max() > _MAX_VALUE:
        raise InputError(f"{name}: holds values beyond ±{_MAX_VALUE:g}; scale it down")
    if target.weights is not None and not target.weights.any():
        raise InputError(
            f"{name if mask is None else mask_name}: leaves no pixel to fit; a mask is white where it counts"
        )
    return target, stored


def _mask_weights(mask: ImageBuffer) -> Floats:
    """A mask's weights, of which the largest is 1: a segmentation tool marks pixels with level 1 of 255."""
    weights: Floats = np.nan_to_num(mask.color.mean(2) * mask.alpha[..., 0]).clip(min=0)
    return weights / weights.max() if weights.any() else weights


class TargetImage:
    """An image to fit, on the device."""

    def __init__(self, source: MaskedImage, device: torch.device) -> None:
        self.source = source
        self.pixels = torch.from_numpy(source.image.premultiply()).to(device).permute(2, 0, 1).contiguous()
        """`(C, H, W)`, premultiplied, with alpha last if C is 2 or 4. Zero where the mask is."""
        self.mask: Tensor | None = None
        """`(H, W)`: each pixel's weight in the loss, from 0 to 1."""
        if source.weights is not None:
            self.mask = torch.from_numpy(source.weights).to(device).contiguous()
            self.pixels = self.pixels * (self.mask > 0)
        self.size = source.image.size
        self.has_alpha = source.image.has_alpha
        self.color_channels = len(self.pixels) - self.has_alpha
        self.area = math.prod(self.size) if self.mask is None else int(self.mask.count_nonzero())
        """The number of pixels that count at all."""
        low, high = torch.stack(torch.aminmax(self.pixels[: self.color_channels])).tolist()
        self.peak: float = max(-low, high) if max(-low, high) > 1e-30 else 1.0
        """The magnitude of the largest colour value; 1 for a black image."""
        self.data_range = max(self.peak, 1.0)
        """The peak signal of PSNR and SSIM."""

    def straight_peak(self, min_alpha: float) -> float:
        """The largest colour over its alpha, which counts as at least `min_alpha`; no less than `peak`."""
        if not self.has_alpha:
            return self.peak
        return max((self.pixels[:-1] / self.pixels[-1].clamp(min_alpha, 1)).max().item(), self.peak)

    @cached_property
    def median_level(self) -> float:
        """How bright the bulk of an HDR image is, as a fraction of its peak. It is 1 for any other image."""
        if self.peak <= 1:
            return 1.0
        colors = self.pixels[: self.color_channels].flatten(1)
        samples = colors[:, :: colors.shape[1] // _SAMPLES | 1].abs().amax(0).cpu()
        lit = samples[samples > 0]
        bulk = max(4 * lit.median().item(), 1.0) if len(lit) else 1.0
        return min(max(bulk / self.peak, 1e-6), 1.0)

    @cached_property
    def channel_scale(self) -> Tensor:
        """`(C, 1, 1)`: the peak for each colour channel, and 1 for alpha."""
        scales = [self.peak] * self.color_channels + [1.0] * self.has_alpha
        return self.pixels.new_tensor(scales)[:, None, None]

    @cached_property
    def normalized(self) -> Tensor:
        """The pixels over `channel_scale`."""
        return self.pixels if self.peak == 1 else self.pixels / self.channel_scale

    @cached_property
    def sampler(self) -> StratifiedSampler:
        return StratifiedSampler(*self.size, self.pixels.device, self.mask)
