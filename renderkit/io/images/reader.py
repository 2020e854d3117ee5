"""Reading image files.

Values are kept as stored, with their colour profile. They are converted to sRGB only if no output could embed
that profile, as for CMYK.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from PIL import Image

from renderkit.io.images import oiio_backend, pillow_backend
from renderkit.io.images.buffer import ImageBuffer
from renderkit.io.images.formats import PNG, sniff_format
from renderkit.io.images.png_chunks import read_png_bit_depth, read_png_metadata

ImageReader = Callable[[Path], ImageBuffer]


def read_image(path: Path) -> ImageBuffer:
    """Reads the file's first frame, upright. The format is recognised by the content."""
    format = sniff_format(path)
    return format.read(path, format)


def to_image_buffer(image: Any, name: str) -> ImageBuffer:
    """Converts an array, a tensor or a Pillow image, whose own array may hold palette indices or CMYK."""
    if isinstance(image, Image.Image) and not image.mode.startswith(("I", "F")):
        return pillow_backend.decode(image, name)
    return ImageBuffer.from_array(image, name)


@contextmanager
def open_8_bit(path: Path) -> Iterator[Image.Image | None]:
    """Opens an image as stored, without decoding it. Gives None for a TIFF, an EXR or a 16-bit PNG.

    This is a Pillow image because imageio cannot decode a JPEG at a fraction of its size (`Image.draft`),
    as loading a capture does. If the file names its colour space by a code, `info["icc_profile"]` has a
    profile for that. A failure to decode within the block is an `InputError`.
    """
    format = sniff_format(path)
    if format.pillow_name is None or (format is PNG and read_png_bit_depth(path) == 16):
        yield None
        return
    with pillow_backend.open_image(path, format) as image:
        if format is PNG:
            image.info["icc_profile"] = read_png_metadata(path, path.parent).profile
        image.info["icc_profile"] = pillow_backend.find_profile(image, path.parent)
        yield image


def read_high_bit_depth(path: Path, *, name: object = None) -> tuple[ImageBuffer, int]:
    """Reads a file for which `open_8_bit` gives None. Returns it as stored, and its EXIF orientation.

    Warnings begin with `name` if one is given, so that Python shows one for a whole folder of photos.
    """
    return oiio_backend.read_with_orientation(path, name or path, upright=False)


def read_image_size(path: Path) -> tuple[int, int]:
    """The width and height in the header, before the EXIF orientation is applied."""
    with open_8_bit(path) as image:
        if image:
            return image.size
    return oiio_backend.read_size(path)


class ImagePrefetcher:
    """Decodes the next of a list of images on a thread, from its construction until its `with` block ends."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._paths = deque(paths)
        self._executor = ThreadPoolExecutor(1, "renderkit-reader")
        self._prefetch_next()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self._executor.shutdown(cancel_futures=True)

    def read(self, path: Path) -> ImageBuffer:
        """Reads an image like `read_image`. Paths that are listed before this one are skipped."""
        if path not in self._paths:
            return read_image(path)
        prefetched = self._next if path == self._paths[0] else None
        while self._paths.popleft() != path:
            pass
        self._prefetch_next()
        return prefetched.result() if prefetched else read_image(path)

    def _prefetch_next(self) -> None:
        self._next = self._executor.submit(read_image, self._paths[0]) if self._paths else None
