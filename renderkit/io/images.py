"""Reading image files.

OpenImageIO reads the formats that may be deeper than 8 bits, which Pillow would cut down. Pillow reads the
rest: OpenImageIO passes a truncated JPEG in silence. Values are kept as stored: a colour profile is
carried along, and never applied.
"""

import struct
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from renderkit.errors import InputError
from renderkit.extras import optional_module
from renderkit.io.files import require_file
from renderkit.io.picture import Picture
from renderkit.io.profiles import profile_for
from renderkit.limits import MAX_PICTURE_VALUES, check_size

_PNG_SIGNATURE, _PNG_DEPTH_AT = b"\x89PNG", 24
_DEEP_SIGNATURES = (_PNG_SIGNATURE, b"II*\0", b"MM\0*", b"II+\0", b"MM\0+", b"v/1\x01")
_HEIF_BRANDS, _HEIF_BRAND_AT = (b"ftyphei", b"ftyphev", b"ftypmif1", b"ftypmsf1"), 4
_PILLOW_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_pillow_limit_lock = threading.Lock()

Reader = Callable[[Path], Picture]


def read_picture(path: Path) -> Picture:
    """Reads the file's first picture, upright. The format is told from the content."""
    if (head := _head(path)).startswith(_DEEP_SIGNATURES):
        return read_stored(path, upright=True)[0]
    with _open_shallow(path, head) as image:
        return as_picture(image, str(path))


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

    A failure to decode it within the block is an `InputError`.
    """
    head = _head(path)
    shallow_png = head.startswith(_PNG_SIGNATURE) and head[_PNG_DEPTH_AT:] != bytes([16])
    if head.startswith(_DEEP_SIGNATURES) and not shallow_png:
        yield None
    else:
        with _open_shallow(path, head) as image:
            yield image


def read_stored(path: Path, *, upright: bool = False) -> tuple[Picture, int]:
    """A picture that `open_8_bit` leaves, as stored unless `upright`, and its EXIF orientation."""
    with _naming_garbled_text(path):
        return _read_deep(path, upright=upright)


def stored_size(path: Path) -> tuple[int, int]:
    """From the header, before any EXIF turn."""
    with open_8_bit(path) as image:
        if image:
            return image.size
    with _naming_garbled_text(path):
        spec = _open_deep(path).spec()
    return spec.full_width, spec.full_height


def _head(path: Path) -> bytes:
    require_file(path)
    with path.open("rb") as file:
        return file.read(_PNG_DEPTH_AT + 1)


def as_picture(image: Any, name: str) -> Picture:
    """Takes an array, a tensor, or a Pillow image, whose own array may hold palette indices or inks."""
    if isinstance(image, Image.Image) and not image.mode.startswith(("I", "F")):
        mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
        upright = ImageOps.exif_transpose(image).convert(mode + "A" * image.has_transparency_data)
        return _with_profile(Picture.from_array(upright, name), image.info.get("icc_profile"))
    return Picture.from_array(image, name)


def _with_profile(picture: Picture, profile: bytes | None) -> Picture:
    profile = profile if isinstance(profile, bytes) else None
    return replace(picture, profile=profile_for(profile, picture.pixels.shape[2]))


@contextmanager
def _without_pillow_limit() -> Iterator[None]:
    """Pillow refuses a 200-megapixel photo; `check_size` stands in for its limit."""
    with _pillow_limit_lock:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = limit


@contextmanager
def _open_shallow(path: Path, head: bytes) -> Iterator[Image.Image]:
    formats: tuple[str, ...] = _PILLOW_FORMATS
    if head.startswith(_HEIF_BRANDS, _HEIF_BRAND_AT):
        optional_module("pillow_heif", f"{path}: HEIC", otherwise="save it as a JPEG").register_heif_opener()
        formats = ("HEIF",)
    try:
        with _without_pillow_limit():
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


def _require(succeeded: bool, buffer: Any, path: Path) -> None:
    if not succeeded:
        reason = buffer.geterror().strip().partition("\n")[0]
        raise InputError(f"{path}: the picture is truncated or damaged ({reason})")


@contextmanager
def _naming_garbled_text(path: Path) -> Iterator[None]:
    """OpenImageIO fails to hand over a channel's name, or a message that quotes one, if it is not UTF-8."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: the picture's header is damaged") from error


def _open_deep(path: Path) -> Any:
    import OpenImageIO as oiio

    config = oiio.ImageSpec()
    config.attribute("oiio:UnassociatedAlpha", 1)
    buffer = oiio.ImageBuf(str(path), 0, 0, config)
    spec = buffer.spec()
    _require(not buffer.has_error, buffer, path)
    check_size(spec.width, spec.height, path)
    check_size(spec.full_width, spec.full_height, path)
    if max(spec.roi.npixels, spec.roi_full.npixels) * spec.nchannels > MAX_PICTURE_VALUES:
        raise InputError(
            f"{path}: has {spec.nchannels:,} channels, and the limit is {MAX_PICTURE_VALUES:,} values in all"
        )
    return buffer


def _read_deep(path: Path, *, upright: bool) -> tuple[Picture, int]:
    """The picture, and the file's EXIF orientation."""
    import OpenImageIO as oiio

    buffer = _open_deep(path)
    spec, orientation = buffer.spec(), buffer.orientation
    if spec.deep or spec.depth > 1:
        raise InputError(f"{path}: holds a volume or deep samples, not a flat picture")
    channels = _picture_channels(path, list(spec.channelnames), spec.alpha_channel)
    floating = spec.format.basetype in (oiio.HALF, oiio.FLOAT, oiio.DOUBLE)
    premultiplied = buffer.file_format_name != "png" and not spec.get_int_attribute("oiio:UnassociatedAlpha")
    held_as = oiio.UINT8 if spec.format.basetype == oiio.UINT8 else oiio.FLOAT  # `get_pixels` makes a copy
    _require(buffer.read(0, 0, True, held_as), buffer, path)
    if buffer.roi != buffer.roi_full:  # an EXR may store more or less than it shows
        buffer = oiio.ImageBufAlgo.cut(buffer, buffer.roi_full)
    if upright and buffer.orientation != 1:
        buffer = oiio.ImageBufAlgo.reorient(buffer)
    pixels = buffer.get_pixels(oiio.FLOAT)
    if channels != list(range(pixels.shape[2])):
        pixels = np.ascontiguousarray(pixels[..., channels])
    picture = Picture.from_premultiplied(pixels, floating) if premultiplied else Picture(pixels, floating)
    profile = spec.getattribute("ICCProfile")  # which may as well be a text that the file gave this name
    return _with_profile(picture, profile.tobytes() if isinstance(profile, np.ndarray) else None), orientation


def _picture_channels(path: Path, names: list[str], alpha: int) -> list[int]:
    """Where the colour and alpha are among channels that may include depth, normals and the like."""
    short = [name.rpartition(".")[2].upper() for name in names]
    others = [index for index in range(len(names)) if index != alpha]
    if all(letter in short for letter in "RGB"):
        color = [short.index(letter) for letter in "RGB"]
    elif len(others) in (1, 3) and "RY" not in short:
        color = others
    else:
        raise InputError(f"{path}: expected grey or RGB channels, found {', '.join(names)}")
    return [*color, alpha] if alpha >= 0 else color
