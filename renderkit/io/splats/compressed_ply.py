"""SuperSplat's compressed PLY: 16 bytes a splat, quantised within the bounds of its chunk of 256."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured, unstructured_to_structured
from numpy.typing import NDArray

from renderkit.errors import InputError
from renderkit.geometry.quaternions import normalize_quats
from renderkit.io.picture import Floats
from renderkit.io.ply import Ply, Rows, open_ply, write_ply
from renderkit.io.splats.blocks import for_blocks
from renderkit.io.splats.formats import ClipRange, Options
from renderkit.io.splats.model import MIN_SCALE, Splats, coefficients
from renderkit.io.splats.packing import (
    QUAT_FIELDS,
    Words,
    join_bits,
    smallest_three,
    split_bits,
    to_bytes,
    unpack_quats,
)
from renderkit.io.splats.plain_ply import harmonic_columns, harmonic_names, require_columns, stored_harmonics
from renderkit.io.splats.ply_header import comments_for, read_settings, warn_of_unread
from renderkit.io.writing import OutputPolicy

_CHUNK = 256  # divides BLOCK_ROWS
_PACKED = ["packed_position", "packed_rotation", "packed_scale", "packed_color"]
_POSITION_RANGE, _SCALE_RANGE, _COLOR_RANGE = (
    [f"{end}_{axis}" for end in ("min", "max") for axis in axes]
    for axes in ("xyz", ("scale_x", "scale_y", "scale_z"), "rgb")
)
_VECTOR_FIELDS, _COLOR_FIELDS = (11, 10, 11), (8, 8, 8, 8)
_QUAT_VALUES = np.linspace(-math.sqrt(0.5), math.sqrt(0.5), 1024, dtype=np.float32)
_HARMONIC_STEP = 1 / 32  # a byte decodes to the centre of one of 256 bins from -4 to 4
_LEAST_LOG_SCALE = -20  # so that one flat splat does not stretch its chunk's bounds

CLIP_RANGES = {"scales": ClipRange(math.exp(_LEAST_LOG_SCALE), math.inf), "harmonics": ClipRange(-4, 4)}


def is_compressed(ply: Ply) -> bool:
    return "vertex" in ply.elements and _PACKED[0] in ply.elements["vertex"].columns


def read_file(path: Path, options: Options) -> Splats:
    return read(open_ply(path))


def read(ply: Ply) -> Splats:
    """Reads and dequantises the splats of an open compressed PLY."""
    has_harmonics = "sh" in ply.elements and bool(ply.elements["sh"].columns)
    rows = ply.read("chunk", "vertex", *["sh"] * has_harmonics)
    _check_counts(ply, rows)
    words = _table(ply, rows, "vertex", _PACKED, np.uint32)
    positions, scales = (_table(ply, rows, "chunk", names) for names in (_POSITION_RANGE, _SCALE_RANGE))
    if _COLOR_RANGE[0] in ply.elements["chunk"].columns:
        colors = _table(ply, rows, "chunk", _COLOR_RANGE)
    else:
        colors = np.broadcast_to(np.array([0, 0, 0, 1, 1, 1], np.float32), positions.shape)
    degree, names = harmonic_columns(ply.path, ply.elements["sh"]) if has_harmonics else (0, [])
    # One array for each colour channel. With the usual column order, each is a view of the file.
    channels = [_table(ply, rows, "sh", names[channel::3], np.uint8) for channel in range(3 if degree else 0)]
    splats = Splats.empty(len(words), degree)

    def decode(block: slice) -> None:
        part, chunks = splats.select(block), slice(block.start // _CHUNK, math.ceil(block.stop / _CHUNK))
        position, rotation, scale, color = np.ascontiguousarray(words[block].T)
        _unpack(position, _VECTOR_FIELDS, positions[chunks], part.means)
        _unpack(scale, _VECTOR_FIELDS, scales[chunks], part.scales)
        _unpack(color, _COLOR_FIELDS, colors[chunks], part.colors)
        np.maximum(np.exp(part.scales), MIN_SCALE, out=part.scales)
        np.divide(color & 255, 255, out=part.opacities, dtype=np.float32)
        part.quats[:] = unpack_quats(rotation, _QUAT_VALUES)
        for channel, codes in enumerate(channels):
            part.harmonics[..., channel] = codes[block]
        np.multiply(part.harmonics - 127.5, _HARMONIC_STEP, out=part.harmonics)

    for_blocks(splats.count, decode)
    known = {"chunk": _POSITION_RANGE + _SCALE_RANGE + _COLOR_RANGE, "vertex": _PACKED}
    warn_of_unread(ply, known | ({"sh": stored_harmonics(ply.elements["sh"])} if has_harmonics else {}))
    return read_settings(ply).applied_to(splats)


def _check_counts(ply: Ply, rows: dict[str, Rows]) -> None:
    count = len(rows["vertex"])
    for name, needed in {"chunk": math.ceil(count / _CHUNK), "sh": count}.items():
        if name in rows and len(rows[name]) != needed:
            raise InputError(
                f"{ply.path}: has {len(rows[name]):,} {name!r} rows; {count:,} splats need {needed:,}"
            )


def _table(
    ply: Ply, rows: dict[str, Rows], element: str, names: list[str], kind: type = np.float32
) -> NDArray[Any]:
    """The named columns of an element as one `(rows, len(names))` array."""
    require_columns(ply.path, ply.elements[element], names)
    for name in names:
        if not np.can_cast(found := rows[element].dtype[name], kind, "same_kind"):
            raise InputError(
                f"{ply.path}: {name} is {found.name}; a compressed PLY has {kind.__name__} there"
            )
    return structured_to_unstructured(rows[element][names], kind)


def _unpack(words: Words, widths: tuple[int, ...], ranges: Floats, out: Floats) -> None:
    """Decodes three bit fields into `out`. `chunk_bounds` has three minima and three maxima a chunk."""
    for axis, codes in enumerate(split_bits(words, widths)[:3]):
        low, high = ranges[:, axis], ranges[:, 3 + axis]
        step = (high - low) / ((1 << widths[axis]) - 1)
        out[:, axis] = (
            codes.astype(np.float32) * step.repeat(_CHUNK)[: len(out)] + low.repeat(_CHUNK)[: len(out)]
        )


def write(path: Path, splats: Splats, policy: OutputPolicy, options: Options) -> None:
    """Writes the splats reordered, so that each chunk is spatially compact."""
    order = _neighbour_order(splats.means)
    ranges = np.empty((math.ceil(splats.count / _CHUNK), 18), np.float32)
    words = np.empty((splats.count, len(_PACKED)), np.uint32)
    harmonics = np.empty((splats.count, 3 * coefficients(splats.degree)), np.uint8)

    def encode(block: slice) -> None:
        part, chunks = (
            splats.select(order[block]),
            slice(block.start // _CHUNK, math.ceil(block.stop / _CHUNK)),
        )
        log_scales = np.log(np.maximum(part.scales, math.exp(_LEAST_LOG_SCALE)))
        (position, scale, color), bounds = zip(
            *map(_fractions, (part.means, log_scales, part.colors)), strict=True
        )
        largest, others = smallest_three(normalize_quats(part.quats))
        ranges[chunks] = np.hstack(bounds)
        words[block, 0] = _pack(position, _VECTOR_FIELDS)
        words[block, 1] = _pack(np.hstack([largest / 3, others / math.sqrt(2) + 0.5]), QUAT_FIELDS)
        words[block, 2] = _pack(scale, _VECTOR_FIELDS)
        words[block, 3] = _pack(np.column_stack([color, part.opacities]), _COLOR_FIELDS)
        harmonics[block] = (
            to_bytes(part.harmonics / _HARMONIC_STEP + 127.5).swapaxes(1, 2).reshape(part.count, -1)
        )

    for_blocks(splats.count, encode)
    elements = {
        "chunk": unstructured_to_structured(ranges, names=_POSITION_RANGE + _SCALE_RANGE + _COLOR_RANGE),
        "vertex": unstructured_to_structured(words, names=_PACKED),
    }
    if splats.degree:
        elements["sh"] = unstructured_to_structured(
            harmonics, names=harmonic_names(coefficients(splats.degree))
        )
    write_ply(path, elements, comments_for(splats), policy)


def _neighbour_order(means: Floats) -> NDArray[np.intp]:
    """A permutation that makes each chunk a leaf of a k-d tree, so that far outliers affect few chunks.

    Each split is near the median of the longest axis, at a multiple of the chunk size.
    """
    order, axes = np.arange(len(means)), np.ascontiguousarray(means.T, np.float64)
    parts = [order]
    while parts:
        if len(part := parts.pop()) > _CHUNK:
            points, middle = axes.take(part, 1), math.ceil(len(part) / _CHUNK) // 2 * _CHUNK
            part[:] = part[points[np.ptp(points, 1).argmax()].argpartition(middle)]
            parts += [part[:middle], part[middle:]]
    return order


def _fractions(values: Floats) -> tuple[NDArray[np.float64], Floats]:
    """The values mapped to 0..1 within the bounds of their chunk, and those bounds."""
    starts = np.arange(0, len(values), _CHUNK)
    bounds = np.hstack([np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)])
    low, high = np.hsplit(bounds.astype(np.float64).repeat(_CHUNK, 0)[: len(values)], 2)
    return (values - low) / np.where(high > low, high - low, 1), bounds


def _pack(fractions: NDArray[np.floating], widths: tuple[int, ...]) -> Words:
    """Quantises columns of values from 0 to 1, and packs each row into a uint32."""
    return join_bits(np.rint(fractions.clip(0, 1) * ((1 << np.array(widths)) - 1)), widths)
