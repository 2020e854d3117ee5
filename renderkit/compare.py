"""Comparing images: per-pixel errors, heatmaps and PSNR, in NumPy alone."""

import math
from dataclasses import dataclass

import numpy as np

from renderkit.errors import InputError
from renderkit.io.images.buffer import Floats, ImageBuffer
from renderkit.io.threads import map_row_chunks

# A value this close to halfway between two levels may round either way, depending on the device.
_TIE_MARGIN = 0.05
# Decoders turn one level into floats that differ by up to this ratio, which gives a PSNR above this.
_ROUNDING_RTOL, _ROUNDING_PSNR = 2**-21, 120

# An error in 8-bit levels, and its colour.
_HEAT_LEVELS = (0, 1, 4, 16, 64, 255)
_HEAT_COLORS = np.array(
    [[0, 0, 0], [30, 15, 75], [120, 28, 109], [212, 72, 66], [250, 175, 20], [255, 255, 220]]
)
_HEAT_TABLE = np.stack(
    [np.interp(np.arange(256), _HEAT_LEVELS, channel) / 255 for channel in _HEAT_COLORS.T],
    1,
    dtype=np.float32,
)


@dataclass(frozen=True)
class Difference:
    """The per-pixel difference between two images."""

    errors: Floats
    """Each pixel's largest error over its channels, in whole 8-bit levels, as `(H, W)`."""

    @property
    def max_error(self) -> float:
        return float(self.errors.max())

    @property
    def changed_fraction(self) -> float:
        """The fraction of the pixels that differ."""
        return float(np.count_nonzero(self.errors) / self.errors.size)

    def within(self, max_error: float, max_changed: float) -> bool:
        return self.max_error <= max_error and self.changed_fraction <= max_changed

    def describe(self) -> str:
        return f"{self.changed_fraction:.3%} of the pixels differ, by up to {self.max_error:g} level(s)"

    def heatmap(self) -> ImageBuffer:
        """Colours the errors: black at 0, through purple (4 levels), red (16) and yellow (64) to white."""
        return ImageBuffer(_HEAT_TABLE.take(np.minimum(self.errors, 255).astype(np.uint8), axis=0))


def match_channels(a: ImageBuffer, b: ImageBuffer) -> tuple[ImageBuffer, ImageBuffer]:
    """Expands two images of one size to the same channels."""
    if a.size != b.size:
        raise InputError(f"the sizes differ: {a.size[0]}x{a.size[1]} and {b.size[0]}x{b.size[1]}")
    rgb, alpha = 3 in (a.color.shape[2], b.color.shape[2]), a.has_alpha or b.has_alpha
    return a.expand_channels(rgb=rgb, alpha=alpha), b.expand_channels(rgb=rgb, alpha=alpha)


def difference(a: ImageBuffer, b: ImageBuffer) -> Difference:
    """Compares two images pixel by pixel.

    Colour is weighted by alpha, since it is arbitrary where it cannot be seen. Emission counts in full.
    """
    a, b = match_channels(a, b)
    with np.errstate(invalid="ignore", over="ignore"):
        errors = _absolute_errors(a.pixels, b.pixels)
        if a.has_alpha:
            errors[..., :-1] *= np.fmin(np.fmax(a.alpha, b.alpha), 1)
        if a.stored_premultiplied is not None or b.stored_premultiplied is not None:
            transparent = (a.alpha <= 0) | (b.alpha <= 0)
            errors = np.where(transparent, _absolute_errors(a.premultiply(), b.premultiply()), errors)
        worst = np.maximum.reduce(list(np.moveaxis(errors, 2, 0)))
        return Difference(np.floor(np.minimum(worst, 1e30) * 255 + (0.5 - _TIE_MARGIN)))


def _absolute_errors(a: Floats, b: Floats) -> Floats:
    """Absolute differences. A NaN or an infinity is 0 from its like, and 1 from any other value."""
    errors: Floats = np.abs(a - b)
    if np.isfinite(errors).all():
        return errors
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(same, np.float32(0), np.nan_to_num(errors, nan=1, posinf=1))


def psnr(a: Floats, b: Floats, weights: Floats | None = None, data_range: float = 1) -> float:
    """The PSNR of two `(H, W, C)` arrays, with `(H, W)` weights; infinite within float32 rounding."""

    def sum_squared_errors(rows: slice) -> float:
        squares = np.square((a[rows] - b[rows]) / np.float32(data_range))
        return float((squares if weights is None else squares.mean(2) * weights[rows]).sum(dtype=np.float64))

    count = a.size if weights is None else float(weights.sum(dtype=np.float64))
    value = mse_to_psnr(sum(map_row_chunks(sum_squared_errors, a.shape)) / count)
    if value > _ROUNDING_PSNR:
        close = np.isclose(a, b, rtol=_ROUNDING_RTOL, atol=0).all(2)
        return math.inf if (close if weights is None else close | (weights == 0)).all() else value
    return value


def mse_to_psnr(mse: float) -> float:
    """The PSNR in dB for a mean squared error, where the peak is 1."""
    return math.inf if mse == 0 else -10 * math.log10(mse)
