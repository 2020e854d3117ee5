"""Formats that may hold more than 8 bits, through OpenImageIO: reading PNG, and TIFF and EXR both ways.

imageio has no EXR, and cuts 16-bit colour to 8 bits in silence. 8-bit PNGs are read here too, since imageio
does not verify the checksums of their image data, and can return wrong pixels for a damaged file.
"""

import errno
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, TiffImagePlugin

from renderkit.errors import InputError, join_truncated
from renderkit.io.files import utf8_name
from renderkit.io.images import icc
from renderkit.io.images.buffer import Floats, ImageBuffer
from renderkit.io.images.formats import Format, damaged_error
from renderkit.io.images.png_chunks import read_png_metadata
from renderkit.io.images.profiles import (
    XYZ_TO_SRGB,
    attach_profile,
    convert_colors,
    embeddable_profile,
    validate_profile,
)
from renderkit.limits import MAX_IMAGE_VALUES, check_image_size

# The bits of TIFF's NewSubfileType that mark a preview or a transparency mask.
_TIFF_NOT_A_PAGE = 0b101
_MAX_LISTED_CHANNELS = 6
# Colour in excess of alpha by less than this is rounding.
_MIN_EMISSION = 1.5 / 255


def read(path: Path, _: Format) -> ImageBuffer:
    """Decodes the file's first frame, upright."""
    return read_with_orientation(path, path, upright=True)[0]


def read_with_orientation(path: Path, name: object, *, upright: bool) -> tuple[ImageBuffer, int]:
    """The file's first frame and its EXIF orientation. Warnings about what is ignored begin with `name`."""
    import OpenImageIO as oiio

    with _open(path) as (buffer, file):
        spec, orientation, is_png = buffer.spec(), buffer.orientation, buffer.file_format_name == "png"
        if spec.deep or spec.depth > 1:
            raise InputError(f"{path}: holds a volume or deep samples, not a flat image")
        channels = _find_image_channels(path, list(spec.channelnames), spec.alpha_channel)
        is_float = spec.format.basetype in (oiio.HALF, oiio.FLOAT, oiio.DOUBLE)
        premultiplied = not is_png and not spec.get_int_attribute("oiio:UnassociatedAlpha")
        chromaticities = spec.getattribute("chromaticities")
        profile, frames = (
            read_png_metadata(path, name) if is_png else (_icc_profile(spec), _count_pages(file))
        )
        ignored = _describe_ignored(spec, channels, frames)
        stored = _decode(buffer, path, upright=upright)
        if channels != list(range(stored.shape[2])):
            stored = np.ascontiguousarray(stored[..., channels])
        pixels = stored
        if (space := spec.get_string_attribute("tiff:ColorSpace")) == "CMYK":
            if profile := validate_profile(profile, name, cmyk=True):
                cmyk = _decode(_oiio_buffer(file, raw_color=True), path, upright=upright)[..., :4]
                pixels, profile = convert_colors(cmyk, profile), None
        elif space == "CIELAB" and spec.format.basetype == oiio.UINT8 and spec.nchannels == 3:
            pixels, profile, orientation = np.divide(_decode_lab(path), 255, dtype=np.float32), None, 1
        elif isinstance(chromaticities, tuple) and len(chromaticities) == 8 and len(channels) >= 3:
            pixels = _to_srgb_primaries(stored, chromaticities, name)
    if ignored:
        warnings.warn(f"{name}: ignored {'; '.join(ignored)}", stacklevel=2)
    image = _to_buffer(pixels, is_float, premultiplied)
    if pixels is not stored:
        image = replace(image, unconverted=_to_buffer(stored, is_float, premultiplied))
    return attach_profile(image, profile, name), orientation


def _to_buffer(pixels: Floats, is_float: bool, premultiplied: bool) -> ImageBuffer:
    """Wraps decoded pixels. Premultiplied ones are emissive if their colour exceeds alpha anywhere."""
    image = ImageBuffer(pixels, is_float)
    if not (premultiplied and image.has_alpha):
        return image
    emissive = bool((image.max_channel() > np.fmax(image.alpha, 0) + _MIN_EMISSION).any())
    return replace(ImageBuffer.from_premultiplied(pixels, is_float), emissive=emissive)


def read_size(path: Path) -> tuple[int, int]:
    """The width and height in the header, before the EXIF orientation is applied."""
    with _open(path) as (buffer, _):
        return buffer.spec().full_width, buffer.spec().full_height


@contextmanager
def _open(path: Path) -> Iterator[tuple[Any, str]]:
    """Opens a file and checks its header. Gives the `ImageBuf`, and a name that OpenImageIO can open."""
    try:
        with utf8_name(path) as file:
            buffer = _oiio_buffer(file)
            spec = buffer.spec()
            _require(not buffer.has_error, buffer, path)
            check_image_size(spec.width, spec.height, path)
            check_image_size(spec.full_width, spec.full_height, path)
            if max(spec.roi.npixels, spec.roi_full.npixels) * spec.nchannels > MAX_IMAGE_VALUES:
                limit = f"the limit is {MAX_IMAGE_VALUES:,} values in all"
                raise InputError(f"{path}: has {spec.nchannels:,} channels, and {limit}")
            yield buffer, file
    except UnicodeDecodeError as error:  # of a channel's name, or of a message that quotes one
        raise InputError(f"{path}: the image's header is damaged") from error


def _oiio_buffer(file: str, *, raw_color: bool = False) -> Any:
    import OpenImageIO as oiio

    config = oiio.ImageSpec()
    config.attribute("oiio:UnassociatedAlpha", 1)
    config.attribute("oiio:RawColor", int(raw_color))
    return oiio.ImageBuf(file, 0, 0, config)


def _require(succeeded: bool, buffer: Any, path: Path) -> None:
    if not succeeded:
        raise damaged_error(path, buffer.geterror().strip().partition("\n")[0])


def _decode(buffer: Any, path: Path, *, upright: bool) -> Floats:
    """Decodes all the channels, within the display window."""
    import OpenImageIO as oiio

    is_8_bit = buffer.spec().format.basetype == oiio.UINT8
    _require(buffer.read(0, 0, True, oiio.UINT8 if is_8_bit else oiio.FLOAT), buffer, path)
    if buffer.roi != buffer.roi_full:  # an EXR may store more or less than it shows
        buffer = oiio.ImageBufAlgo.cut(buffer, buffer.roi_full)
    if upright and buffer.orientation != 1:
        buffer = oiio.ImageBufAlgo.reorient(buffer)
    pixels: Floats = buffer.get_pixels(oiio.FLOAT)
    return pixels


def _decode_lab(path: Path) -> NDArray[np.uint8]:
    """Decodes a Lab TIFF, upright, through Pillow's LittleCMS. OpenImageIO is off by ten levels or more."""
    try:
        with TiffImagePlugin.TiffImageFile(path) as image:
            return np.array(image.convert("RGB"))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise damaged_error(path, error) from error


def _find_image_channels(path: Path, names: list[str], alpha: int) -> list[int]:
    """The indices of the colour and alpha channels, among others such as depth and normals."""
    short = [name.rpartition(".")[2].upper() for name in names]
    others = [index for index in range(len(names)) if index != alpha]
    if all(letter in short for letter in "RGB"):
        color = [short.index(letter) for letter in "RGB"]
    elif len(others) in (1, 3) and "RY" not in short:
        color = others
    else:
        raise InputError(f"{path}: expected grey or RGB channels, found {', '.join(names)}")
    return [*color, alpha] if alpha >= 0 else color


def _icc_profile(spec: Any) -> bytes | None:
    profile = spec.getattribute("ICCProfile")  # which may as well be a text that the file gave this name
    return profile.tobytes() if isinstance(profile, np.ndarray) else None


def _count_pages(file: str) -> int:
    """The count of a TIFF's pages or an EXR's parts, without previews and the levels of a pyramid."""
    import OpenImageIO as oiio

    pages, index, reader = 1, 1, oiio.ImageInput.open(file)
    while reader and reader.seek_subimage(index, 0):
        pages += not reader.spec().get_int_attribute("tiff:subfiletype") & _TIFF_NOT_A_PAGE
        index += 1
    (reader or oiio).geterror()  # or OpenImageIO prints it later
    return pages


def _describe_ignored(spec: Any, channels: list[int], frames: int) -> list[str]:
    """Describes what the file holds besides the pixels that are read."""
    import OpenImageIO as oiio

    ignored = []
    if others := [name for index, name in enumerate(spec.channelnames) if index not in channels]:
        ignored.append(f"{len(others):,} further channel(s) ({join_truncated(others, _MAX_LISTED_CHANNELS)})")
    if frames > 1:
        ignored.append(f"{frames - 1:,} further frame(s) or page(s)")
    displayed = oiio.intersection(spec.roi, spec.roi_full)
    if outside := spec.roi.npixels - max(displayed.width, 0) * max(displayed.height, 0):
        ignored.append(f"{outside:,} pixel(s) outside the display window")
    return ignored


def _to_srgb_primaries(pixels: Floats, chromaticities: tuple[float, ...], name: object) -> Floats:
    """Converts an EXR's linear colours from primaries such as those of ACES to sRGB's, without clipping."""
    *primaries, white = zip(chromaticities[::2], chromaticities[1::2], strict=True)
    with np.errstate(all="ignore"):
        try:
            matrix = XYZ_TO_SRGB @ icc.rgb_to_xyz(primaries, white)
        except np.linalg.LinAlgError:
            matrix = np.full((3, 3), np.nan)
        if not np.isfinite(matrix).all():
            warnings.warn(f"{name}: ignored its chromaticities, which are damaged", stacklevel=2)
        elif not np.allclose(matrix, np.eye(3), atol=2e-3):
            return np.concatenate([pixels[..., :3] @ matrix.T.astype(np.float32), pixels[..., 3:]], 2)
    return pixels


def write_tiff(path: Path, image: ImageBuffer, mark: str | None) -> None:
    """Writes 16 bits, with straight alpha and the image's profile."""
    _write(path, image, mark, exr=False)


def write_exr(path: Path, image: ImageBuffer, mark: str | None) -> None:
    """Writes floats, premultiplied as EXR is by definition."""
    _write(path, image, mark, exr=True)


def _write(path: Path, image: ImageBuffer, mark: str | None, *, exr: bool) -> None:
    import OpenImageIO as oiio

    pixels = image.premultiply() if exr else image.to_uint16()
    spec = oiio.ImageSpec(*image.size, pixels.shape[2], oiio.FLOAT if exr else oiio.UINT16)
    spec.channelnames = (*("RGB" if image.color.shape[2] == 3 else "Y"), *"A" * image.has_alpha)
    spec.alpha_channel = pixels.shape[2] - 1 if image.has_alpha else -1
    spec.attribute("oiio:UnassociatedAlpha", int(not exr))
    if not exr and (profile := embeddable_profile(image.profile, pixels.shape[2])):
        spec.attribute("ICCProfile", f"uint8[{len(profile)}]", np.frombuffer(profile, np.uint8))
    if mark:
        spec.attribute("Software", mark)
    output = oiio.ImageOutput.create("openexr" if exr else "tiff")
    with utf8_name(path, "r+b") as name:
        if not (
            output.open(name, spec) and output.write_image(np.ascontiguousarray(pixels)) and output.close()
        ):
            raise OSError(errno.EIO, output.geterror().strip())
