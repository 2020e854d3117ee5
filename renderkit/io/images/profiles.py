"""Converting values to sRGB through an ICC colour profile. Values with no profile count as sRGB.

imageio has no colour management, so LittleCMS is called through Pillow.
"""

import io
import warnings
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

from renderkit.io.images import icc
from renderkit.io.images.buffer import Floats, ImageBuffer, UInts
from renderkit.io.threads import map_row_chunks
from renderkit.limits import MAX_PROFILE_BYTES

SRGB_PRIMARIES = ((0.64, 0.33), (0.30, 0.60), (0.15, 0.06))
SRGB_CURVE = icc.ParametricCurve(2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045)
XYZ_TO_SRGB = np.linalg.inv(icc.rgb_to_xyz(SRGB_PRIMARIES, icc.D65))

_PILLOW_MODES = {"GRAY": "L", "RGB": "RGB", "CMYK": "CMYK"}
# How far outside 0 to 1 a converted value must be to count as out of gamut: well past 8-bit rounding.
_GAMUT_MARGIN = 0.1
_LINEAR_TOLERANCE = 1e-3
_CACHED_PROFILES = 8


def to_srgb(image: ImageBuffer, name: object = None) -> ImageBuffer:
    """The image in sRGB, with its alpha and its depth. One that is already sRGB is returned as it is.

    Colours outside sRGB's gamut are clipped, unless the image `is_float`. Given the image's
    `name`, a warning counts them.
    """
    if image.profile is None or is_srgb(image.profile):
        return image
    profile, image = image.profile, image.fold_emission_into_alpha()
    color = convert_colors(image.color, profile)
    if not image.is_float:
        if name is not None and (count := count_out_of_gamut(color)):
            warnings.warn(f"{name}: clipped {count:,} pixel(s) to the gamut of sRGB", stacklevel=2)
        color.clip(0, 1, out=color)
    pixels = np.concatenate([color, image.alpha], 2) if image.has_alpha else color
    return ImageBuffer(pixels, image.is_float)


def to_common_color_space(
    first: ImageBuffer, second: ImageBuffer, names: tuple[object, object] = (None, None)
) -> tuple[ImageBuffer, ImageBuffer]:
    """Converts both images to sRGB, unless their profiles describe the same colour space."""
    if same_color_space(first.profile, second.profile):
        return first, second
    return to_srgb(first, names[0]), to_srgb(second, names[1])


def uint8_to_srgb(pixels: UInts, profile: bytes | None) -> UInts:
    """Converts `(H, W, C)` uint8 with straight alpha to sRGB, several times as fast as `to_srgb`."""
    if profile is None or is_srgb(profile):
        return pixels
    converted, channels = pixels.copy(), 3 if pixels.shape[2] >= 3 else 1
    if channels == 3 and icc.color_space(profile) == "RGB":
        converted[..., :3] = apply_lcms(pixels[..., :3], profile)
    else:
        ramp = ImageBuffer(np.linspace(0, 1, 256, dtype=np.float32)[None, :, None], profile=profile)
        converted[..., :channels] = to_srgb(ramp).to_uint8().ravel()[pixels[..., :channels]]
    return converted


def pillow_to_srgb(image: Image.Image, name: object) -> Image.Image:
    """Converts an 8-bit Pillow image to sRGB through its embedded profile, as L, LA, RGB or RGBA.

    A profile that cannot be used is ignored, with a warning that begins with `name`.
    """
    profile = validate_profile(image.info.get("icc_profile"), name, cmyk=image.mode == "CMYK")
    if profile and image.mode == "CMYK":
        return Image.fromarray(apply_lcms(np.asarray(image), profile))
    if profile is None or is_srgb(profile):
        return image
    pixels = np.asarray(image.convert(gray_or_rgb_mode(image)))
    return Image.fromarray(uint8_to_srgb(np.atleast_3d(pixels), profile).reshape(pixels.shape))


def gray_or_rgb_mode(image: Image.Image) -> str:
    """The mode among L, LA, RGB and RGBA that holds an 8-bit Pillow image of any mode."""
    return ("L" if image.mode in ("1", "L", "LA") else "RGB") + "A" * image.has_transparency_data


def convert_colors(colors: Floats, profile: bytes) -> Floats:
    """Converts `(..., C)` values to sRGB, without clipping. CMYK becomes RGB; grey stays grey."""
    rows = colors.reshape(-1, colors.shape[-1])
    converted = np.empty((len(rows), min(rows.shape[1], 3)), np.float32)
    space = icc.color_space(profile)

    def convert_chunk(chunk: slice) -> None:
        values = rows[chunk]
        if space == "GRAY":  # each channel alone, as a grey image may have been expanded to RGB
            converted[chunk] = _convert(values.reshape(-1, 1), profile)[:, 1].reshape(values.shape)
        elif values.shape[1] == 1:
            converted[chunk] = _convert(values.repeat(3, 1), profile)[:, 1:2]
        else:
            converted[chunk] = _convert(values, profile)

    with np.errstate(invalid="ignore", over="ignore", divide="ignore"):
        map_row_chunks(convert_chunk, rows.shape)
    return converted.reshape(*colors.shape[:-1], converted.shape[1])


def to_linear_srgb(colors: Floats, profile: bytes | None) -> Floats:
    """Converts `(..., C)` values to linear light with sRGB's primaries, without clipping."""
    encoded = colors if profile is None else convert_colors(colors, profile)
    return np.copysign(SRGB_CURVE(np.abs(encoded)), encoded)


def same_color_space(first: bytes | None, second: bytes | None) -> bool:
    """Whether two profiles give values the same meaning, as two makers' Display P3 do."""
    if first == second:
        return True
    srgb = [profile is None or is_srgb(profile) for profile in (first, second)]
    if any(srgb):
        return all(srgb)
    axis = np.linspace(0, 1, 9, dtype=np.float32)
    probes = np.stack(np.meshgrid(axis, axis, axis), -1)
    return np.allclose(to_linear_srgb(probes, first), to_linear_srgb(probes, second), atol=_LINEAR_TOLERANCE)


def count_out_of_gamut(srgb: Floats) -> int:
    """How many of the `(..., C)` colours from `convert_colors` change visibly when they are clipped."""
    return int(np.count_nonzero((np.abs(srgb - 0.5) > 0.5 + _GAMUT_MARGIN).any(-1)))


def attach_profile(image: ImageBuffer, profile: object, name: object) -> ImageBuffer:
    """Gives a decoded grey or RGB image its profile, or converts it to sRGB if no output can embed that."""
    validate_profile(profile, name)
    if not isinstance(profile, bytes):
        return image
    result = make_embeddable(replace(image, profile=profile), name)
    return result if result.pixels is image.pixels else replace(result, unconverted=image.as_stored)


def validate_profile(profile: object, name: object, *, cmyk: bool = False) -> bytes | None:
    """A file's profile, or None with a warning if it is damaged or is for another kind of values."""
    if not isinstance(profile, bytes) or not profile:
        return None
    space = icc.color_space(profile)
    if space and space not in (("CMYK",) if cmyk else ("GRAY", "RGB")):
        problem = f"is for {space!r} values, which it does not hold"
    elif _lcms_transform(profile) is None:
        problem = "is damaged"
    else:
        return profile
    warnings.warn(f"{name}: ignored its colour profile, which {problem}", stacklevel=2)
    return None


def profile_name(profile: bytes) -> str:
    """The profile's description, such as `Display P3`."""
    with suppress(OSError, ValueError):
        return (
            ImageCms.ImageCmsProfile(io.BytesIO(profile)).profile.profile_description or "unnamed"
        ).strip()
    return "unnamed"


def embeddable_profile(profile: bytes | None, channels: int) -> bytes | None:
    """The profile, if a file of this many channels can embed it; alpha may be one of them."""
    if profile is None or len(profile) > MAX_PROFILE_BYTES:
        return None
    return profile if icc.color_space(profile) == ("RGB" if channels >= 3 else "GRAY") else None


def make_embeddable(image: ImageBuffer, name: object = None) -> ImageBuffer:
    """Converts the image to sRGB, unless a file can embed its profile."""
    if embeddable_profile(image.profile, image.pixels.shape[2]):
        return image
    return replace(to_srgb(image, name), profile=None) if image.profile is not None else image


@lru_cache(_CACHED_PROFILES)
def is_srgb(profile: bytes) -> bool:
    """Whether a grey or RGB profile is within an 8-bit level of sRGB. An unusable one counts as sRGB."""
    if _lcms_transform(profile) is None or (space := icc.color_space(profile)) == "CMYK":
        return True
    steps = np.arange(0, 256, 5 if space == "GRAY" else 17, dtype=np.uint8)
    probes = np.stack(np.meshgrid(*[steps] * (1 if space == "GRAY" else 3)), -1)
    probes = probes.reshape(1, -1, probes.shape[-1])
    return bool(np.abs(apply_lcms(probes, profile).astype(int) - probes).max() <= 1)


def _convert(values: Floats, profile: bytes) -> Floats:
    """Converts `(N, C)` in the profile's channels to `(N, 3)` sRGB. Curves are mirrored below 0."""
    if (matrix_profile := _matrix_profile(profile)) is None:
        return _interpolate_lcms(values, profile)
    matrix = (XYZ_TO_SRGB @ matrix_profile.to_xyz).astype(np.float32)
    linear = np.zeros((len(values), 3), np.float32)
    for channel, curve, column in zip(values.T, matrix_profile.curves, matrix.T, strict=True):
        linear += np.copysign(curve(np.abs(channel)), channel)[:, None] * column
    return np.copysign(SRGB_CURVE.inverse(np.abs(linear)), linear)


def _interpolate_lcms(values: Floats, profile: bytes) -> Floats:
    """Converts through lookup tables, by tetrahedral interpolation between LittleCMS's 8-bit results."""
    scaled = np.nan_to_num(values).clip(0, 1) * 255
    corner = np.minimum(scaled, 254).astype(np.uint8)
    fractions, rows = scaled - corner, np.arange(len(values))
    previous = apply_lcms(corner[None], profile)[0].astype(np.float32)
    result: Floats = previous.copy()
    for axis in np.argsort(-fractions, 1).T:
        corner[rows, axis] += 1
        current = apply_lcms(corner[None], profile)[0].astype(np.float32)
        result += fractions[rows, axis, None] * (current - previous)
        previous = current
    return result / np.float32(255)


def apply_lcms(pixels: UInts, profile: bytes) -> NDArray[np.uint8]:
    """Converts `(H, W, C)` uint8 in a usable profile's channels to `(H, W, 3)` sRGB, with LittleCMS."""
    transform = _lcms_transform(profile)
    assert transform
    image = Image.frombytes(transform.input_mode, pixels.shape[1::-1], pixels.tobytes())
    return np.asarray(transform.apply(image))


_matrix_profile = lru_cache(_CACHED_PROFILES)(icc.read_matrix_profile)


@lru_cache(_CACHED_PROFILES)
def _lcms_transform(profile: bytes) -> ImageCms.ImageCmsTransform | None:
    """LittleCMS's transform to 8-bit sRGB with the perceptual intent; None for a damaged profile."""
    if (mode := _PILLOW_MODES.get(icc.color_space(profile) or "")) is None:
        return None
    # Optimised, a grey transform is a table of 33 points, which is coarse in the shadows.
    flags = ImageCms.Flags.NOOPTIMIZE if mode == "L" else ImageCms.Flags.NONE
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=flags)
    except (ImageCms.PyCMSError, OSError, ValueError):
        return None
