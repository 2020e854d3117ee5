"""Writing image files."""

import errno
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, PngImagePlugin

from renderkit.errors import InputError
from renderkit.io.files import utf8_name
from renderkit.io.picture import Picture
from renderkit.io.profiles import embeddable, levels_to_srgb, profile_for, to_srgb
from renderkit.io.writing import OVERWRITE, OutputPolicy, replacing

_PILLOW_OPTIONS: dict[str, dict[str, Any]] = {
    ".png": {"compress_level": 1},  # four times as fast as the default, and 1% larger
    ".jpg": {"quality": 95, "subsampling": 0},
    ".jpeg": {"quality": 95, "subsampling": 0},
    ".webp": {"lossless": True, "method": 1},
}
_DEEP_SUFFIXES = (".tif", ".tiff", ".exr")
WRITABLE_SUFFIXES = (*_PILLOW_OPTIONS, *_DEEP_SUFFIXES)
_LONGEST_SIDE = {".jpg": 65_500, ".jpeg": 65_500, ".webp": 16_383}


def check_writable(path: Path, other_suffixes: tuple[str, ...] = ()) -> None:
    if path.suffix.lower() not in (suffixes := WRITABLE_SUFFIXES + other_suffixes):
        raise InputError(f"{path}: the suffix picks the format; use one of {', '.join(suffixes)}")


def write_picture(path: Path, picture: Picture, policy: OutputPolicy = OVERWRITE) -> None:
    """Writes floats to EXR, 16 bits to TIFF, and 8 bits to the others."""
    check_writable(path)
    suffix = path.suffix.lower()
    if picture.has_alpha and suffix in (".jpg", ".jpeg"):
        raise InputError(f"{path}: JPEG has no alpha; write a PNG, or add --set image.background=white")
    if suffix in _LONGEST_SIDE and max(picture.size) > _LONGEST_SIDE[suffix]:
        raise InputError(f"{path}: this format holds at most {_LONGEST_SIDE[suffix]:,} pixels a side")
    if suffix == ".webp":  # which stores grey as RGB
        picture = picture.widened(rgb=True, alpha=False)
    picture = to_srgb(picture) if suffix == ".exr" else embeddable(picture, path)
    if suffix in _DEEP_SUFFIXES:
        with replacing(path, policy) as temporary:
            _write_deep(temporary, picture, suffix == ".exr", policy.mark)
    else:
        write_levels(path, picture.levels(), picture.profile, policy)


def write_levels(
    path: Path,
    levels: NDArray[np.unsignedinteger],
    profile: bytes | None = None,
    policy: OutputPolicy = OVERWRITE,
) -> None:
    """Takes `(H, W, C)` bytes that the path's format can hold."""
    if not profile_for(profile, levels.shape[2]):
        levels, profile = levels_to_srgb(levels, profile), None
    image = Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)
    suffix = path.suffix.lower()
    metadata = _pillow_metadata(suffix, policy.mark) if policy.mark else {}
    with replacing(path, policy) as temporary:
        image.save(temporary, icc_profile=profile, **metadata, **_PILLOW_OPTIONS[suffix])


def _pillow_metadata(suffix: str, mark: str) -> dict[str, Any]:
    """The options of `Image.save` that store the mark as the name of the software."""
    if suffix == ".png":
        chunks = PngImagePlugin.PngInfo()
        chunks.add_text("Software", mark)
        return {"pnginfo": chunks}
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = mark
    return {"exif": exif}


def _write_deep(path: Path, picture: Picture, exr: bool, mark: str | None) -> None:
    import OpenImageIO as oiio

    pixels = picture.premultiplied() if exr else picture.levels(65_535)  # EXR is premultiplied by definition
    spec = oiio.ImageSpec(*picture.size, pixels.shape[2], oiio.FLOAT if exr else oiio.UINT16)
    spec.channelnames = (*("RGB" if picture.color.shape[2] == 3 else "Y"), *"A" * picture.has_alpha)
    spec.alpha_channel = pixels.shape[2] - 1 if picture.has_alpha else -1
    spec.attribute("oiio:UnassociatedAlpha", int(not exr))
    if not exr and (profile := profile_for(picture.profile, pixels.shape[2])):
        spec.attribute("ICCProfile", f"uint8[{len(profile)}]", np.frombuffer(profile, np.uint8))
    if mark:
        spec.attribute("Software", mark)
    output = oiio.ImageOutput.create("openexr" if exr else "tiff")
    with utf8_name(path, "r+b") as name:
        if not (
            output.open(name, spec) and output.write_image(np.ascontiguousarray(pixels)) and output.close()
        ):
            raise OSError(errno.EIO, output.geterror().strip())
