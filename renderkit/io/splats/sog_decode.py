"""Decoding a SOG of version 1, 2 or 3: its meta.json, and the 8-bit images that this names."""

import io
import math
import struct
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from PIL import Image
from pydantic import Field, NonNegativeInt

from renderkit.errors import InputError, describe_first_bytes, quote_excerpt
from renderkit.geometry.sim3 import Float64Array
from renderkit.io.images.buffer import Floats
from renderkit.io.images.pillow_backend import without_limits
from renderkit.io.splats.blocks import for_each_block
from renderkit.io.splats.data import MIN_SCALE, SH_C0, Splats, Vector, clamp_sh_degree, sh_rest_count
from renderkit.io.splats.manifest import Section, parse_json, stored_blur, validate
from renderkit.io.splats.quantization import Uint8Array, expand_smallest_three
from renderkit.limits import MAX_SOG_META_BYTES, check_count, check_splats_per_byte, max_sog_pixels

PALETTE_COLUMNS = 64
MAX_PALETTE_ENTRIES = 2**16
"""The entries that a label of version 2 can index."""
FIRST_QUAT_TAG = 252
MAX_POSITION_CODE = 2**16 - 1

ReadFile = Callable[[str, int], bytes]
"""Reads a SOG's file by name, and refuses one of more than so many bytes."""

_VERSIONS = (1, 2, 3)
_V1_DEGREE_BY_WIDTH = {PALETTE_COLUMNS * sh_rest_count(degree): degree for degree in (1, 2, 3)}
_V3_OPAQUE = 204
_CODECS = ("WEBP", "PNG")
_MAX_BYTES_PER_PIXEL = 5
_BYTES = np.arange(256)
_QUAT_LUT = ((_BYTES / 127.5 - 1) / math.sqrt(2)).astype(np.float32)


class _Images(Section):
    files: Annotated[list[str], Field(min_length=1)]


class _Means(Section):
    files: Annotated[list[str], Field(min_length=2)]
    mins: Vector
    maxs: Vector
    shape: tuple[NonNegativeInt, ...] = ()
    """Version 1's, which begins with the count."""


class _Quantized(_Images):
    """Images whose bytes index `codebook`, or in version 1 run linearly from `mins` to `maxs`."""

    codebook: Annotated[tuple[float | None, ...], Field(max_length=256)] = ()
    mins: list[float] | float | None = None
    maxs: list[float] | float | None = None


class _Palette(_Quantized):
    files: Annotated[list[str], Field(min_length=2)]
    count: NonNegativeInt | None = None
    bands: Annotated[int, Field(ge=1, le=4)] | None = None


class _Versioned(Section):
    version: int = 1


class Meta(_Versioned):
    """A SOG's meta.json."""

    count: NonNegativeInt | None = None
    means: _Means
    scales: _Quantized
    quats: _Images
    sh0: _Quantized
    palette: _Palette | None = Field(None, alias="shN")
    model: str | None = None
    antialias: bool = False
    extras: Any = None

    def file_names(self) -> list[str]:
        palette = self.palette.files[:2] if self.palette else []
        return [*self.means.files[:2], self.scales.files[0], self.quats.files[0], self.sh0.files[0], *palette]


def read_meta(text: bytes, source: object) -> Meta:
    """Parses a meta.json of any version, and fills in its `count`."""
    data = parse_json(text, source)
    if (version := validate(_Versioned, data, source).version) not in _VERSIONS:
        raise InputError(
            f"{source}: has SOG version {version}, and this renderkit reads 1 to {_VERSIONS[-1]}"
        )
    meta = validate(Meta, data, source)
    if meta.version == 1 and meta.means.shape:
        meta.count = meta.means.shape[0]
    if meta.count is None:
        raise InputError(f"{source}: does not state the count of its splats")
    check_count(meta.count, source)
    return meta


def decode(read_file: ReadFile, source: object, meta_name: str) -> Splats:
    """Decodes a SOG. Every image's size is checked before any is decoded."""
    meta = read_meta(read_file(meta_name, MAX_SOG_META_BYTES), source)
    count, names = meta.count or 0, meta.file_names()
    palette_name = names.pop(5) if meta.palette else None
    images = [_Image(read_file, source, name, count, max_sog_pixels(count)) for name in names]
    check_splats_per_byte(count, sum(image.file_bytes for image in images), source)
    palette = np.zeros((0, 0, 3), np.uint8)
    if meta.palette and palette_name is not None:
        max_pixels = max_sog_pixels(max(count, MAX_PALETTE_ENTRIES) * sh_rest_count(meta.palette.bands or 3))
        palette = _read_palette(_Image(read_file, source, palette_name, 0, max_pixels), meta.palette, source)
    splats = Splats.empty(count, math.isqrt(palette.shape[1] + 1) - 1)
    with np.errstate(all="ignore"):
        _decode_images(meta, [image.pixels()[:count] for image in images], palette, splats, source)
    if meta.model == "2dgs":
        splats.flatten_to_discs()
    elif meta.model not in (None, "default", "antialiased"):
        warnings.warn(f"{source}: ignored the unknown model {quote_excerpt(meta.model or '')}", stacklevel=2)
    return replace(
        splats, antialiased=meta.model == "antialiased" or meta.antialias, blur=stored_blur(meta.extras)
    )


class _Image:
    """One of a SOG's images, with its header read and its size checked."""

    def __init__(self, read_file: ReadFile, source: object, name: str, min_pixels: int, max_pixels: int):
        self._label = f"{source}: {quote_excerpt(name)}"
        data = read_file(name, _MAX_BYTES_PER_PIXEL * max_pixels)
        self.file_bytes = len(data)
        try:
            with without_limits():
                self._image = Image.open(io.BytesIO(data), formats=_CODECS)
        except (OSError, SyntaxError, ValueError, EOFError, struct.error):
            problem = f"is damaged, or is not a WebP or a PNG; it {describe_first_bytes(data)}"
            raise InputError(f"{self._label} {problem}") from None
        self.width, height = self._image.size
        if not min_pixels <= self.width * height <= max_pixels:
            raise InputError(
                f"{self._label} is {self.width}x{height}, and the count of splats calls for "
                f"{min_pixels:,} to {max_pixels:,} pixels"
            )

    def pixels(self) -> Uint8Array:
        """The raw RGBA bytes in reading order, `(H * W, 4)`."""
        try:
            with self._image as image:
                return np.asarray(image.convert("RGBA")).reshape(-1, 4)
        except (OSError, SyntaxError, ValueError, EOFError, struct.error) as error:
            raise InputError(f"{self._label} is truncated or damaged ({error})") from None


def _read_palette(image: _Image, section: _Palette, source: object) -> Uint8Array:
    """The palette's bytes, `(entries, coefficients, 3)`, up to the highest degree that is kept."""
    degree = section.bands or _V1_DEGREE_BY_WIDTH.get(image.width)
    if not degree or image.width != PALETTE_COLUMNS * sh_rest_count(degree):
        raise InputError(
            f"{source}: its SH palette is {image.width} pixels wide, which is not {PALETTE_COLUMNS} entries "
            f"of degree {degree or '1, 2 or 3'}"
        )
    palette = image.pixels().reshape(-1, sh_rest_count(degree), 4)
    if (section.count or 0) > len(palette):
        raise InputError(f"{source}: its SH palette has {len(palette):,} entries, not {section.count:,}")
    return palette[: section.count, : sh_rest_count(clamp_sh_degree(degree, source)), :3]


def _lookup_table(meta: Meta, key: str, section: _Quantized, channels: int, source: object) -> Float64Array:
    """The value of each byte in each channel, `(channels, 256)`. One that a codebook lacks is NaN."""
    if meta.version == 1:
        ends = [np.ravel([] if end is None else end) for end in (section.mins, section.maxs)]
        if any(len(end) not in (1, channels) for end in ends):
            raise InputError(f"{source}: {key} needs `mins` and `maxs`, each of 1 or {channels} numbers")
        table = np.linspace(ends[0], ends[1], 256).T
    else:
        if not section.codebook:
            raise InputError(f"{source}: {key} has no codebook")
        table = np.full(256, np.nan)
        table[: len(section.codebook)] = np.array(section.codebook, np.float64)
        if section.codebook[0] is None:  # as old writers left it
            table[0] = table[1]
    return np.broadcast_to(table, (channels, 256))


def _decode_images(
    meta: Meta, pixels: list[Uint8Array], palette: Uint8Array, splats: Splats, source: object
) -> None:
    """Fills `splats` from the images, which are in the order of `Meta.file_names` without the palette."""
    low, high, scales, quats, sh0, *label_image = pixels
    logs = np.linspace(meta.means.mins, meta.means.maxs, MAX_POSITION_CODE + 1).T
    positions = (np.sign(logs) * np.expm1(np.abs(logs))).astype(np.float32)
    sigmas = np.maximum(np.exp(_lookup_table(meta, "scales", meta.scales, 3, source)), MIN_SCALE)
    dc = _lookup_table(meta, "sh0", meta.sh0, 4, source)
    colors = 0.5 + SH_C0 * dc
    if meta.version == 1:
        opacities = 1 / (1 + np.exp(-dc[3]))
    elif meta.version == 2:
        opacities = _BYTES / 255
    else:
        opacities = np.minimum(_BYTES / _V3_OPAQUE, 1) ** 2
        _warn_count(sh0[:, 3] > _V3_OPAQUE, source, "clamped the opacity of {} to 1")
    if meta.version < 3:
        _warn_count(quats[:, 3] < FIRST_QUAT_TAG, source, "the rotation of {} is damaged, so it is NaN")
    entries, labels = np.zeros((len(palette) + 1, *palette.shape[1:]), np.float32), None
    if meta.palette:
        entries[:-1] = _lookup_table(meta, "shN", meta.palette, 1, source)[0].astype(np.float32)[palette]
        labels = label_image[0].view("<u4")[:, 0] & (0xFFFFFF if meta.version == 3 else 0xFFFF)
        _warn_count(labels >= len(palette), source, "the SH of {} lie past the palette, so they are 0")

    def decode_block(block: slice) -> None:
        part = splats.select(block)
        for axis in range(3):
            part.means[:, axis] = positions[axis][high[block, axis].astype(np.intp) << 8 | low[block, axis]]
            part.scales[:, axis] = sigmas[axis][scales[block, axis]]
            part.colors[:, axis] = colors[axis][sh0[block, axis]]
        part.opacities[:] = opacities[sh0[block, 3]]
        part.quats[:] = (_exponential_map if meta.version == 3 else _smallest_three)(quats[block])
        if labels is not None:
            entries.take(labels[block], 0, part.harmonics, mode="clip")

    for_each_block(splats.count, decode_block)


def _smallest_three(pixels: Uint8Array) -> Floats:
    quats = expand_smallest_three(pixels[:, 3] & 3, *_QUAT_LUT[pixels[:, :3].T])
    quats[pixels[:, 3] < FIRST_QUAT_TAG] = np.nan
    return quats


def _exponential_map(pixels: Uint8Array) -> Floats:
    """Version 3's rotations: the axis times the angle over π."""
    rotvecs = (pixels[:, :3] - np.float32(128)) / 127
    turns = np.linalg.norm(rotvecs, axis=1, keepdims=True) / 2
    return np.hstack([np.cos(math.pi * turns), rotvecs * np.sinc(turns) * (math.pi / 2)])


def _warn_count(mask: Any, source: object, message: str) -> None:
    if count := int(mask.sum()):
        warnings.warn(f"{source}: {message.format(f'{count:,} splat(s)')}", stacklevel=2)
