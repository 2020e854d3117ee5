"""The Point Cloud Library's PCD, of any version: ascii, binary and binary_compressed."""

import io
import re
import struct
import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from renderkit.errors import InputError, describe_first_bytes, quote_excerpt, suggestion
from renderkit.extras import import_optional
from renderkit.io.clouds.columns import COLORS, from_columns, require_positions, unused_columns
from renderkit.io.clouds.data import Cloud
from renderkit.io.clouds.ignored import is_trivial_alpha
from renderkit.io.clouds.text_rows import Dialect, read_line_blocks
from renderkit.limits import MAX_PCD_HEADER_BYTES, MAX_PCD_POINT_BYTES, check_count

_DATA_LINE = re.compile(rb"(?<![^\r\n])[ \t]*DATA[ \t]+(\w+)[ \t]*(\r\n|\n|\r|\Z)", re.IGNORECASE)
_ENCODINGS = ("ascii", "binary", "binary_compressed")
_TYPES = {(kind, size): np.dtype(f"<{kind.lower()}{size}") for kind in "IU" for size in (1, 2, 4, 8)}
_TYPES |= {("F", size): np.dtype(f"<f{size}") for size in (4, 8)}
_PACKED_RGB = "rgb"
_IDENTITY_VIEWPOINT = [0, 0, 0, 1, 0, 0, 0]  # a translation, and a quaternion with w first
_LZF_HEADER = struct.Struct("<II")  # the compressed size, and the decompressed size
_LZF_MAX_RATIO = 88  # three bytes can stand for 264


@dataclass(frozen=True)
class _Header:
    """A parsed PCD header, of `size` bytes in `lines` lines. The lists have an entry for each field."""

    path: Path
    size: int
    lines: int
    encoding: str
    points: int
    names: list[str]
    types: list[np.dtype[Any]]
    counts: list[int]

    @property
    def offsets(self) -> list[int]:
        """The byte offset of each field within a point, and then the point's size."""
        sizes = (dtype.itemsize * count for dtype, count in zip(self.types, self.counts, strict=True))
        return [0, *accumulate(sizes)]

    def truncation_error(self) -> InputError:
        return InputError(
            f"{self.path}: is truncated; it ends within the {self.points:,} points of its header"
        )


def read(path: Path) -> Cloud:
    header = _read_header(path)
    indices = require_positions(header.names, path)
    packed = [index for index, name in enumerate(header.names) if name.lower() in ("rgb", "rgba")]
    if packed and header.types[packed[0]].itemsize == 4:
        indices[_PACKED_RGB] = packed[0]
    if empty := [header.names[index] for index in indices.values() if not header.counts[index]]:
        raise InputError(f"{path}: the field {quote_excerpt(empty[0])} has a COUNT of 0")
    columns, lines = (
        _read_ascii(header, indices) if header.encoding == "ascii" else (_read_binary(header, indices), None)
    )
    ignored = unused_columns(header.names, indices)
    if _PACKED_RGB in columns:
        words = columns.pop(_PACKED_RGB).view("<u4")
        if header.names[indices[_PACKED_RGB]].lower() == "rgba" and not is_trivial_alpha(words >> 24):
            ignored += ("alpha",)
        columns |= {
            name: (words >> shift).astype(np.uint8) for name, shift in zip(COLORS, (16, 8, 0), strict=True)
        }
    return replace(from_columns(path, columns, lines), ignored_columns=ignored)


def _read_header(path: Path) -> _Header:
    with path.open("rb") as file:
        head = file.read(MAX_PCD_HEADER_BYTES)
    if not (end := _DATA_LINE.search(head)):
        raise InputError(
            f"{path}: is truncated or not a PCD file: it has no DATA line, and {describe_first_bytes(head)}"
        )
    lines = [line.decode("utf-8-sig", "replace").split() for line in head[: end.end()].splitlines()]
    entries = {words[0].upper(): (number, words[1:]) for number, words in enumerate(lines, 1) if words}
    _, names = entries.get("FIELDS") or entries.get("COLUMNS") or (0, [])
    if not names:
        raise InputError(f"{path}: the header has no FIELDS line")

    def entry(key: str, default: list[str], pattern: str = "[0-9]{1,18}") -> list[str]:
        number, words = entries.get(key, (0, default))
        if len(words) != len(default) or not all(re.fullmatch(pattern, word) for word in words):
            what = "whole number(s)" if key != "TYPE" else "of F, I and U"
            raise InputError(
                f"{path}:{number}: {key} takes {len(default)} {what}, got {quote_excerpt(' '.join(words))}"
            )
        return words

    # Early versions leave out all but the names and the number of points.
    sizes, counts = (
        list(map(int, entry(key, [word] * len(names)))) for key, word in (("SIZE", "4"), ("COUNT", "1"))
    )
    kinds = [kind.upper() for kind in entry("TYPE", ["F"] * len(names), "[FIUfiu]")]
    if invalid := [kind for kind in zip(kinds, sizes, strict=True) if kind not in _TYPES]:
        raise InputError(f"{path}: there is no TYPE {invalid[0][0]} of SIZE {invalid[0][1]}")
    if entries.keys().isdisjoint(("POINTS", "WIDTH")):
        raise InputError(f"{path}: the header has no POINTS line")
    grid_points = int(entry("WIDTH", ["0"])[0]) * int(entry("HEIGHT", ["1"])[0])
    points = int(entry("POINTS", ["0"])[0]) if "POINTS" in entries else grid_points
    check_count(points, path)
    if grid_points not in (0, points):
        raise InputError(f"{path}: POINTS is {points:,}, but WIDTH and HEIGHT make {grid_points:,}")
    if (encoding := end[1].decode().lower()) not in _ENCODINGS:
        raise InputError(
            f"{path}:{len(lines)}: unknown DATA {quote_excerpt(encoding)}{suggestion(encoding, _ENCODINGS)}"
        )
    types = [_TYPES[kind] for kind in zip(kinds, sizes, strict=True)]
    header = _Header(path, end.end(), len(lines), encoding, points, names, types, counts)
    if header.offsets[-1] > MAX_PCD_POINT_BYTES:
        raise InputError(
            f"{path}: a point takes {header.offsets[-1]:,} bytes, and the limit is {MAX_PCD_POINT_BYTES:,}"
        )
    _warn_ignored_viewpoint(path, entries.get("VIEWPOINT", (0, []))[1])
    return header


def _warn_ignored_viewpoint(path: Path, words: list[str]) -> None:
    """Warns that a VIEWPOINT, the sensor's pose, is not applied, unless it is the identity.

    Writers differ on whether the points are in the sensor's frame.
    """
    with suppress(ValueError):
        if not words or list(map(float, words)) == _IDENTITY_VIEWPOINT:
            return
    warnings.warn(
        f"{path}: its VIEWPOINT, {quote_excerpt(' '.join(words))}, is not applied; the points keep their "
        "stored coordinates, and an object's `transform` can move them",
        stacklevel=2,
    )


def _read_ascii(
    header: _Header, indices: dict[str, int]
) -> tuple[dict[str, NDArray[Any]], NDArray[np.int64]]:
    """Reads the columns of `DATA ascii`, and each row's line number."""
    starts = [0, *accumulate(header.counts)]
    dialect = Dialect(starts[-1], tuple(starts[index] for index in indices.values()))
    with header.path.open("rb") as file:
        file.seek(header.size)
        with io.TextIOWrapper(file, "utf-8", "replace") as text:
            table, lines = dialect.read(header.path, read_line_blocks(text, header.path, header.lines + 1))
    if len(lines) < header.points:
        raise header.truncation_error()
    if len(lines) > header.points:
        raise InputError(
            f"{header.path}:{lines[header.points]}: is a row beyond the "
            f"{header.points:,} points of the header"
        )
    columns: dict[str, NDArray[Any]] = dict(zip(indices, table.T, strict=True))
    with np.errstate(all="ignore"):
        for name in indices.keys() & {_PACKED_RGB, *COLORS}:
            dtype = header.types[indices[name]]
            columns[name] = columns[name].astype(dtype if dtype.kind == "f" else np.int64)
        if _PACKED_RGB in columns and columns[_PACKED_RGB].dtype.kind != "f":
            columns[_PACKED_RGB] = columns[_PACKED_RGB].astype("<u4")
    return columns, lines


def _read_binary(header: _Header, indices: dict[str, int]) -> dict[str, NDArray[Any]]:
    """Reads the columns of binary data, which is interleaved by point, or if compressed laid out by field."""
    if not header.points:
        return {name: np.empty(0, header.types[index]) for name, index in indices.items()}
    offsets, compressed = header.offsets, header.encoding == "binary_compressed"
    data: memoryview | bytes = np.memmap(header.path, mode="r").data[header.size :]
    if compressed:
        data = _decompress(header, data)
    if len(data) < header.points * offsets[-1]:
        raise header.truncation_error()

    def column(index: int) -> NDArray[Any]:
        start = offsets[index] * (header.points if compressed else 1)
        stride = offsets[index + 1] - offsets[index] if compressed else offsets[-1]
        return np.ndarray(header.points, header.types[index], data, start, stride)

    return {name: column(index) for name, index in indices.items()}


def _decompress(header: _Header, data: memoryview | bytes) -> bytes:
    if len(data) < _LZF_HEADER.size:
        raise header.truncation_error()
    compressed_size, size = _LZF_HEADER.unpack_from(data)
    if len(data) < _LZF_HEADER.size + compressed_size:
        raise header.truncation_error()
    damaged = InputError(
        f"{header.path}: is damaged; its data do not unpack to the {header.points:,} points of its header"
    )
    if size != header.points * header.offsets[-1] or size > compressed_size * _LZF_MAX_RATIO:
        raise damaged
    lzf = import_optional("lzf", f"{header.path}: a compressed PCD")
    try:
        decompressed: bytes | None = lzf.decompress(
            bytes(data[_LZF_HEADER.size : _LZF_HEADER.size + compressed_size]), size
        )
    except ValueError:
        raise damaged from None
    if decompressed is None or len(decompressed) != size:
        raise damaged
    return decompressed
