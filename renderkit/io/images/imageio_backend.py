"""Ordinary images through imageio: it decodes JPEG, WebP, GIF and BMP, and encodes PNG, JPEG and WebP.

OpenImageIO is no choice for these, as it passes a truncated JPEG in silence. imageio is only ever given open
files: it takes a name for a URI, so `imageio:a.png` would be a download and `a.zip/b.png` part of an archive.
"""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

from renderkit.io.images import pillow_backend
from renderkit.io.images.buffer import ImageBuffer, UInts
from renderkit.io.images.formats import Format


def read(path: Path, format: Format) -> ImageBuffer:
    """Decodes the file's first frame, upright."""
    import imageio.v3 as iio

    # Pillow reads the header, because imageio would try each of Pillow's formats on a damaged file, and shows
    # neither EXIF's colour space nor which of a JPEG's images are previews.
    with pillow_backend.open_image(path, format) as header, path.open("rb") as file:
        with pillow_backend.without_limits():
            decoder = iio.imopen(file, "r", plugin="pillow")

        def decode(mode: str) -> UInts:
            pixels = decoder.read(index=0, mode=mode, rotate=True, writeable_output=False)
            return np.ascontiguousarray(pixels)  # a rotated image is a strided view

        with decoder:
            image = pillow_backend.to_buffer(header, decode, str(path))
        pillow_backend.warn_of_further_frames(header, path)
    return image


def write_png(path: Path, image: ImageBuffer, mark: str | None) -> None:
    encode_png(path, image.to_uint16() if image.is_16_bit else image.to_uint8(), image.profile, mark)


def write_jpeg(path: Path, image: ImageBuffer, mark: str | None) -> None:
    _encode(path, image.to_uint8(), image.profile, ".jpg", quality=95, subsampling=0, **_exif_option(mark))


def write_webp(path: Path, image: ImageBuffer, mark: str | None) -> None:
    _encode(path, image.to_uint8(), image.profile, ".webp", lossless=True, method=1, **_exif_option(mark))


def encode_png(path: Path, pixels: UInts, profile: bytes | None, mark: str | None = None) -> None:
    """Writes `(H, W, C)` uint8, or one channel of uint16, with the mark as the name of the software."""
    chunks = PngImagePlugin.PngInfo()  # imageio takes metadata only as Pillow's objects
    if mark:
        chunks.add_text("Software", mark)
    # Level 1 is four times as fast as the default, and 1% larger.
    _encode(path, pixels, profile, ".png", compress_level=1, pnginfo=chunks)


def _exif_option(mark: str | None) -> dict[str, Image.Exif]:
    """The encoder's option that stores the mark as the name of the software."""
    if not mark:
        return {}
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = mark
    return {"exif": exif}


def _encode(path: Path, pixels: UInts, profile: bytes | None, suffix: str, **options: Any) -> None:
    import imageio.v3 as iio

    frame = pixels[..., 0] if pixels.shape[2] == 1 else pixels
    with path.open("wb") as file:
        iio.imwrite(
            file, frame, plugin="pillow", extension=suffix, is_batch=False, icc_profile=profile, **options
        )
