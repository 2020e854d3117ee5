"""What imageio cannot do: reading a header in full, decoding HEIC, and taking a caller's Pillow image."""

import struct
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, PngImagePlugin, UnidentifiedImageError

from renderkit.errors import InputError
from renderkit.extras import import_optional
from renderkit.io.images import png_chunks
from renderkit.io.images.buffer import ImageBuffer, UInts
from renderkit.io.images.color_tags import cicp_profile, exif_profile
from renderkit.io.images.formats import HEIC, Format, damaged_error, unrecognized_error
from renderkit.io.images.profiles import apply_lcms, attach_profile, gray_or_rgb_mode, validate_profile
from renderkit.limits import check_image_size

_MP_ENTRY_TAG = 0xB002
_limits_lock = threading.Lock()


@contextmanager
def open_image(path: Path, format: Format) -> Iterator[Image.Image]:
    """Opens a file and checks its size, without decoding it. A failure in the block is an `InputError`."""
    assert format.pillow_name
    if format is HEIC:
        import_optional(
            "pillow_heif", f"{path}: HEIC", alternative="save it as a JPEG"
        ).register_heif_opener()
    try:
        with without_limits():
            image = Image.open(path, formats=[format.pillow_name])
        with image:
            check_image_size(*image.size, path)
            yield image
    except InputError:
        raise
    except UnidentifiedImageError:
        raise unrecognized_error(path) from None
    except (OSError, SyntaxError, ValueError, EOFError, IndexError, RuntimeError, struct.error) as error:
        raise damaged_error(path, error) from error


@contextmanager
def without_limits() -> Iterator[None]:
    """Lifts Pillow's limits, which refuse a 200-megapixel photo or a large PNG profile. Ours stand in."""
    with _limits_lock:
        limits = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK
        Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = None, png_chunks.MAX_CHUNK_BYTES
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = limits


def read_heic(path: Path, format: Format) -> ImageBuffer:
    """Decodes a HEIC's primary image, upright. imageio would take its first image, and only 8 bits of it."""
    with open_image(path, format) as header:
        image = decode(header, str(path))
        if header.info.get("bit_depth", 8) > 8:
            full_depth = attach_profile(_decode_full_depth_heic(path), find_profile(header, path), path)
            image = replace(full_depth, unconverted=image.as_stored)
        warn_of_further_frames(header, path)
    return image


def _decode_full_depth_heic(path: Path) -> ImageBuffer:
    """Decodes a HEIC of 10 or 12 bits, of which Pillow's plugin gives 8."""
    pillow_heif = import_optional("pillow_heif", f"{path}: HEIC")
    file = pillow_heif.open_heif(path, convert_hdr_to_8bit=False, hdr_to_16bit=False)
    pixels = np.divide(np.atleast_3d(file), 2 ** file.info["bit_depth"] - 1, dtype=np.float32)
    return ImageBuffer.from_premultiplied(pixels) if file.premultiplied_alpha else ImageBuffer(pixels)


def decode(image: Image.Image, name: str) -> ImageBuffer:
    """Converts an 8-bit Pillow image of any mode, upright and with its profile."""
    upright = ImageOps.exif_transpose(image)
    return to_buffer(image, lambda mode: np.asarray(upright.convert(mode)), name)


def to_buffer(header: Image.Image, decode_as: Callable[[str], UInts], name: str) -> ImageBuffer:
    """Builds an image from its header, and from a function that gives its upright pixels in a Pillow mode."""
    profile = find_profile(header, name)
    stored = ImageBuffer.from_array(decode_as(gray_or_rgb_mode(header)), name)
    if header.mode != "CMYK":
        return attach_profile(stored, profile, name)
    if cmyk_profile := validate_profile(profile, name, cmyk=True):
        converted = ImageBuffer.from_array(apply_lcms(decode_as("CMYK"), cmyk_profile), name)
        return replace(converted, unconverted=stored)
    return replace(stored, unconverted=stored)


def find_profile(header: Image.Image, name: object) -> object:
    """The embedded ICC profile, or one for the colour space that the file names by a code."""
    if profile := header.info.get("icc_profile"):
        return profile
    if nclx := header.info.get("nclx_profile"):
        return cicp_profile(nclx["color_primaries"], nclx["transfer_characteristics"], name)
    return (
        exif_profile(header.getexif()) if header.format in ("JPEG", "MPO") and header.mode == "RGB" else None
    )


def warn_of_further_frames(header: Image.Image, path: Path) -> None:
    """Counts the frames that are not read in a warning, if there are any."""
    if header.format == "MPO":  # a phone's or a camera's JPEG, whose other images are previews and gain maps
        entries = getattr(header, "mpinfo", {}).get(_MP_ENTRY_TAG, [])[1:]
        count = sum(entry["Attribute"]["MPType"].startswith("Multi-Frame") for entry in entries)
    else:
        count = getattr(header, "n_frames", 1) - 1
    if count:
        warnings.warn(f"{path}: ignored {count:,} further frame(s)", stacklevel=2)
