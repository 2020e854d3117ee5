"""Tone mapping linear float photos to 8 bits without clipping their range."""

from dataclasses import dataclass
from statistics import median

import numpy as np

from renderkit.io.images.buffer import Floats, ImageBuffer
from renderkit.io.images.profiles import SRGB_CURVE

# Photos that peak below this are brightened, as they would use few of the 256 values.
_MIN_PEAK = 1 / 16
_BRIGHT_QUANTILE, _QUANTILE_SAMPLES = 0.99, 2**18
# Past this, float32 cannot tell the curve from its limit.
_MAX_WHITE = 1e12


@dataclass(frozen=True)
class ToneCurve:
    """The extended operator of Reinhard et al. (2002), followed by the sRGB transfer function.

    With x = `exposure` times a value, the result is sRGB(x (1 + x / white²) / (1 + x)). It maps `white` to 1,
    and with a `white` of 1 it is sRGB(x).
    """

    exposure: float = 1.0
    white: float = 1.0

    @classmethod
    def from_ranges(cls, ranges: list[tuple[float, float]]) -> "ToneCurve":
        """Fits one curve to all photos, from each one's `value_range`."""
        bright, peak = median(bright for bright, _ in ranges), max(peak for _, peak in ranges)
        exposure = 1 / peak if 1 / _MAX_WHITE < peak < _MIN_PEAK else 1 / max(bright, 1)
        return cls(exposure, min(max(exposure * peak, 1.0), _MAX_WHITE))

    def encode(self, linear: Floats) -> Floats:
        """Maps linear values to 0..1. Those below 0 or above white are clipped."""
        x = (linear * np.float32(self.exposure)).clip(0, self.white)
        return np.asarray(SRGB_CURVE.inverse(x * (1 + x / self.white**2) / (1 + x)), np.float32)

    def encode_image(self, image: ImageBuffer) -> ImageBuffer:
        """Tone maps an image. An emissive pixel's alpha is raised until straight colour can hold it."""
        with np.errstate(over="ignore"):
            color = self.encode(image.color)
            if not image.has_alpha:
                return ImageBuffer(color)
            premultiplied, alpha = ImageBuffer(image.premultiply()).color, image.alpha.clip(0, 1)
            emissive = premultiplied.max(2, keepdims=True) * self.exposure > alpha * self.white * 1.001
        color = np.where(emissive, self.encode(premultiplied), color * alpha)
        alpha = np.maximum(alpha, color.max(2, keepdims=True))
        return ImageBuffer.from_premultiplied(np.concatenate([color, alpha], 2))


def value_range(image: ImageBuffer) -> tuple[float, float]:
    """The 99th percentile and the peak of the brightest channel, over the pixels that are finite."""
    values = ImageBuffer(image.premultiply()).color.max(2)
    values = values[np.isfinite(values)]
    if not values.size:
        return 0.0, 0.0
    samples = values[:: values.size // _QUANTILE_SAMPLES + 1]
    return float(np.quantile(samples, _BRIGHT_QUANTILE)), float(values.max())
