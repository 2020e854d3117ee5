"""The table of image formats. Importing it loads no codec, and neither NumPy nor Pillow."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from renderkit.errors import InputError, join_alternatives
from renderkit.io.files import require_file
from renderkit.io.lazy import lazy_function
from renderkit.limits import MAX_SIDE

if TYPE_CHECKING:
    from renderkit.io.images.buffer import ImageBuffer

_SNIFF_BYTES = 12


@dataclass(frozen=True)
class Format:
    """An image file format: how it is recognised, read and written, and what it can hold."""

    name: str
    suffixes: tuple[str, ...]
    signature: bytes
    """A regular expression that matches the file's first bytes."""
    read: Callable[[Path, "Format"], "ImageBuffer"]
    """Decodes the first frame, upright."""
    write: Callable[[Path, "ImageBuffer", str | None], None] | None = None
    """Encodes an image that the format can hold, with the output's mark if there is one."""
    pillow_name: str | None = None
    """Pillow's name for the format; None if only OpenImageIO opens it."""
    max_side: int = MAX_SIDE
    stores_alpha: bool = True
    stores_gray: bool = True
    stores_profile: bool = True


_lazy = partial(lazy_function, "renderkit.io.images")

PNG = Format(
    "PNG",
    (".png",),
    rb"\x89PNG",
    _lazy("oiio_backend:read"),
    _lazy("imageio_backend:write_png"),
    pillow_name="PNG",
)
HEIC = Format(
    "HEIC",
    (".heic", ".heif"),
    rb"....ftyp(hei|hev|mif1|msf1)",
    _lazy("pillow_backend:read_heic"),
    pillow_name="HEIF",
)
FORMATS = (
    PNG,
    Format(
        "JPEG",
        (".jpg", ".jpeg"),
        rb"\xff\xd8\xff",
        _lazy("imageio_backend:read"),
        _lazy("imageio_backend:write_jpeg"),
        pillow_name="JPEG",
        max_side=65_500,
        stores_alpha=False,
    ),
    HEIC,
    Format(
        "WebP",
        (".webp",),
        rb"RIFF....WEBP",
        _lazy("imageio_backend:read"),
        _lazy("imageio_backend:write_webp"),
        pillow_name="WEBP",
        max_side=16_383,
        stores_gray=False,
    ),
    Format(
        "TIFF",
        (".tif", ".tiff"),
        rb"II[*+]\0|MM\0[*+]",
        _lazy("oiio_backend:read"),
        _lazy("oiio_backend:write_tiff"),
    ),
    Format(
        "EXR",
        (".exr",),
        rb"v/1\x01",
        _lazy("oiio_backend:read"),
        _lazy("oiio_backend:write_exr"),
        stores_profile=False,
    ),
    Format("GIF", (".gif",), rb"GIF8[79]a", _lazy("imageio_backend:read"), pillow_name="GIF"),
    Format("BMP", (".bmp",), rb"BM", _lazy("imageio_backend:read"), pillow_name="BMP"),
)

IMAGE_SUFFIXES = tuple(suffix for format in FORMATS for suffix in format.suffixes)
HEIF_SUFFIXES = HEIC.suffixes
WRITABLE_SUFFIXES = tuple(suffix for format in FORMATS if format.write for suffix in format.suffixes)


def sniff_format(path: Path) -> Format:
    """The format of an existing file, by its content."""
    require_file(path)
    with path.open("rb") as file:
        head = file.read(_SNIFF_BYTES)
    for format in FORMATS:
        if re.match(format.signature, head, re.DOTALL):
            return format
    raise unrecognized_error(path)


def output_format(path: Path) -> Format:
    """The format in which to write a file, by its suffix."""
    check_writable(path)
    return next(format for format in FORMATS if path.suffix.lower() in format.suffixes)


def check_writable(path: Path, other_suffixes: tuple[str, ...] = ()) -> None:
    """Raises `InputError` unless the suffix is that of a writable format, or one of `other_suffixes`."""
    if path.suffix.lower() not in (suffixes := WRITABLE_SUFFIXES + other_suffixes):
        raise InputError(f"{path}: the suffix picks the format; use one of {', '.join(suffixes)}")


def unrecognized_error(path: Path) -> InputError:
    """The error for a file that has no format's header."""
    from renderkit.io import g2d  # late, as it imports NumPy

    with path.open("rb") as file:
        if file.read(len(g2d.MAGIC)) == g2d.MAGIC:
            return InputError(f"{path}: is a {g2d.SUFFIX} file, which `render` decodes under that suffix")
    return InputError(f"{path}: is not a whole {join_alternatives(format.name for format in FORMATS)} image")


def damaged_error(path: Path, reason: object) -> InputError:
    """The error for a file that its decoder refuses."""
    return InputError(f"{path}: the image is truncated or damaged ({reason})")
