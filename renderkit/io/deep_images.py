"""Reading PNG, TIFF and EXR with OpenImageIO, which keeps the depth that Pillow would cut to 8 bits."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, TiffImagePlugin

from renderkit.errors import InputError, abridged
from renderkit.io import icc
from renderkit.io.files import utf8_name
from renderkit.io.picture import Floats, Picture
from renderkit.io.png_chunks import read_png_metadata
from renderkit.io.profiles import XYZ_TO_SRGB, convert_colors, usable_profile, with_profile
from renderkit.limits import MAX_PICTURE_VALUES, check_size

# The bits of TIFF's NewSubfileType that mark a preview or a transparency mask.
_TIFF_NOT_A_PAGE = 0b101
_LISTED_CHANNELS = 6
# Colour in excess of alpha by less than this is rounding.
_MIN_LIGHT = 1.5 / 255


def read_deep(path: Path, name: object, *, upright: bool) -> tuple[Picture, int]:
    """The file's first image and its EXIF orientation. Warnings about what is ignored begin with `name`."""
    import OpenImageIO as oiio

    with _opened(path) as (buffer, file):
        spec, orientation, is_png = buffer.spec(), buffer.orientation, buffer.file_format_name == "png"
        if spec.deep or spec.depth > 1:
            raise InputError(f"{path}: holds a volume or deep samples, not a flat picture")
        channels = _picture_channels(path, list(spec.channelnames), spec.alpha_channel)
        floating = spec.format.basetype in (oiio.HALF, oiio.FLOAT, oiio.DOUBLE)
        premultiplied = not is_png and not spec.get_int_attribute("oiio:UnassociatedAlpha")
        chromaticities = spec.getattribute("chromaticities")
        profile, frames = read_png_metadata(path, name) if is_png else (_icc_profile(spec), _pages(file))
        ignored = _ignored(spec, channels, frames)
        stored = _pixels(buffer, path, upright=upright)
        if channels != list(range(stored.shape[2])):
            stored = np.ascontiguousarray(stored[..., channels])
        pixels = stored
        if (space := spec.get_string_attribute("tiff:ColorSpace")) == "CMYK":
            if profile := usable_profile(profile, name, cmyk=True):
                inks = _pixels(_image_buffer(file, raw_color=True), path, upright=upright)[..., :4]
                pixels, profile = convert_colors(inks, profile), None
        elif space == "CIELAB" and spec.format.basetype == oiio.UINT8 and spec.nchannels == 3:
            pixels, profile, orientation = np.divide(_lab_as_srgb(path), 255, dtype=np.float32), None, 1
        elif isinstance(chromaticities, tuple) and len(chromaticities) == 8 and len(channels) >= 3:
            pixels = _with_srgb_primaries(stored, chromaticities, name)
    if ignored:
        warnings.warn(f"{name}: ignored {'; '.join(ignored)}", stacklevel=2)
    picture = _picture_of(pixels, floating, premultiplied)
    if pixels is not stored:
        picture = replace(picture, unconverted=_picture_of(stored, floating, premultiplied))
    return with_profile(picture, profile, name), orientation


def _picture_of(pixels: Floats, floating: bool, premultiplied: bool) -> Picture:
    picture = Picture(pixels, floating)
    if not (premultiplied and picture.has_alpha):
        return picture
    emissive = bool((picture.brightest() > np.fmax(picture.alpha, 0) + _MIN_LIGHT).any())
    return replace(Picture.from_premultiplied(pixels, floating), emissive=emissive)


def deep_size(path: Path) -> tuple[int, int]:
    """The width and height in the header, before any EXIF turn."""
    with _opened(path) as (buffer, _):
        return buffer.spec().full_width, buffer.spec().full_height


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, str]]:
    """An `ImageBuf` whose header is checked, and the name by which OpenImageIO can open the file."""
    try:
        with utf8_name(path) as file:
            buffer = _image_buffer(file)
            spec = buffer.spec()
            _require(not buffer.has_error, buffer, path)
            check_size(spec.width, spec.height, path)
            check_size(spec.full_width, spec.full_height, path)
            if max(spec.roi.npixels, spec.roi_full.npixels) * spec.nchannels > MAX_PICTURE_VALUES:
                limit = f"the limit is {MAX_PICTURE_VALUES:,} values in all"
                raise InputError(f"{path}: has {spec.nchannels:,} channels, and {limit}")
            yield buffer, file
    except UnicodeDecodeError as error:  # of a channel's name, or of a message that quotes one
        raise InputError(f"{path}: the picture's header is damaged") from error


def _image_buffer(file: str, *, raw_color: bool = False) -> Any:
    import OpenImageIO as oiio

    config = oiio.ImageSpec()
    config.attribute("oiio:UnassociatedAlpha", 1)
    config.attribute("oiio:RawColor", int(raw_color))
    return oiio.ImageBuf(file, 0, 0, config)


def _require(succeeded: bool, buffer: Any, path: Path) -> None:
    if not succeeded:
        reason = buffer.geterror().strip().partition("\n")[0]
        raise InputError(f"{path}: the picture is truncated or damaged ({reason})")


def _pixels(buffer: Any, path: Path, *, upright: bool) -> Floats:
    """All the channels, within the display window."""
    import OpenImageIO as oiio

    is_8_bit = buffer.spec().format.basetype == oiio.UINT8
    _require(buffer.read(0, 0, True, oiio.UINT8 if is_8_bit else oiio.FLOAT), buffer, path)
    if buffer.roi != buffer.roi_full:  # an EXR may store more or less than it shows
        buffer = oiio.ImageBufAlgo.cut(buffer, buffer.roi_full)
    if upright and buffer.orientation != 1:
        buffer = oiio.ImageBufAlgo.reorient(buffer)
    pixels: Floats = buffer.get_pixels(oiio.FLOAT)
    return pixels


def _lab_as_srgb(path: Path) -> NDArray[np.uint8]:
    """A Lab TIFF, upright, through LittleCMS. OpenImageIO's own conversion is off by ten levels or more."""
    try:
        with TiffImagePlugin.TiffImageFile(path) as image:
            return np.array(image.convert("RGB"))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{path}: the picture is truncated or damaged ({error})") from error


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


def _icc_profile(spec: Any) -> bytes | None:
    profile = spec.getattribute("ICCProfile")  # which may as well be a text that the file gave this name
    return profile.tobytes() if isinstance(profile, np.ndarray) else None


def _pages(file: str) -> int:
    """The count of a TIFF's pages or an EXR's parts, without previews and the levels of a pyramid."""
    import OpenImageIO as oiio

    pages, index, reader = 1, 1, oiio.ImageInput.open(file)
    while reader and reader.seek_subimage(index, 0):
        pages += not reader.spec().get_int_attribute("tiff:subfiletype") & _TIFF_NOT_A_PAGE
        index += 1
    (reader or oiio).geterror()  # or OpenImageIO prints it later
    return pages


def _ignored(spec: Any, channels: list[int], frames: int) -> list[str]:
    """What the file holds besides the pixels that are read, in words."""
    import OpenImageIO as oiio

    ignored = []
    if others := [name for index, name in enumerate(spec.channelnames) if index not in channels]:
        ignored.append(f"{len(others):,} further channel(s) ({abridged(others, _LISTED_CHANNELS)})")
    if frames > 1:
        ignored.append(f"{frames - 1:,} further frame(s) or page(s)")
    shown = oiio.intersection(spec.roi, spec.roi_full)
    if outside := spec.roi.npixels - max(shown.width, 0) * max(shown.height, 0):
        ignored.append(f"{outside:,} pixel(s) outside the display window")
    return ignored


def _with_srgb_primaries(pixels: Floats, chromaticities: tuple[float, ...], name: object) -> Floats:
    """An EXR's linear colours, converted from primaries such as those of ACES. Nothing is clipped."""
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
