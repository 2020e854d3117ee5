"""Niantic's SPZ: a header, then one byte stream for each attribute.

Versions 1 to 3 gzip the whole file. Version 4 has an uncompressed header, a table of stream sizes, and one
zstd frame for each stream.
"""

import io
import math
import struct
import sys
import warnings
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from renderkit.errors import InputError
from renderkit.io import DEFAULT_SPZ_AXES
from renderkit.io.splats.blocks import BLOCK_ROWS, row_blocks, run_jobs
from renderkit.io.splats.data import SH_C0, Splats, clamp_sh_degree
from renderkit.io.splats.formats import GZIP_MAGIC, SPZ_MAGIC, ClipRange, Options
from renderkit.io.splats.gunzip import GZIP_WBITS, GzipReader, add_gzip_comment
from renderkit.io.splats.spz_extensions import Extensions
from renderkit.io.splats.spz_streams import (
    MIN_LOG_SCALE,
    Stream,
    encode_streams,
    flip_to_ply_axes,
    is_z_vertical,
    stream_layout,
)
from renderkit.io.writing import OutputPolicy, atomic_write
from renderkit.limits import MAX_SPZ_BYTES, check_count

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CLIP_RANGES = {
    "colors": ClipRange(0.5 - SH_C0 / 0.3, 0.5 + SH_C0 / 0.3, tolerance=0.004),
    "scales": ClipRange(math.exp(-10), math.exp(255 / 16 - 10), tolerance=1e-6),
    "harmonics": ClipRange(-1, 1, tolerance=0.03),
}

_HEADER = struct.Struct("<4sIIBBBB")
_VERSIONS, _FIRST_ZSTD_VERSION = range(1, 5), 4
_WRITTEN_VERSION = 3  # older viewers lack zstd, and version 2 can be 10 degrees off in a rotation
_MAX_FILE_SH_DEGREE = 4
_FLAG_ANTIALIASED, _FLAG_HAS_EXTENSIONS = 1, 2
_POSITION_BITS = 23  # plus a sign bit
_DEFAULT_FRACTIONAL_BITS, _MIN_FRACTIONAL_BITS = 12, 4
_MAX_FRACTIONAL_BITS = 30  # Niantic's reader shifts a 32-bit integer by them
# The position step is at most these fractions of the scene's width and of the splats' median sigma.
_STEP_PER_WIDTH, _STEP_PER_SIGMA = 2**-10, 2**-3
_ZSTD_HEADER_BYTES = 32
_MAX_EXTENSION_BYTES = 2**20
# The highest possible compression ratios, against which a header's count is checked before allocating. Two
# bits of gzip can stand for 258 bytes, and four bytes of zstd for 128 KiB.
_GZIP_MAX_RATIO, _ZSTD_MAX_RATIO = 1032, 2**15
_TOO_SHORT = "it holds less than its header says"


class _Readable(Protocol):
    """A file or a decompressor."""

    def read(self, size: int, /) -> bytes: ...


class _Header(NamedTuple):
    """The first 16 bytes of SPZ data. `num_streams` is used from version 4."""

    magic: bytes
    version: int
    num_points: int
    sh_degree: int
    fractional_bits: int
    flags: int
    num_streams: int


def read(path: Path, options: Options) -> Splats:
    """Reads any version, and converts to a PLY's axes. `options.spz_axes` overrides the file's own."""
    axes = options.spz_axes
    flip, records = flip_to_ply_axes(axes or DEFAULT_SPZ_AXES), b""
    with path.open("rb") as file:
        gzipped = file.peek().startswith(GZIP_MAGIC)
        source: _Readable = GzipReader(file) if gzipped else file
        try:
            header = _read_header(path, source)
            layout = stream_layout(header.version, header.sh_degree, header.fractional_bits, flip)
            sizes = [header.num_points * stream.width for stream in layout]
            _validate_decompressed_size(path, sum(sizes))
            max_ratio = _GZIP_MAX_RATIO if gzipped else 1
            if header.version >= _FIRST_ZSTD_VERSION and not gzipped:
                source, records = _open_zstd_streams(file, header, sizes)
                max_ratio = _ZSTD_MAX_RATIO
            if sum(sizes) > max_ratio * path.stat().st_size:
                raise EOFError(_TOO_SHORT)
            splats = Splats.empty(header.num_points, clamp_sh_degree(header.sh_degree, path))
            run_jobs(_decode_jobs(source, layout, splats))
            if gzipped or header.version < _FIRST_ZSTD_VERSION:
                records = source.read(_MAX_EXTENSION_BYTES)  # reads to the end, which verifies the checksum
        except (EOFError, zlib.error, zstd.ZstdError) as error:
            raise InputError(f"{path}: the SPZ file is truncated or damaged ({error})") from error
    extensions = Extensions.parse(path, records if header.flags & _FLAG_HAS_EXTENSIONS else b"")
    # The records may follow the streams, so the default flip has been applied, and must be undone.
    if not axes and extensions.axes != DEFAULT_SPZ_AXES:
        flip.apply(splats)
        flip_to_ply_axes(extensions.axes).apply(splats)
    up = (0.0, 0.0, 1.0) if is_z_vertical(axes or extensions.axes) else splats.up
    return replace(splats, antialiased=bool(header.flags & _FLAG_ANTIALIASED), blur=extensions.blur, up=up)


def _read_exact(source: _Readable, size: int) -> bytes:
    if len(data := source.read(size)) < size:
        raise EOFError(_TOO_SHORT)
    return data


def _read_header(path: Path, source: _Readable) -> _Header:
    if (magic := source.read(len(SPZ_MAGIC))) != SPZ_MAGIC:
        hint = "; unpack it with gunzip" if isinstance(source, GzipReader) and magic else ""
        raise InputError(f"{path}: is not an SPZ file, whose data begins with {SPZ_MAGIC.decode()!r}{hint}")
    header = _Header(*_HEADER.unpack(magic + _read_exact(source, _HEADER.size - len(magic))))
    if header.version not in _VERSIONS:
        raise InputError(
            f"{path}: has SPZ version {header.version}, and this renderkit reads 1 to {_VERSIONS[-1]}"
        )
    if header.sh_degree > _MAX_FILE_SH_DEGREE:
        raise InputError(
            f"{path}: the SPZ header is damaged; it gives spherical harmonics of degree {header.sh_degree}"
        )
    check_count(header.num_points, path)
    if unknown := header.flags & ~(_FLAG_ANTIALIASED | _FLAG_HAS_EXTENSIONS):
        warnings.warn(f"{path}: ignored the unknown SPZ flags 0x{unknown:02X}", stacklevel=2)
    return header


def _validate_decompressed_size(path: Path, size: int) -> None:
    if size > MAX_SPZ_BYTES:
        raise InputError(
            f"{path}: is {size:,} bytes unpacked, and the limit for SPZ is {MAX_SPZ_BYTES >> 30} GiB"
        )


def _open_zstd_streams(file: io.BufferedReader, header: _Header, sizes: list[int]) -> tuple[_Readable, bytes]:
    """A reader of version 4's zstd frames as one stream, and the extension records before their table."""
    table_start = int.from_bytes(_read_exact(file, 4), "little")
    file.seek(_ZSTD_HEADER_BYTES)
    records = file.read(min(max(table_start - _ZSTD_HEADER_BYTES, 0), _MAX_EXTENSION_BYTES))
    file.seek(table_start)
    table = list(struct.iter_unpack("<QQ", _read_exact(file, 16 * header.num_streams)))
    if [size for _, size in table if size] != [size for size in sizes if size]:
        raise EOFError("its table of streams disagrees with its header")
    if file.tell() + sum(compressed_size for compressed_size, _ in table) > Path(file.name).stat().st_size:
        raise EOFError("it holds less than its table of streams says")
    return zstd.ZstdFile(file), records


def _decode_jobs(source: _Readable, layout: list[Stream], splats: Splats) -> Iterator[Callable[[], object]]:
    """Yields a decoding job for each block of each stream, so decompression overlaps decoding."""
    for stream in layout:
        for block in row_blocks(splats.count):
            out = splats.arrays()[stream.array][block]
            data = np.frombuffer(_read_exact(source, len(out) * stream.width), np.uint8)
            yield partial(stream.decode, data.reshape(len(out), -1), out)


def write(path: Path, splats: Splats, policy: OutputPolicy, options: Options) -> None:
    axes = options.spz_axes or DEFAULT_SPZ_AXES
    bits, flip = _choose_fractional_bits(path, splats), flip_to_ply_axes(axes)
    records = Extensions(axes, splats.blur).to_bytes()
    layout = stream_layout(_WRITTEN_VERSION, splats.degree, bits, flip)
    _validate_decompressed_size(path, splats.count * sum(stream.width for stream in layout))
    flags = _FLAG_ANTIALIASED * splats.antialiased | _FLAG_HAS_EXTENSIONS * bool(records)
    header = _Header(SPZ_MAGIC, _WRITTEN_VERSION, splats.count, splats.degree, bits, flags, 0)
    with np.errstate(over="ignore"):
        parts = [encode_streams(splats.select(block), bits, flip) for block in row_blocks(splats.count)]
    # These noisy bytes have few matches, so run-length encoding compresses as well as the default strategy,
    # and many times as fast.
    compressor = zlib.compressobj(wbits=GZIP_WBITS, memLevel=9, strategy=zlib.Z_RLE)
    with atomic_write(path, policy) as temporary, temporary.open("wb") as file:
        file.write(add_gzip_comment(compressor.compress(_HEADER.pack(*header)), policy.mark))
        for stream in zip(*parts, strict=True):
            file.writelines(compressor.compress(piece.tobytes()) for piece in stream)
        file.write(compressor.compress(records) + compressor.flush())


def _choose_fractional_bits(path: Path, splats: Splats) -> int:
    """The fixed-point positions' fractional bits: the ideal number, or fewer if a position would overflow."""
    max_coordinate, ideal = float(np.abs(splats.means).max(initial=0)), _ideal_fractional_bits(splats)
    for bits in range(ideal, _MIN_FRACTIONAL_BITS - 1, -1):
        if round(max_coordinate * 2**bits) < 2**_POSITION_BITS:
            if bits < ideal:
                warnings.warn(
                    f"{path}: positions reach {max_coordinate:g}, so SPZ keeps them in steps of 1/{2**bits}, "
                    f"not 1/{2**ideal}; crop the far splats for finer steps",
                    stacklevel=2,
                )
            return bits
    raise InputError(
        f"{path}: positions reach {max_coordinate:g}, and SPZ holds them below "
        f"{2 ** (_POSITION_BITS - _MIN_FRACTIONAL_BITS):,}; crop the far splats, or write a .ply"
    )


def _ideal_fractional_bits(splats: Splats) -> int:
    """The default number of fractional bits, or more if the quantisation would be visible.

    Needless bits are noise, which compresses badly.
    """
    if not (bounds := splats.bounds()):
        return _DEFAULT_FRACTIONAL_BITS
    width = max(high - low for low, high in zip(*bounds, strict=True))
    sigma = float(np.median(splats.scales[:: splats.count // BLOCK_ROWS + 1].max(1)))
    step = min(_STEP_PER_WIDTH * width or math.inf, _STEP_PER_SIGMA * max(sigma, math.exp(MIN_LOG_SCALE)))
    return min(max(math.ceil(-math.log2(step)), _DEFAULT_FRACTIONAL_BITS), _MAX_FRACTIONAL_BITS)
