"""LAS and LAZ, through laspy and lazrs. Both trust a file's counts, so those are checked first."""

import struct
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from renderkit.errors import InputError, MachineError, describe_first_bytes
from renderkit.extras import import_optional
from renderkit.io.clouds.columns import COLORS, NORMALS, POSITIONS, Columns, from_columns, match_columns
from renderkit.io.clouds.data import Cloud
from renderkit.limits import check_count

_MAGIC = b"LASF"
_HEADER_PREFIX = struct.Struct("<96xII")  # the offset to the point data, and the number of VLRs before it
_VLR_HEADER_BYTES = 54
_BATCH_BYTES = 2**26
_CHUNKED_COMPRESSORS = (2, 3)  # LASzip's compressors: pointwise chunked, and layered chunked
_LAYER_COUNTS = {6: 9, 7: 10, 8: 11, 9: 10, 10: 12}  # by point format; each extra byte adds one


def read(path: Path) -> Cloud:
    laspy, size = import_optional("laspy", f"{path}: LAS or LAZ"), path.stat().st_size
    with path.open("rb") as file:
        _validate_header(path, file.read(_HEADER_PREFIX.size), size)
        file.seek(0)
        try:
            reader = laspy.open(file, closefd=False, read_evlrs=False)
            columns, ignored = _read_columns(path, reader, file, size)
        except (InputError, MachineError, MemoryError, KeyboardInterrupt):
            raise
        except BaseException as error:  # a panic in lazrs is no `Exception`
            raise InputError(f"{path}: is damaged or truncated ({type(error).__name__}: {error})") from None
    cloud = from_columns(path, columns)
    has_colors = cloud.colors is not None and cloud.colors.any()
    crs_records = sum(record.user_id == "LASF_Projection" for record in reader.header.vlrs)
    return replace(
        cloud,
        colors=cloud.colors if has_colors else None,
        up="z",
        ignored_columns=ignored,
        ignored_elements={"coordinate system record": crs_records} if crs_records else {},
    )


def _validate_header(path: Path, head: bytes, size: int) -> None:
    if not head.startswith(_MAGIC):
        raise InputError(
            f"{path}: is not a LAS or LAZ file, which begins with 'LASF'; it {describe_first_bytes(head)}"
        )
    offset, vlr_count = _HEADER_PREFIX.unpack(head.ljust(_HEADER_PREFIX.size, b"\xff"))
    if not vlr_count * _VLR_HEADER_BYTES <= offset <= size:
        raise InputError(f"{path}: is damaged or truncated; it ends before its points begin")


def _read_columns(path: Path, reader: Any, file: BinaryIO, size: int) -> tuple[Columns, tuple[str, ...]]:
    """The columns that a cloud uses, and the names of the others, except those that are all zeros."""
    header = reader.header
    count, point_bytes = header.point_count, header.point_format.size
    check_count(count, path)
    if header.are_points_compressed and count:
        chunks = _read_chunk_counts(path, header, file, size)
        if max(chunks, default=0) * point_bytes > _BATCH_BYTES:  # the parallel reader holds whole chunks
            reader.laz_backend = import_optional("laspy", f"{path}: LAZ").LazBackend.Lazrs
        capacity = sum(chunks)
    else:
        capacity = (size - header.offset_to_point_data) // point_bytes
    if capacity < count:
        raise InputError(f"{path}: is truncated; it ends within the {count:,} points of its header")
    dimensions = list(header.point_format.dimension_names)
    names = {
        canonical: dimensions[index]
        for canonical, index in match_columns(dimensions).items()
        if canonical in (*COLORS, *NORMALS)
    }
    parts: dict[str, list[NDArray[Any]]] = {name: [] for name in (*POSITIONS, *names)}
    others = [name for name in dimensions if name not in ("X", "Y", "Z", *names.values())]
    nonzero: set[str] = set()
    for _ in range(0, max(count, 1), step := _BATCH_BYTES // point_bytes):
        points = reader.read_points(step)
        with np.errstate(all="ignore"):
            for axis, scale, offset in zip(POSITIONS, header.scales, header.offsets, strict=True):
                # 0.01 is inexact and 100 is not, so dividing gives the decimals that the writer meant.
                parts[axis].append(points[axis.upper()] / (1 / scale) + offset)
        for canonical, name in names.items():
            parts[canonical].append(np.array(points[name]).reshape(len(points)))
        nonzero |= {name for name in others if name not in nonzero and np.asarray(points[name]).any()}
    columns = {name: np.concatenate(parts.pop(name)) for name in list(parts)}
    return columns, tuple(name for name in others if name in nonzero)


def _read_chunk_counts(path: Path, header: Any, file: BinaryIO, size: int) -> list[int]:
    """Validates a LAZ's chunk table, and returns the maximum number of points in each chunk.

    lazrs allocates whatever the file declares, and aborts the process if that fails.
    """

    def unpack_at(offset: int, layout: str) -> tuple[int, ...]:
        file.seek(offset)
        return struct.unpack(layout, file.read(struct.calcsize(layout)))

    lazrs = import_optional("lazrs", f"{path}: LAZ")
    start, point_bytes = header.offset_to_point_data, header.point_format.size
    vlr_data = header.vlrs.get("LasZipVlr")[0].record_data
    if vlr_data[0] not in _CHUNKED_COMPRESSORS:
        raise InputError(
            f"{path}: is damaged, or an early LAZ without chunks; `laszip` can turn that into LAS"
        )
    vlr = lazrs.LazVlr(vlr_data)
    if (table_offset := unpack_at(start, "<q")[0]) == -1:  # a writer that cannot seek appends the offset
        table_offset = unpack_at(size - 8, "<q")[0]
    if not start < table_offset <= size - 8:
        return []
    if vlr.item_size() != point_bytes or unpack_at(table_offset + 4, "<I")[0] > size // point_bytes:
        raise ValueError("its compression record or its number of chunks is wrong")
    file.seek(start)
    chunks = lazrs.read_chunk_table(file, vlr)
    points, lengths = [count for count, _ in chunks], [length for _, length in chunks]
    if sum(lengths) > size:
        raise ValueError("its chunks are longer than the file")
    if header.point_format.id in _LAYER_COUNTS:
        # A chunk begins with one whole point, its count and the length of each layer.
        layers = f"<{_LAYER_COUNTS[header.point_format.id] + header.point_format.num_extra_bytes}I"
        for begin, length in zip(accumulate(lengths, initial=start + 8), lengths, strict=False):
            if length and sum(unpack_at(begin + point_bytes + 4, layers)) > length:
                raise ValueError("a chunk's layers are longer than the chunk")
    file.seek(start)
    return points
