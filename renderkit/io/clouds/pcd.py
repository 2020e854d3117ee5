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

from renderkit.errors import InputError, beginning, shown, suggestion
from renderkit.extras import optional_module
from renderkit.io.clouds.columns import COLORS, from_columns, require_positions, unused
from renderkit.io.clouds.ignored import is_blank_alpha
from renderkit.io.clouds.model import Cloud
from renderkit.io.clouds.rows import Dialect, blocks_of
from renderkit.limits import MAX_PCD_HEADER_BYTES, MAX_PCD_POINT_BYTES, check_count

_DATA_LINE = re.compile(rb"(?<![^\r\n])[ \t]*DATA[ \t]+(\w+)[ \t]*(\r\n|\n|\r|\Z)", re.IGNORECASE)
_ENCODINGS = ("ascii", "binary", "binary_compressed")
_TYPES = {(kind, size): np.dtype(f"<{kind.lower()}{size}") for kind in "IU" for size in (1, 2, 4, 8)}
_TYPES |= {("F", size): np.dtype(f"<f{size}") for size in (4, 8)}
_PACKED = "rgb"
_IDENTITY_VIEWPOINT = [0, 0, 0, 1, 0, 0, 0]  # a translation, and a quaternion with w first
_SIZES = struct.Struct("<II")  # the compressed size, and the decompressed size
_LZF_BEST_RATIO = 88  # three bytes can stand for 264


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
        sizes = (kind.itemsize * count for kind, count in zip(self.types, self.counts, strict=True))
        return [0, *accumulate(sizes)]

    def truncated(self) -> InputError:
        return InputError(
            f"{self.path}: is truncated; it ends within the {self.points:,} points of its header"
        )


def read(path: Path) -> Cloud:
    header = _read_header(path)
    places = require_positions(header.names, path)
    packed = [at for at, name in enumerate(header.names) if name.lower() in ("rgb", "rgba")]
    if packed and header.types[packed[0]].itemsize == 4:
        places[_PACKED] = packed[0]
    if empty := [header.names[at] for at in places.values() if not header.counts[at]]:
        raise InputError(f"{path}: the field {shown(empty[0])} has a COUNT of 0")
    columns, lines = (
        _read_text(header, places) if header.encoding == "ascii" else (_read_binary(header, places), None)
    )
    ignored = unused(header.names, places)
    if _PACKED in columns:
        words = columns.pop(_PACKED).view("<u4")
        if header.names[places[_PACKED]].lower() == "rgba" and not is_blank_alpha(words >> 24):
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
            f"{path}: is truncated or not a PCD file: it has no DATA line, and {beginning(head)}"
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
                f"{path}:{number}: {key} takes {len(default)} {what}, got {shown(' '.join(words))}"
            )
        return words

    # Early versions leave out all but the names and the number of points.
    sizes, counts = (
        list(map(int, entry(key, [word] * len(names)))) for key, word in (("SIZE", "4"), ("COUNT", "1"))
    )
    kinds = [kind.upper() for kind in entry("TYPE", ["F"] * len(names), "[FIUfiu]")]
    if odd := [kind for kind in zip(kinds, sizes, strict=True) if kind not in _TYPES]:
        raise InputError(f"{path}: there is no TYPE {odd[0][0]} of SIZE {odd[0][1]}")
    if entries.keys().isdisjoint(("POINTS", "WIDTH")):
        raise InputError(f"{path}: the header has no POINTS line")
    grid = int(entry("WIDTH", ["0"])[0]) * int(entry("HEIGHT", ["1"])[0])
    points = int(entry("POINTS", ["0"])[0]) if "POINTS" in entries else grid
    check_count(points, path)
    if grid not in (0, points):
        raise InputError(f"{path}: POINTS is {points:,}, but WIDTH and HEIGHT make {grid:,}")
    if (encoding := end[1].decode().lower()) not in _ENCODINGS:
        raise InputError(
            f"{path}:{len(lines)}: unknown DATA {shown(encoding)}{suggestion(encoding, _ENCODINGS)}"
        )
    types = [_TYPES[kind] for kind in zip(kinds, sizes, strict=True)]
    header = _Header(path, end.end(), len(lines), encoding, points, names, types, counts)
    if header.offsets[-1] > MAX_PCD_POINT_BYTES:
        raise InputError(
            f"{path}: a point takes {header.offsets[-1]:,} bytes, and the limit is {MAX_PCD_POINT_BYTES:,}"
        )
    _warn_of_viewpoint(path, entries.get("VIEWPOINT", (0, []))[1])
    return header


def _warn_of_viewpoint(path: Path, words: list[str]) -> None:
    """Warns that a VIEWPOINT, the sensor's pose, is not applied, unless it is the identity.

    Writers differ on whether the points are in the sensor's frame.
    """
    with suppress(ValueError):
        if not words or list(map(float, words)) == _IDENTITY_VIEWPOINT:
            return
    warnings.warn(
        f"{path}: its VIEWPOINT, {shown(' '.join(words))}, is not applied; the points keep their stored "
        "coordinates, and an object's `transform` can move them",
        stacklevel=2,
    )


def _read_text(header: _Header, places: dict[str, int]) -> tuple[dict[str, NDArray[Any]], NDArray[np.int64]]:
    """Reads the columns of `DATA ascii`, and each row's line number."""
    starts = [0, *accumulate(header.counts)]
    dialect = Dialect(starts[-1], tuple(starts[at] for at in places.values()))
    with header.path.open("rb") as file:
        file.seek(header.size)
        with io.TextIOWrapper(file, "utf-8", "replace") as text:
            table, lines = dialect.read(header.path, blocks_of(text, header.path, header.lines + 1))
    if len(lines) < header.points:
        raise header.truncated()
    if len(lines) > header.points:
        raise InputError(
            f"{header.path}:{lines[header.points]}: is a row beyond the "
            f"{header.points:,} points of the header"
        )
    columns: dict[str, NDArray[Any]] = dict(zip(places, table.T, strict=True))
    with np.errstate(all="ignore"):
        for name in places.keys() & {_PACKED, *COLORS}:
            kind = header.types[places[name]]
            columns[name] = columns[name].astype(kind if kind.kind == "f" else np.int64)
        if _PACKED in columns and columns[_PACKED].dtype.kind != "f":
            columns[_PACKED] = columns[_PACKED].astype("<u4")
    return columns, lines


def _read_binary(header: _Header, places: dict[str, int]) -> dict[str, NDArray[Any]]:
    """Reads the columns of binary data, which is interleaved by point, or if compressed laid out by field."""
    if not header.points:
        return {name: np.empty(0, header.types[at]) for name, at in places.items()}
    offsets, compressed = header.offsets, header.encoding == "binary_compressed"
    data: memoryview | bytes = np.memmap(header.path, mode="r").data[header.size :]
    if compressed:
        data = _decompress(header, data)
    if len(data) < header.points * offsets[-1]:
        raise header.truncated()

    def column(at: int) -> NDArray[Any]:
        start = offsets[at] * (header.points if compressed else 1)
        stride = offsets[at + 1] - offsets[at] if compressed else offsets[-1]
        return np.ndarray(header.points, header.types[at], data, start, stride)

    return {name: column(at) for name, at in places.items()}


def _decompress(header: _Header, data: memoryview | bytes) -> bytes:
    if len(data) < _SIZES.size:
        raise header.truncated()
    packed, size = _SIZES.unpack_from(data)
    if len(data) < _SIZES.size + packed:
        raise header.truncated()
    damaged = InputError(
        f"{header.path}: is damaged; its data do not unpack to the {header.points:,} points of its header"
    )
    if size != header.points * header.offsets[-1] or size > packed * _LZF_BEST_RATIO:
        raise damaged
    lzf = optional_module("lzf", f"{header.path}: a compressed PCD")
    try:
        unpacked: bytes | None = lzf.decompress(bytes(data[_SIZES.size : _SIZES.size + packed]), size)
    except ValueError:
        raise damaged from None
    if unpacked is None or len(unpacked) != size:
        raise damaged
    return unpacked
