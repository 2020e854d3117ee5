"""Decoding a posed image's photo and masks, in the size and orientation of its camera.

This uses Pillow directly for what imageio cannot do: reading the size before decoding, decoding a JPEG at a
reduced scale (`draft`), and resampling from a fractional box or with premultiplied alpha.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageChops

from renderkit.errors import InputError
from renderkit.io.captures.colors import deep_to_srgb, finite_pixels, shallow_to_srgb
from renderkit.io.captures.model import Photo, Shot
from renderkit.io.captures.panorama import face_side
from renderkit.io.images import open_8_bit, read_stored
from renderkit.io.picture import Picture

Size = tuple[int, int]

# For the EXIF orientations that swap width and height: the transpose that makes the image upright, and its
# inverse.
_TURNS = {
    5: (Image.Transpose.TRANSPOSE, Image.Transpose.TRANSPOSE),
    6: (Image.Transpose.ROTATE_270, Image.Transpose.ROTATE_90),
    7: (Image.Transpose.TRANSVERSE, Image.Transpose.TRANSVERSE),
    8: (Image.Transpose.ROTATE_90, Image.Transpose.ROTATE_270),
}
_UP = {3: (0.0, 1.0), 4: (0.0, 1.0), 5: (-1.0, 0.0), 6: (-1.0, 0.0), 7: (1.0, 0.0), 8: (1.0, 0.0)}
_REDUCING_GAP = 3.0
# A mask with no value above this holds class labels, or 0 and 1 with JPEG noise, and is binarised.
_MAX_LABEL = 31


def read_photo(shot: Shot, max_side: int | None = None) -> Photo:
    """Decodes a photo to sRGB, downscaled until its longer side, or a panorama's faces, fit `max_side`.

    It is thread-safe.
    """
    if max_side and shot.lens.is_panorama:
        max_side = max_side * max(shot.lens.size) // face_side(shot.lens)
    dropped: dict[str, float] = {}
    with _opened(shot, dropped) as (image, orientation, finite):
        turned = not _same_shape(image.size, shot.lens.size)
        if turned and not (orientation in _TURNS and _same_shape(image.size[::-1], shot.lens.size)):
            raise InputError(
                f"{shot.photo}: is {_spelled(image.size)}, but its camera is {_spelled(shot.lens.size)}, "
                "which is another shape; use the photos that the poses were made from, at any scale"
            )
        stored = image.size
        image = _shrunk(image, _fitted(stored, max_side), shot.photo.parent, dropped)
    masks = [finite] if finite else []
    if shot.mask:
        masks.append(_as_stored(_read_mask(shot.mask), shot.mask, stored, orientation))
    if shot.dynamic_mask:
        masks.append(
            _as_stored(_read_dynamic_mask(shot.dynamic_mask), shot.dynamic_mask, stored, orientation)
        )
    masks = [mask.resize(image.size, Image.Resampling.BOX) for mask in masks]
    if turned:
        image, *masks = (layer.transpose(_TURNS[orientation][0]) for layer in (image, *masks))
    if shot.crop_radius:
        masks.append(_disc(shot.crop_radius, shot.lens.size, image.size))
    levels = np.array(image)
    if levels.shape[2] == 4:  # Lanczos overshoots, and premultiplied colour must not exceed alpha
        np.minimum(levels[..., :3], levels[..., 3:], out=levels[..., :3])
    weights = np.array(reduce(ImageChops.darker, masks)) if masks else None
    up = _UP.get(1 if turned else orientation, (0.0, -1.0))
    return Photo(levels, weights, shot.lens.resized(image.size), up, stored, dropped)


@contextmanager
def _opened(shot: Shot, dropped: dict[str, float]) -> Iterator[tuple[Image.Image, int, Image.Image | None]]:
    """Yields the photo as stored, perhaps undecoded, its EXIF orientation, and any mask of finite pixels."""
    with open_8_bit(shot.photo) as image:
        if image:
            # pillow-heif applies the orientation. Undo that: only the aspect ratio can tell whether the poses
            # are for the upright photo.
            applied = image.info.get("original_orientation")
            if applied in _TURNS and not _same_shape(image.size, image.size[::-1]):
                yield image.transpose(_TURNS[applied][1]), applied, None
            else:
                orientation = image.getexif().get(ExifTags.Base.Orientation)
                yield image, orientation if isinstance(orientation, int) else 1, None
            return
    picture, orientation = read_stored(shot.photo, name=shot.photo.parent)
    picture, finite = finite_pixels(picture, dropped)
    levels = deep_to_srgb(picture, shot.tone_curve, dropped).widened(rgb=True, alpha=False).levels()
    yield Image.fromarray(levels), orientation, finite


def _spelled(size: Size) -> str:
    return f"{size[0]}x{size[1]}"


def _same_shape(one: Size, other: Size) -> bool:
    """Whether one size is the other scaled, with each side rounded up or down."""
    return abs(one[0] * other[1] - one[1] * other[0]) < max(sum(one), sum(other))


def _fitted(size: Size, max_side: int | None) -> Size:
    scale = min(max_side / max(size), 1) if max_side else 1
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)


def _alpha(image: Image.Image) -> Image.Image | None:
    """The alpha channel, or `None` if every pixel is opaque."""
    if not image.has_transparency_data:
        return None
    alpha = _in_mode(image, "RGBA").getchannel("A")
    return None if alpha.getextrema() == (255, 255) else alpha


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    if image.mode == "P" and image.has_transparency_data:  # Pillow warns about any other conversion
        image = image.convert("RGBA")
    return image if image.mode == mode else image.convert(mode)


def _shrunk(image: Image.Image, size: Size, name: object, dropped: dict[str, float]) -> Image.Image:
    """Decodes an image and resizes it to `size`, in sRGB, as RGB or premultiplied RGBa."""
    # A JPEG decoded at 1/2, 1/4 or 1/8 ends in part of a pixel, which the box leaves out.
    drafted = image.draft(None, size)
    image.load()
    box = drafted[1] if drafted else (0, 0, *image.size)

    def resized(image: Image.Image) -> Image.Image:
        return image if box[2:] == size else image.resize(size, Image.Resampling.LANCZOS, box, _REDUCING_GAP)

    if image.mode == "RGB" and not image.has_transparency_data:  # converting is quicker once it is small
        return shallow_to_srgb(resized(image), name, dropped)
    image = shallow_to_srgb(image, name, dropped)
    return resized(_in_mode(image, "RGBA").convert("RGBa") if _alpha(image) else _in_mode(image, "RGB"))


def _read_mask(path: Path) -> Image.Image:
    """Reads a mask from its alpha, or else its grey values. Labels, or a single value, are binarised."""
    with open_8_bit(path) as image:
        mask = image and (_alpha(image) or _in_mode(image, "L").copy())
    mask = mask or _deep_mask(read_stored(path, name=path.parent)[0])
    values = np.flatnonzero(mask.histogram()[1:]) + 1
    return mask.point([0] + [255] * 255) if len(values) == 1 or (values <= _MAX_LABEL).all() else mask


def _read_dynamic_mask(path: Path) -> Image.Image:
    """Reads instant-ngp's dynamic mask as an ordinary one: white where the file is black."""
    with open_8_bit(path) as image:
        colors = None if image is None else np.asarray(_in_mode(image, "RGB"))
    moving = (read_stored(path, name=path.parent)[0].color if colors is None else colors).any(2)
    return Image.fromarray(np.logical_not(moving) * np.uint8(255))


def _as_stored(mask: Image.Image, path: Path, stored: Size, orientation: int) -> Image.Image:
    """The mask in the photo's stored orientation. It may have been made for the upright photo."""
    if _same_shape(mask.size, stored):
        return mask
    if not (orientation in _TURNS and _same_shape(mask.size[::-1], stored)):
        raise InputError(
            f"{path}: is {_spelled(mask.size)}, but its photo is {_spelled(stored)}; "
            "a mask has its photo's shape, at any scale"
        )
    return mask.transpose(_TURNS[orientation][1])


def _disc(radius: float, stated: Size, size: Size) -> Image.Image:
    """A mask of `size`, white within `radius` of the centre. The radius is in the pixels of `camera_size`."""
    x, y = (((np.arange(count) + 0.5) / count - 0.5) * side for count, side in zip(size, stated, strict=True))
    return Image.fromarray((np.hypot(x, y[:, None]) <= radius) * np.uint8(255))


def _deep_mask(picture: Picture) -> Image.Image:
    """An 8-bit mask from the alpha, or else the brightest channel, of a 16-bit or float image."""
    values = (picture.alpha if picture.alpha.min() < 1 else picture.color).max(2, keepdims=True)
    levels = np.maximum(Picture(values).levels(), values > 0)  # a 16-bit 1 is not 0
    return Image.fromarray(levels[..., 0])
