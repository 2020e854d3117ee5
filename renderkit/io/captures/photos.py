"""Decoding a posed image's photo and masks, in the size and orientation of its camera.

This uses Pillow directly for what imageio cannot do: decoding a JPEG at a reduced scale (`draft`), and
resampling, which needs a fractional box and premultiplied alpha. `io.images` opens the files.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageChops

from renderkit.errors import InputError
from renderkit.io.captures.colors import high_depth_to_srgb, mask_non_finite, uint8_to_srgb
from renderkit.io.captures.data import Photo, PosedImage
from renderkit.io.captures.panorama import cube_face_size
from renderkit.io.images.buffer import ImageBuffer
from renderkit.io.images.reader import open_8_bit, read_high_bit_depth

Size = tuple[int, int]

# For the EXIF orientations that swap width and height: the transpose that makes the image upright, and its
# inverse.
_EXIF_TRANSPOSES = {
    5: (Image.Transpose.TRANSPOSE, Image.Transpose.TRANSPOSE),
    6: (Image.Transpose.ROTATE_270, Image.Transpose.ROTATE_90),
    7: (Image.Transpose.TRANSVERSE, Image.Transpose.TRANSVERSE),
    8: (Image.Transpose.ROTATE_90, Image.Transpose.ROTATE_270),
}
_EXIF_UP = {3: (0.0, 1.0), 4: (0.0, 1.0), 5: (-1.0, 0.0), 6: (-1.0, 0.0), 7: (1.0, 0.0), 8: (1.0, 0.0)}
_REDUCING_GAP = 3.0
# A mask with no value above this holds class labels, or 0 and 1 with JPEG noise, and is binarised.
_MAX_LABEL = 31


def read_photo(posed_image: PosedImage, max_side: int | None = None) -> Photo:
    """Decodes a photo to sRGB, downscaled until its longer side, or a panorama's faces, fit `max_side`.

    It is thread-safe.
    """
    path, intrinsics = posed_image.path, posed_image.intrinsics
    if max_side and intrinsics.is_panorama:
        max_side = max_side * max(intrinsics.size) // cube_face_size(intrinsics)
    dropped: dict[str, float] = {}
    with _open_photo(posed_image, dropped) as (image, orientation, finite):
        stored_size, camera_size = image.size, intrinsics.size
        transposed = not same_aspect(stored_size, camera_size)
        if transposed and not _matches_when_upright(stored_size, camera_size, orientation):
            raise InputError(
                f"{path}: is {_format_size(stored_size)}, but its camera is {_format_size(camera_size)}, "
                "which is another shape; use the photos that the poses were made from, at any scale"
            )
        image = _decode_resized(image, _fit_size(stored_size, max_side), path.parent, dropped)
    masks = [finite] if finite else []
    if mask_path := posed_image.mask_path:
        masks.append(_orient_mask(_read_mask(mask_path), mask_path, stored_size, orientation))
    if mask_path := posed_image.dynamic_mask_path:
        masks.append(_orient_mask(_read_dynamic_mask(mask_path), mask_path, stored_size, orientation))
    masks = [mask.resize(image.size, Image.Resampling.BOX) for mask in masks]
    if transposed:
        image, *masks = (layer.transpose(_EXIF_TRANSPOSES[orientation][0]) for layer in (image, *masks))
    if posed_image.crop_radius:
        masks.append(_circular_mask(posed_image.crop_radius, camera_size, image.size))
    pixels = np.array(image)
    if pixels.shape[2] == 4:  # Lanczos overshoots, and premultiplied colour must not exceed alpha
        np.minimum(pixels[..., :3], pixels[..., 3:], out=pixels[..., :3])
    combined_mask = np.array(reduce(ImageChops.darker, masks)) if masks else None
    up = _EXIF_UP.get(1 if transposed else orientation, (0.0, -1.0))
    return Photo(pixels, combined_mask, intrinsics.resize(image.size), up, stored_size, dropped)


@contextmanager
def _open_photo(
    posed_image: PosedImage, dropped: dict[str, float]
) -> Iterator[tuple[Image.Image, int, Image.Image | None]]:
    """Yields the photo as stored, perhaps undecoded, its EXIF orientation, and any mask of finite pixels."""
    with open_8_bit(posed_image.path) as image:
        if image:
            # pillow-heif applies the orientation. Undo that: only the aspect ratio can tell whether the poses
            # are for the upright photo.
            applied = image.info.get("original_orientation")
            if applied in _EXIF_TRANSPOSES and not same_aspect(image.size, image.size[::-1]):
                yield image.transpose(_EXIF_TRANSPOSES[applied][1]), applied, None
            else:
                orientation = image.getexif().get(ExifTags.Base.Orientation)
                yield image, orientation if isinstance(orientation, int) else 1, None
            return
    decoded, orientation = read_high_bit_depth(posed_image.path, name=posed_image.path.parent)
    decoded, finite = mask_non_finite(decoded, dropped)
    decoded = high_depth_to_srgb(decoded, posed_image.tone_curve, dropped)
    pixels = decoded.expand_channels(rgb=True, alpha=False).to_uint8()
    yield Image.fromarray(pixels), orientation, finite


def _format_size(size: Size) -> str:
    return f"{size[0]}x{size[1]}"


def same_aspect(one: Size, other: Size) -> bool:
    """Whether one size is the other scaled, with each side rounded up or down."""
    return abs(one[0] * other[1] - one[1] * other[0]) < max(sum(one), sum(other))


def _matches_when_upright(stored_size: Size, other: Size, orientation: int) -> bool:
    """Whether the EXIF orientation swaps a photo's sides, and so gives it the aspect ratio of `other`."""
    return orientation in _EXIF_TRANSPOSES and same_aspect(stored_size[::-1], other)


def _fit_size(size: Size, max_side: int | None) -> Size:
    scale = min(max_side / max(size), 1) if max_side else 1
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)


def _alpha_channel(image: Image.Image) -> Image.Image | None:
    """The alpha channel, or `None` if every pixel is opaque."""
    if not image.has_transparency_data:
        return None
    alpha = _convert_mode(image, "RGBA").getchannel("A")
    return None if alpha.getextrema() == (255, 255) else alpha


def _convert_mode(image: Image.Image, mode: str) -> Image.Image:
    if image.mode == "P" and image.has_transparency_data:  # Pillow warns about any other conversion
        image = image.convert("RGBA")
    return image if image.mode == mode else image.convert(mode)


def _decode_resized(image: Image.Image, size: Size, name: object, dropped: dict[str, float]) -> Image.Image:
    """Decodes an image and resizes it to `size`, in sRGB, as RGB or premultiplied RGBa."""
    # A JPEG decoded at 1/2, 1/4 or 1/8 ends in part of a pixel, which the box leaves out.
    drafted = image.draft(None, size)
    image.load()
    box = drafted[1] if drafted else (0, 0, *image.size)

    def resize(image: Image.Image) -> Image.Image:
        return image if box[2:] == size else image.resize(size, Image.Resampling.LANCZOS, box, _REDUCING_GAP)

    if image.mode == "RGB" and not image.has_transparency_data:  # converting is quicker once it is small
        return uint8_to_srgb(resize(image), name, dropped)
    image = uint8_to_srgb(image, name, dropped)
    return resize(
        _convert_mode(image, "RGBA").convert("RGBa") if _alpha_channel(image) else _convert_mode(image, "RGB")
    )


def _read_mask(path: Path) -> Image.Image:
    """Reads a mask from its alpha, or else its grey values. Labels, or a single value, are binarised."""
    with open_8_bit(path) as image:
        mask = image and (_alpha_channel(image) or _convert_mode(image, "L").copy())
    mask = mask or _high_depth_mask(read_high_bit_depth(path, name=path.parent)[0])
    values = np.flatnonzero(mask.histogram()[1:]) + 1
    return mask.point([0] + [255] * 255) if len(values) == 1 or (values <= _MAX_LABEL).all() else mask


def _read_dynamic_mask(path: Path) -> Image.Image:
    """Reads instant-ngp's dynamic mask as an ordinary one: white where the file is black."""
    with open_8_bit(path) as image:
        colors = None if image is None else np.asarray(_convert_mode(image, "RGB"))
    moving = (read_high_bit_depth(path, name=path.parent)[0].color if colors is None else colors).any(2)
    return Image.fromarray(np.logical_not(moving) * np.uint8(255))


def _orient_mask(mask: Image.Image, path: Path, stored_size: Size, orientation: int) -> Image.Image:
    """The mask in the photo's stored orientation. It may have been made for the upright photo."""
    if same_aspect(mask.size, stored_size):
        return mask
    if not _matches_when_upright(stored_size, mask.size, orientation):
        raise InputError(
            f"{path}: is {_format_size(mask.size)}, but its photo is {_format_size(stored_size)}; "
            "a mask has its photo's shape, at any scale"
        )
    return mask.transpose(_EXIF_TRANSPOSES[orientation][1])


def _circular_mask(radius: float, camera_size: Size, size: Size) -> Image.Image:
    """A mask of `size`, white within `radius` of the centre. The radius is in the pixels of `camera_size`."""
    x, y = (
        ((np.arange(count) + 0.5) / count - 0.5) * side for count, side in zip(size, camera_size, strict=True)
    )
    return Image.fromarray((np.hypot(x, y[:, None]) <= radius) * np.uint8(255))


def _high_depth_mask(image: ImageBuffer) -> Image.Image:
    """An 8-bit mask from the alpha, or else the brightest channel, of a 16-bit or float image."""
    values = (image.alpha if image.alpha.min() < 1 else image.color).max(2, keepdims=True)
    pixels = np.maximum(ImageBuffer(values).to_uint8(), values > 0)  # a 16-bit 1 is not 0
    return Image.fromarray(pixels[..., 0])
