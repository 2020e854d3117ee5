"""Decoding a shot's photo and mask to the pixels that its camera describes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from renderkit.errors import InputError
from renderkit.io.captures.model import Photo, Shot
from renderkit.io.images import open_8_bit, read_stored
from renderkit.io.picture import Picture

Size = tuple[int, int]

# For the EXIF orientations that swap width and height: the turn that sets the picture upright, and back.
_TURNS = {
    5: (Image.Transpose.TRANSPOSE, Image.Transpose.TRANSPOSE),
    6: (Image.Transpose.ROTATE_270, Image.Transpose.ROTATE_90),
    7: (Image.Transpose.TRANSVERSE, Image.Transpose.TRANSVERSE),
    8: (Image.Transpose.ROTATE_90, Image.Transpose.ROTATE_270),
}
_UP = {3: (0.0, 1.0), 4: (0.0, 1.0), 5: (-1.0, 0.0), 6: (-1.0, 0.0), 7: (1.0, 0.0), 8: (1.0, 0.0)}
_REDUCING_GAP = 3.0


def read_photo(shot: Shot, max_side: int | None = None) -> Photo:
    """The photo, shrunk if its longer side passes `max_side`. It may be called from several threads."""
    with _opened(shot.photo) as (image, orientation):
        turned = not _same_shape(image.size, shot.lens.size)
        if turned and not (orientation in _TURNS and _same_shape(image.size[::-1], shot.lens.size)):
            raise InputError(
                f"{shot.photo}: is {_spelled(image.size)}, but its camera is {_spelled(shot.lens.size)}, "
                "which is another shape; use the photos that the poses were made from, at any scale"
            )
        stored = image.size
        image = _shrunk(image, _fitted(stored, max_side))
    mask = _read_mask(shot.mask, stored, orientation, image.size) if shot.mask else None
    if turned:
        image = image.transpose(_TURNS[orientation][0])
        mask = mask and mask.transpose(_TURNS[orientation][0])
    levels = np.array(image)
    if levels.shape[2] == 4:  # the filter overshoots
        np.minimum(levels[..., :3], levels[..., 3:], out=levels[..., :3])
    up = _UP.get(1 if turned else orientation, (0.0, -1.0))
    return Photo(levels, np.array(mask) if mask else None, shot.lens.resized(image.size), up)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Image.Image, int]]:
    """The picture as stored, which may not be decoded yet, and its EXIF orientation."""
    with open_8_bit(path) as image:
        if image:
            orientation = image.getexif().get(ExifTags.Base.Orientation)
            yield image, orientation if isinstance(orientation, int) else 1
            return
    picture, orientation = read_stored(path)
    yield Image.fromarray(picture.widened(rgb=True, alpha=False).levels()), orientation


def _spelled(size: Size) -> str:
    return f"{size[0]}x{size[1]}"


def _same_shape(one: Size, other: Size) -> bool:
    """Whether one is the other scaled, with each side rounded up or down."""
    return abs(one[0] * other[1] - one[1] * other[0]) < max(sum(one), sum(other))


def _fitted(size: Size, max_side: int | None) -> Size:
    scale = min(max_side / max(size), 1) if max_side else 1
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)


def _alpha(image: Image.Image) -> Image.Image | None:
    """Unless every pixel is opaque."""
    if not image.has_transparency_data:
        return None
    alpha = _in_mode(image, "RGBA").getchannel("A")
    return None if alpha.getextrema() == (255, 255) else alpha


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    if image.mode == "P" and image.has_transparency_data:  # Pillow warns of any other way out
        image = image.convert("RGBA")
    return image if image.mode == mode else image.convert(mode)


def _shrunk(image: Image.Image, size: Size) -> Image.Image:
    """As RGB, or premultiplied RGBa."""
    # A JPEG decoded at 1/2, 1/4 or 1/8 ends in part of a pixel, which the box leaves out.
    drafted = image.draft(None, size)
    image.load()
    image = _in_mode(image, "RGBA").convert("RGBa") if _alpha(image) else _in_mode(image, "RGB")
    box = drafted[1] if drafted else (0, 0, *image.size)
    if box[2:] == size:
        return image
    return image.resize(size, Image.Resampling.LANCZOS, box, _REDUCING_GAP)


def _read_mask(path: Path, stored: Size, orientation: int, size: Size) -> Image.Image:
    """At `size`, lying as the photo is stored. A mask may have been drawn on the upright photo."""
    with open_8_bit(path) as image:
        mask = image and (_alpha(image) or _in_mode(image, "L").copy())
    mask = mask or _deep_mask(read_stored(path)[0])
    levels = np.flatnonzero(mask.histogram()[1:]) + 1
    if len(levels) == 1 and levels[0] != 255:
        mask = mask.point([0] + [255] * 255)
    if not _same_shape(mask.size, stored):
        if not (orientation in _TURNS and _same_shape(mask.size[::-1], stored)):
            raise InputError(
                f"{path}: is {_spelled(mask.size)}, but its photo is {_spelled(stored)}; "
                "a mask has its photo's shape, at any scale"
            )
        mask = mask.transpose(_TURNS[orientation][1])
    return mask.resize(size, Image.Resampling.BOX)


def _deep_mask(picture: Picture) -> Image.Image:
    values = (picture.alpha if picture.alpha.min() < 1 else picture.color).max(2, keepdims=True)
    levels = np.maximum(Picture(values).levels(), values > 0)  # a 16-bit 1 is not 0
    return Image.fromarray(levels[..., 0])
