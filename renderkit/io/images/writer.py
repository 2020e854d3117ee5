"""Writing image files."""

from pathlib import Path

from renderkit.errors import InputError
from renderkit.io.images import imageio_backend
from renderkit.io.images.buffer import ImageBuffer, UInts
from renderkit.io.images.formats import output_format
from renderkit.io.images.profiles import embeddable_profile, make_embeddable, to_srgb, uint8_to_srgb
from renderkit.io.writing import OVERWRITE, OutputPolicy, atomic_write


def check_image(path: Path, image: ImageBuffer) -> None:
    """Raises `InputError` unless the format of the path's suffix can hold the image."""
    format = output_format(path)
    if image.has_alpha and not format.stores_alpha:
        raise InputError(
            f"{path}: {format.name} has no alpha; write a PNG, or add --set image.background=white"
        )
    if max(image.size) > format.max_side:
        raise InputError(f"{path}: this format holds at most {format.max_side:,} pixels a side")


def write_image(path: Path, image: ImageBuffer, policy: OutputPolicy = OVERWRITE) -> None:
    """Writes an image in the format of the path's suffix: floats to EXR, 16 bits to TIFF, else 8 bits."""
    check_image(path, image)
    format = output_format(path)
    assert format.write
    if not format.stores_gray:
        image = image.expand_channels(rgb=True, alpha=False)
    image = make_embeddable(image, path) if format.stores_profile else to_srgb(image)
    with atomic_write(path, policy) as temporary:
        format.write(temporary, image, policy.mark)


def write_uint8_png(path: Path, pixels: UInts, profile: bytes | None = None) -> None:
    """Writes `(H, W, C)` uint8 as a PNG, converted to sRGB if it cannot embed the profile."""
    if not embeddable_profile(profile, pixels.shape[2]):
        pixels, profile = uint8_to_srgb(pixels, profile), None
    with atomic_write(path) as temporary:
        imageio_backend.encode_png(temporary, pixels, profile)
