"""How two pictures differ, in NumPy alone."""

import math
from dataclasses import dataclass

import numpy as np

from renderkit.errors import InputError
from renderkit.io.picture import Floats, Picture
from renderkit.io.threads import in_bands

# A value this close to halfway between two levels may round either way, depending on the device.
_TIE = 0.05
# Decoders turn one level into floats that differ by up to this ratio, which gives a PSNR above this.
_ROUNDING, _ROUNDING_DECIBELS = 2**-21, 120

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
    errors: Floats
    """`(H, W)`: each pixel's largest error over its channels, in whole 8-bit levels."""

    @property
    def max_error(self) -> float:
        return float(self.errors.max())

    @property
    def changed(self) -> float:
        """The share of the pixels that differ."""
        return float(np.count_nonzero(self.errors) / self.errors.size)

    def within(self, max_error: float, max_changed: float) -> bool:
        return self.max_error <= max_error and self.changed <= max_changed

    def describe(self) -> str:
        return f"{self.changed:.3%} of the pixels differ, by up to {self.max_error:g} level(s)"

    def heatmap(self) -> Picture:
        """Black where equal, through purple (4 levels), red (16) and yellow (64) to white."""
        return Picture(_HEAT_TABLE.take(np.minimum(self.errors, 255).astype(np.uint8), axis=0))


def alike(a: Picture, b: Picture) -> tuple[Picture, Picture]:
    """Both pictures with the same channels."""
    if a.size != b.size:
        raise InputError(f"the sizes differ: {a.size[0]}x{a.size[1]} and {b.size[0]}x{b.size[1]}")
    rgb, alpha = 3 in (a.color.shape[2], b.color.shape[2]), a.has_alpha or b.has_alpha
    return a.widened(rgb=rgb, alpha=alpha), b.widened(rgb=rgb, alpha=alpha)


def difference(a: Picture, b: Picture) -> Difference:
    """Colour counts in proportion to alpha, as what cannot be seen is arbitrary; but light counts in full."""
    a, b = alike(a, b)
    with np.errstate(invalid="ignore", over="ignore"):
        gaps = _gaps(a.pixels, b.pixels)
        if a.has_alpha:
            gaps[..., :-1] *= np.fmin(np.fmax(a.alpha, b.alpha), 1)
        if a.original is not None or b.original is not None:
            clear = (a.alpha <= 0) | (b.alpha <= 0)
            gaps = np.where(clear, _gaps(a.premultiplied(), b.premultiplied()), gaps)
        worst = np.maximum.reduce(list(np.moveaxis(gaps, 2, 0)))
        return Difference(np.floor(np.minimum(worst, 1e30) * 255 + (0.5 - _TIE)))


def _gaps(a: Floats, b: Floats) -> Floats:
    """Absolute differences. A NaN or an infinity is 0 from its like, and 1 from any other value."""
    gaps: Floats = np.abs(a - b)
    if np.isfinite(gaps).all():
        return gaps
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(same, np.float32(0), np.nan_to_num(gaps, nan=1, posinf=1))


def psnr(a: Floats, b: Floats, weights: Floats | None = None, data_range: float = 1) -> float:
    """Over all the channels of two `(H, W, C)` arrays; infinite if they differ only by float32 rounding."""

    def total(rows: slice) -> float:
        squares = np.square((a[rows] - b[rows]) / np.float32(data_range))
        return float((squares if weights is None else squares.mean(2) * weights[rows]).sum(dtype=np.float64))

    count = a.size if weights is None else float(weights.sum(dtype=np.float64))
    found = decibels(sum(in_bands(total, a.shape)) / count)
    if found > _ROUNDING_DECIBELS:
        close = np.isclose(a, b, rtol=_ROUNDING, atol=0).all(2)
        return math.inf if (close if weights is None else close | (weights == 0)).all() else found
    return found


def decibels(squared_error: float) -> float:
    return math.inf if squared_error == 0 else -10 * math.log10(squared_error)
