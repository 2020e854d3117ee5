"""SuperSplat's compressed PLY: 16 bytes a splat, quantised within the bounds of its chunk of 256."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured, unstructured_to_structured
from numpy.typing import NDArray

from renderkit.errors import InputError
from renderkit.geometry.quaternions import normalize_quats
from renderkit.io.images.buffer import Floats
from renderkit.io.ply import Ply, Rows, open_ply, write_ply
from renderkit.io.splats.blocks import for_each_block
from renderkit.io.splats.data import MIN_SCALE, Splats, sh_rest_count
from renderkit.io.splats.formats import ClipRange, Options
from renderkit.io.splats.plain_ply import find_sh_columns, require_columns, sh_column_names, sh_layout
from renderkit.io.splats.ply_header import format_comments, parse_comments, warn_unread_properties
from renderkit.io.splats.quantization import (
    QUAT_BITS,
    Uint32Array,
    pack_bit_fields,
    round_to_uint8,
    smallest_three,
    unpack_bit_fields,
    unpack_quats,
)
from renderkit.io.writing import OutputPolicy

_CHUNK_SIZE = 256  # divides BLOCK_ROWS
_PACKED_COLUMNS = ["packed_position", "packed_rotation", "packed_scale", "packed_color"]
_POSITION_BOUNDS, _SCALE_BOUNDS, _COLOR_BOUNDS = (
    [f"{end}_{axis}" for end in ("min", "max") for axis in axes]
    for axes in ("xyz", ("scale_x", "scale_y", "scale_z"), "rgb")
)
_VECTOR_BITS, _COLOR_BITS = (11, 10, 11), (8, 8, 8, 8)
_QUAT_LUT = np.linspace(-math.sqrt(0.5), math.sqrt(0.5), 1024, dtype=np.float32)
_SH_STEP = 1 / 32  # a byte decodes to the centre of one of 256 bins from -4 to 4
_MIN_LOG_SCALE = -20  # so that one flat splat does not stretch its chunk's bounds

CLIP_RANGES = {"scales": ClipRange(math.exp(_MIN_LOG_SCALE), math.inf), "harmonics": ClipRange(-4, 4)}


def is_compressed(ply: Ply) -> bool:
    return "vertex" in ply.elements and _PACKED_COLUMNS[0] in ply.elements["vertex"].columns


def read(path: Path, options: Options) -> Splats:
    return decode_ply(open_ply(path))


def decode_ply(ply: Ply) -> Splats:
    """Reads and dequantises the splats of an open compressed PLY."""
    has_sh = "sh" in ply.elements and bool(ply.elements["sh"].columns)
    rows = ply.read("chunk", "vertex", *["sh"] * has_sh)
    _validate_counts(ply, rows)
    words = _stack_columns(ply, rows, "vertex", _PACKED_COLUMNS, np.uint32)
    position_bounds, scale_bounds = (
        _stack_columns(ply, rows, "chunk", names) for names in (_POSITION_BOUNDS, _SCALE_BOUNDS)
    )
    if _COLOR_BOUNDS[0] in ply.elements["chunk"].columns:
        color_bounds = _stack_columns(ply, rows, "chunk", _COLOR_BOUNDS)
    else:
        color_bounds = np.broadcast_to(np.array([0, 0, 0, 1, 1, 1], np.float32), position_bounds.shape)
    degree, names = sh_layout(ply.path, ply.elements["sh"]) if has_sh else (0, [])
    # One array for each colour channel. With the usual column order, each is a view of the file.
    channels = [
        _stack_columns(ply, rows, "sh", names[channel::3], np.uint8) for channel in range(3 if degree else 0)
    ]
    splats = Splats.empty(len(words), degree)

    def decode(block: slice) -> None:
        part, chunks = splats.select(block), _chunks_in(block)
        position, rotation, scale, color = np.ascontiguousarray(words[block].T)
        _dequantize(position, _VECTOR_BITS, position_bounds[chunks], part.means)
        _dequantize(scale, _VECTOR_BITS, scale_bounds[chunks], part.scales)
        _dequantize(color, _COLOR_BITS, color_bounds[chunks], part.colors)
        np.maximum(np.exp(part.scales), MIN_SCALE, out=part.scales)
        np.divide(color & 255, 255, out=part.opacities, dtype=np.float32)
        part.quats[:] = unpack_quats(rotation, _QUAT_LUT)
        for channel, codes in enumerate(channels):
            part.harmonics[..., channel] = codes[block]
        np.multiply(part.harmonics - 127.5, _SH_STEP, out=part.harmonics)

    for_each_block(splats.count, decode)
    known = {"chunk": _POSITION_BOUNDS + _SCALE_BOUNDS + _COLOR_BOUNDS, "vertex": _PACKED_COLUMNS}
    warn_unread_properties(ply, known | ({"sh": find_sh_columns(ply.elements["sh"])} if has_sh else {}))
    return parse_comments(ply).apply(splats)


def _chunks_in(block: slice) -> slice:
    return slice(block.start // _CHUNK_SIZE, math.ceil(block.stop / _CHUNK_SIZE))


def _validate_counts(ply: Ply, rows: dict[str, Rows]) -> None:
    count = len(rows["vertex"])
    for name, needed in {"chunk": math.ceil(count / _CHUNK_SIZE), "sh": count}.items():
        if name in rows and len(rows[name]) != needed:
            raise InputError(
                f"{ply.path}: has {len(rows[name]):,} {name!r} rows; {count:,} splats need {needed:,}"
            )


def _stack_columns(
    ply: Ply, rows: dict[str, Rows], element: str, names: list[str], dtype: type = np.float32
) -> NDArray[Any]:
    """The named columns of an element as one `(rows, len(names))` array."""
    require_columns(ply.path, ply.elements[element], names)
    for name in names:
        if not np.can_cast(found := rows[element].dtype[name], dtype, "same_kind"):
            raise InputError(
                f"{ply.path}: {name} is {found.name}; a compressed PLY has {dtype.__name__} there"
            )
    return structured_to_unstructured(rows[element][names], dtype)


def _dequantize(words: Uint32Array, widths: tuple[int, ...], chunk_bounds: Floats, out: Floats) -> None:
    """Decodes three bit fields into `out`. `chunk_bounds` has three minima and three maxima a chunk."""
    for axis, codes in enumerate(unpack_bit_fields(words, widths)[:3]):
        low, high = chunk_bounds[:, axis], chunk_bounds[:, 3 + axis]
        step = (high - low) / ((1 << widths[axis]) - 1)
        out[:, axis] = (
            codes.astype(np.float32) * step.repeat(_CHUNK_SIZE)[: len(out)]
            + low.repeat(_CHUNK_SIZE)[: len(out)]
        )


def write(path: Path, splats: Splats, policy: OutputPolicy, options: Options) -> None:
    write_ply(path, encode_elements(splats), format_comments(splats), policy)


def encode_elements(splats: Splats) -> dict[str, Rows]:
    """The PLY's elements, with the splats reordered so that each chunk is spatially compact."""
    order = _kd_tree_order(splats.means)
    chunk_bounds = np.empty((math.ceil(splats.count / _CHUNK_SIZE), 18), np.float32)
    words = np.empty((splats.count, len(_PACKED_COLUMNS)), np.uint32)
    sh = np.empty((splats.count, 3 * sh_rest_count(splats.degree)), np.uint8)

    def encode(block: slice) -> None:
        part, chunks = splats.select(order[block]), _chunks_in(block)
        log_scales = np.log(np.maximum(part.scales, math.exp(_MIN_LOG_SCALE)))
        (position, scale, color), bounds = zip(
            *map(_normalize_by_chunk, (part.means, log_scales, part.colors)), strict=True
        )
        largest, others = smallest_three(normalize_quats(part.quats))
        chunk_bounds[chunks] = np.hstack(bounds)
        words[block, 0] = _quantize(position, _VECTOR_BITS)
        words[block, 1] = _quantize(np.hstack([largest / 3, others / math.sqrt(2) + 0.5]), QUAT_BITS)
        words[block, 2] = _quantize(scale, _VECTOR_BITS)
        words[block, 3] = _quantize(np.column_stack([color, part.opacities]), _COLOR_BITS)
        sh[block] = round_to_uint8(part.harmonics / _SH_STEP + 127.5).swapaxes(1, 2).reshape(part.count, -1)

    for_each_block(splats.count, encode)
    elements = {
        "chunk": unstructured_to_structured(
            chunk_bounds, names=_POSITION_BOUNDS + _SCALE_BOUNDS + _COLOR_BOUNDS
        ),
        "vertex": unstructured_to_structured(words, names=_PACKED_COLUMNS),
    }
    if splats.degree:
        elements["sh"] = unstructured_to_structured(sh, names=sh_column_names(sh_rest_count(splats.degree)))
    return elements


def _kd_tree_order(means: Floats) -> NDArray[np.intp]:
    """A permutation that makes each chunk a leaf of a k-d tree, so that far outliers affect few chunks.

    Each split is near the median of the longest axis, at a multiple of the chunk size.
    """
    order, axes = np.arange(len(means)), np.ascontiguousarray(means.T, np.float64)
    parts = [order]
    while parts:
        if len(part := parts.pop()) > _CHUNK_SIZE:
            points, middle = axes.take(part, 1), math.ceil(len(part) / _CHUNK_SIZE) // 2 * _CHUNK_SIZE
            part[:] = part[points[np.ptp(points, 1).argmax()].argpartition(middle)]
            parts += [part[:middle], part[middle:]]
    return order


def _normalize_by_chunk(values: Floats) -> tuple[NDArray[np.float64], Floats]:
    """The values mapped to 0..1 within the bounds of their chunk, and those bounds."""
    starts = np.arange(0, len(values), _CHUNK_SIZE)
    chunk_bounds = np.hstack([np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)])
    low, high = np.hsplit(chunk_bounds.astype(np.float64).repeat(_CHUNK_SIZE, 0)[: len(values)], 2)
    return (values - low) / np.where(high > low, high - low, 1), chunk_bounds


def _quantize(normalized: NDArray[np.floating], widths: tuple[int, ...]) -> Uint32Array:
    """Quantises columns of values from 0 to 1, and packs each row into a uint32."""
    return pack_bit_fields(np.rint(normalized.clip(0, 1) * ((1 << np.array(widths)) - 1)), widths)
