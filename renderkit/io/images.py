"""Reading image files.

OpenImageIO reads the formats that may be deeper than 8 bits, which Pillow would cut down. Pillow reads the
rest: OpenImageIO passes a truncated JPEG in silence. Values are kept as stored, with their colour profile;
they are converted to sRGB only if no output could embed that, as for CMYK.
"""

import struct
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, PngImagePlugin, UnidentifiedImageError

from renderkit.errors import InputError
from renderkit.extras import optional_module
from renderkit.io import png_chunks
from renderkit.io.color_tags import cicp_profile, exif_profile
from renderkit.io.deep_images import deep_size, read_deep
from renderkit.io.files import require_file
from renderkit.io.picture import Picture
from renderkit.io.profiles import grey_or_rgb, image_to_srgb, with_profile
from renderkit.limits import check_size

_PNG_DEPTH_AT = 24
_DEEP_SIGNATURES = (png_chunks.SIGNATURE, b"II*\0", b"MM\0*", b"II+\0", b"MM\0+", b"v/1\x01")
_HEIF_BRANDS, _HEIF_BRAND_AT = (b"ftyphei", b"ftyphev", b"ftypmif1", b"ftypmsf1"), 4
_PILLOW_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_MP_ENTRIES = 0xB002
_pillow_limit_lock = threading.Lock()

Reader = Callable[[Path], Picture]


def read_picture(path: Path) -> Picture:
    """Reads the file's first picture, upright. The format is told from the content."""
    if (head := _head(path)).startswith(_DEEP_SIGNATURES):
        return read_stored(path, upright=True)[0]
    with _open_shallow(path, head) as image:
        picture = as_picture(image, str(path))
        if image.info.get("bit_depth", 8) > 8:
            deep = with_profile(_read_deep_heif(path), _profile_of(image, path), path)
            picture = replace(deep, unconverted=picture.as_stored)
        if further := _further_frames(image):
            warnings.warn(f"{path}: ignored {further:,} further frame(s)", stacklevel=2)
        return picture


def _read_deep_heif(path: Path) -> Picture:
    """A HEIC of 10 or 12 bits, of which Pillow's plugin gives 8."""
    pillow_heif = optional_module("pillow_heif", f"{path}: HEIC")
    file = pillow_heif.open_heif(path, convert_hdr_to_8bit=False, hdr_to_16bit=False)
    pixels = np.divide(np.atleast_3d(file), 2 ** file.info["bit_depth"] - 1, dtype=np.float32)
    return Picture.from_premultiplied(pixels) if file.premultiplied_alpha else Picture(pixels)


class ReadAhead:
    """Has a thread decode the next of some pictures, from its making until its `with` block ends."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._paths = deque(paths)
        self._reader = ThreadPoolExecutor(1, "renderkit-reader")
        self._begin_next()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self._reader.shutdown(cancel_futures=True)

    def read(self, path: Path) -> Picture:
        """As `read_picture`. Those that are listed before this one are passed over."""
        if path not in self._paths:
            return read_picture(path)
        ready = self._next if path == self._paths[0] else None
        while self._paths.popleft() != path:
            pass
        self._begin_next()
        return ready.result() if ready else read_picture(path)

    def _begin_next(self) -> None:
        self._next = self._reader.submit(read_picture, self._paths[0]) if self._paths else None


@contextmanager
def open_8_bit(path: Path) -> Iterator[Image.Image | None]:
    """The picture as stored and not yet decoded, or `None` for a TIFF, an EXR or a PNG of 16 bits.

    If the file names its colour space by a code, `info["icc_profile"]` has a profile for that.
    A failure to decode it within the block is an `InputError`.
    """
    head = _head(path)
    shallow_png = head.startswith(png_chunks.SIGNATURE) and head[_PNG_DEPTH_AT:] != bytes([16])
    if head.startswith(_DEEP_SIGNATURES) and not shallow_png:
        yield None
    else:
        with _open_shallow(path, head) as image:
            if shallow_png:
                image.info["icc_profile"] = png_chunks.read_png_metadata(path, path.parent).profile
            image.info["icc_profile"] = _profile_of(image, path.parent)
            yield image


def read_stored(path: Path, *, upright: bool = False, name: object = None) -> tuple[Picture, int]:
    """A picture that `open_8_bit` leaves, as stored unless `upright`, and its EXIF orientation.

    Warnings begin with `name` if one is given. Python shows the same warning only once.
    """
    return read_deep(path, name or path, upright=upright)


def stored_size(path: Path) -> tuple[int, int]:
    """From the header, before any EXIF turn."""
    with open_8_bit(path) as image:
        if image:
            return image.size
    return deep_size(path)


def _head(path: Path) -> bytes:
    require_file(path)
    with path.open("rb") as file:
        return file.read(_PNG_DEPTH_AT + 1)


def as_picture(image: Any, name: str) -> Picture:
    """Takes an array, a tensor, or a Pillow image, whose own array may hold palette indices or inks."""
    if isinstance(image, Image.Image) and not image.mode.startswith(("I", "F")):
        profile, upright = _profile_of(image, name), ImageOps.exif_transpose(image)
        stored = Picture.from_array(grey_or_rgb(upright), name)
        if image.mode != "CMYK":
            return with_profile(stored, profile, name)
        converted = Picture.from_array(grey_or_rgb(image_to_srgb(upright, name)), name)
        return replace(converted, unconverted=stored)
    return Picture.from_array(image, name)


def _profile_of(image: Image.Image, name: object) -> object:
    """The embedded profile, or one for the colour space that the file names by a code."""
    if profile := image.info.get("icc_profile"):
        return profile
    if nclx := image.info.get("nclx_profile"):
        return cicp_profile(nclx["color_primaries"], nclx["transfer_characteristics"], name)
    return exif_profile(image) if image.format in ("JPEG", "MPO") and image.mode == "RGB" else None


def _further_frames(image: Image.Image) -> int:
    if image.format == "MPO":  # a phone's or a camera's JPEG, whose other images are previews and gain maps
        entries = getattr(image, "mpinfo", {}).get(_MP_ENTRIES, [])[1:]
        return sum(entry["Attribute"]["MPType"].startswith("Multi-Frame") for entry in entries)
    return getattr(image, "n_frames", 1) - 1


@contextmanager
def _without_pillow_limits() -> Iterator[None]:
    """Pillow refuses a 200-megapixel photo, and a PNG with a large profile. Our own limits stand in."""
    with _pillow_limit_lock:
        limits = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK
        Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = None, png_chunks.MAX_CHUNK_BYTES
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = limits


@contextmanager
def _open_shallow(path: Path, head: bytes) -> Iterator[Image.Image]:
    formats: tuple[str, ...] = _PILLOW_FORMATS
    if head.startswith(_HEIF_BRANDS, _HEIF_BRAND_AT):
        optional_module("pillow_heif", f"{path}: HEIC", otherwise="save it as a JPEG").register_heif_opener()
        formats = ("HEIF",)
    try:
        with _without_pillow_limits():
            image = Image.open(path, formats=formats)
        with image:
            check_size(*image.size, path)
            yield image
    except InputError:
        raise
    except UnidentifiedImageError:
        raise InputError(
            f"{path}: is not a whole PNG, JPEG, HEIC, WebP, TIFF, EXR, GIF or BMP picture"
        ) from None
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError, struct.error) as error:
        raise InputError(f"{path}: the picture is truncated or damaged ({error})") from error
