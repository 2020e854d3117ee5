"""Converting photos to sRGB, and measuring the fraction of pixels that this clips."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
from PIL import Image  # 8-bit photos stay Pillow images until they are resized: see `photos`

from renderkit.io.captures.data import PosedImage
from renderkit.io.captures.tone_curve import ToneCurve, value_range
from renderkit.io.images.buffer import Floats, ImageBuffer
from renderkit.io.images.profiles import (
    SRGB_CURVE,
    convert_colors,
    count_out_of_gamut,
    pillow_to_srgb,
    to_linear_srgb,
    to_srgb,
)
from renderkit.io.images.reader import open_8_bit, read_high_bit_depth

_FLOAT_SUFFIXES = (".exr", ".tif", ".tiff")
# The pixels along each side of the sample from which colours out of gamut are counted.
_GAMUT_SAMPLES = 256
# How far a float may lie outside 0 to 1 before clipping changes its 8-bit value.
_RANGE_MARGIN = 0.002

_OUT_OF_GAMUT = "lie outside the gamut of sRGB, and are clipped"
_OUT_OF_RANGE = "lie outside the range of 8 bits, and are clipped"
_NEGATIVE = "are negative, and are clipped to 0"
_NOT_FINITE = "are NaN or infinite, and are left out"


def assign_tone_curve(posed_images: Sequence[PosedImage], threads: int = 1) -> list[PosedImage]:
    """The images, with one shared tone curve set on those of linear floats, which are decoded to fit it."""
    by_suffix = [
        [posed_image for posed_image in posed_images if posed_image.path.suffix.lower() == suffix]
        for suffix in _FLOAT_SUFFIXES
    ]
    candidates = [
        posed_image for group in by_suffix if group and _linear_range(group[0]) for posed_image in group
    ]
    with ThreadPoolExecutor(threads, "renderkit-reader") as readers:
        ranges = dict(zip(candidates, readers.map(_linear_range, candidates), strict=True))
    if not any(ranges.values()):
        return list(posed_images)
    curve = ToneCurve.from_ranges([*filter(None, ranges.values())])
    return [
        replace(posed_image, tone_curve=curve) if ranges.get(posed_image) else posed_image
        for posed_image in posed_images
    ]


def _linear_range(posed_image: PosedImage) -> tuple[float, float] | None:
    """The `value_range` of a floating-point photo; `None` for any other."""
    with open_8_bit(posed_image.path) as opened:
        if opened:
            return None
    image = read_high_bit_depth(posed_image.path, name=posed_image.path.parent)[0]
    return value_range(_to_linear(image)) if image.is_float else None


def _to_linear(image: ImageBuffer) -> ImageBuffer:
    """A float image in linear sRGB, which it is assumed to be in already unless it has a profile."""
    if image.profile is None:
        return image
    image = to_srgb(image)
    with np.errstate(all="ignore"):
        color = to_linear_srgb(image.color, None)
    return ImageBuffer(np.concatenate([color, image.alpha], 2) if image.has_alpha else color, is_float=True)


def mask_non_finite(image: ImageBuffer, dropped: dict[str, float]) -> tuple[ImageBuffer, Image.Image | None]:
    """The image with any non-finite pixels set to opaque black, and then a mask that excludes them."""
    if not image.is_float or (finite := np.asarray(np.isfinite(image.premultiply()).all(2))).all():
        return image, None
    dropped[_NOT_FINITE] = 1 - finite.mean()
    values = np.where(finite[..., None], image.premultiply(), np.float32(0))
    if image.has_alpha:
        values[~finite, -1] = 1
    cleaned = replace(ImageBuffer.from_premultiplied(values, is_float=True), profile=image.profile)
    return cleaned, Image.fromarray(finite * np.uint8(255))


def high_depth_to_srgb(image: ImageBuffer, curve: ToneCurve | None, dropped: dict[str, float]) -> ImageBuffer:
    """Converts a 16-bit or float photo to sRGB. The fractions of pixels clipped are added to `dropped`."""
    if curve:
        image = _to_linear(image)
        dropped[_NEGATIVE] = (image.color * curve.exposure < -_RANGE_MARGIN * SRGB_CURVE.c).any(2).mean()
        return curve.encode_image(image)
    if image.is_float:
        dropped[_OUT_OF_RANGE] = (np.abs(image.color - 0.5) > 0.5 + _RANGE_MARGIN).any(2).mean()
    converted = to_srgb(image)
    if image.profile and converted is not image:
        stride = max(image.size) // _GAMUT_SAMPLES + 1
        dropped[_OUT_OF_GAMUT] = _out_of_gamut_fraction(image.color[::stride, ::stride], image.profile)
    return converted


def uint8_to_srgb(image: Image.Image, name: object, dropped: dict[str, float]) -> Image.Image:
    """Converts an 8-bit photo to sRGB, and updates `dropped`. `name` prefixes any profile warning."""
    converted = pillow_to_srgb(image, name)
    if converted is not image and image.mode in ("RGB", "RGBA", "CMYK"):
        stride = max(image.size) // _GAMUT_SAMPLES + 1
        samples = np.asarray(image)[::stride, ::stride, : 4 if image.mode == "CMYK" else 3]
        colors = np.divide(samples, 255, dtype=np.float32)
        dropped[_OUT_OF_GAMUT] = _out_of_gamut_fraction(colors, image.info["icc_profile"])
    return converted


def _out_of_gamut_fraction(colors: Floats, profile: bytes) -> float:
    return count_out_of_gamut(convert_colors(colors, profile)) / colors[..., 0].size
