"""The container of a .g2d file: its header, its slices of coded Gaussians and its checksum.

docs/g2d-format.md specifies it. primitives/gaussians2d/codec.py codes the slices.
"""

import math
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from renderkit.errors import InputError
from renderkit.io.files import require_file
from renderkit.limits import MAX_G2D_BYTES, MAX_PROFILE_BYTES, check_bytes, check_count, check_image_size

SUFFIX = ".g2d"
MAGIC, VERSION = b"\x89G2D", 1
MAX_CELL = 255
BASIS_ONE = 127
"""What stands for 1 in the basis."""

# Magic, version, channels, flags, cell, width, height, slice rows, step, peak and the profile's length.
_FIXED = struct.Struct("<4s4B3H2fI")
_SLICE, _CHECKSUM = struct.Struct("<2I"), struct.Struct("<I")
_EMISSIVE = 1
# A slice takes at least a byte for this many Gaussians, and a file has at most this many cells for each.
_GAUSSIANS_PER_BYTE, _CELLS_PER_GAUSSIAN, _SPARE_CELLS = 8, 64, 2**17
# The range of the step and of the peak, within which no colour overflows.
_STEP_RANGE, _PEAK_RANGE = (1e-12, 1e6), (1e-30, 1e13)


@dataclass(frozen=True)
class G2dHeader:
    """What a file says of its image, and of the lattice that its Gaussians lie on."""

    size: tuple[int, int]
    basis: NDArray[np.int8]
    """`(C, C)`: the colour, and then any alpha, that a unit of each coded channel adds."""
    offset: NDArray[np.float16]
    """`(C,)`: the flat colour that the Gaussians add to."""
    peak: float
    """A factor on all colours, but not on alpha."""
    step: float
    """The quantisation step of the amplitudes."""
    cell: int
    """The side, in pixels, of the cells that the Gaussians are sorted into."""
    profile: bytes | None = None
    emissive: bool = False

    @property
    def channels(self) -> int:
        return len(self.basis)

    @property
    def has_alpha(self) -> bool:
        return self.channels % 2 == 0

    @property
    def grid(self) -> tuple[int, int]:
        """The columns and the rows of cells."""
        return math.ceil(self.size[0] / self.cell), math.ceil(self.size[1] / self.cell)


@dataclass(frozen=True)
class G2dFile:
    """A header and its slices. A slice is a band of cells that decodes by itself."""

    header: G2dHeader
    slice_rows: int
    counts: list[int]
    """The Gaussians in each slice."""
    slices: list[bytes]

    def to_bytes(self) -> bytes:
        header = self.header
        profile = zlib.compress(header.profile, 9) if header.profile else b""
        fixed = _FIXED.pack(
            MAGIC, VERSION, header.channels, _EMISSIVE * header.emissive, header.cell, *header.size,
            self.slice_rows, header.step, header.peak, len(profile),
        )  # fmt: skip
        table = map(_SLICE.pack, self.counts, map(len, self.slices))
        colors = header.basis.tobytes(), header.offset.astype("<f2").tobytes()
        body = b"".join([fixed, *colors, *table, profile, *self.slices])
        return body + _CHECKSUM.pack(zlib.crc32(body))


def is_g2d(path: Path) -> bool:
    return path.suffix.lower() == SUFFIX


def max_cells(count: int) -> int:
    """The most cells in a file of this many Gaussians. An empty cell takes time, and almost no bytes."""
    return _CELLS_PER_GAUSSIAN * count + _SPARE_CELLS


def read_g2d(path: Path) -> G2dFile:
    require_file(path)
    check_bytes(path.stat().st_size, MAX_G2D_BYTES, path)
    with path.open("rb") as file:
        _check_start(file.read(len(MAGIC) + 1), path)
    return parse_g2d(path.read_bytes(), path)


def parse_g2d(data: bytes, source: object) -> G2dFile:
    """Checks the checksum, and every claim of the header against the limits and the file's length."""
    _check_start(data, source)
    body = memoryview(data)[: -_CHECKSUM.size]
    if len(body) < _FIXED.size or _CHECKSUM.pack(zlib.crc32(body)) != data[len(body) :]:
        raise InputError(f"{source}: is cut short or damaged, as its checksum does not match")
    position = 0

    def take(length: int) -> bytes:
        nonlocal position
        require(length <= len(body) - position, "it is shorter than its header says")
        position += length
        return bytes(body[position - length : position])

    def require(condition: object, problem: str) -> None:
        if not condition:
            raise damaged(source, problem)

    fixed = _FIXED.unpack(take(_FIXED.size))
    channels, flags, cell, width, height, slice_rows, step, peak, profile_length = fixed[2:]
    check_image_size(width, height, source)
    require(1 <= channels <= 4 and flags <= _EMISSIVE, "its channels or its flags are unknown")
    require(cell and slice_rows, "its cells or its slices have no size")
    basis = np.frombuffer(take(channels**2), np.int8).reshape(channels, channels)
    offset = np.frombuffer(take(2 * channels), "<f2")
    in_range = _STEP_RANGE[0] <= step <= _STEP_RANGE[1] and _PEAK_RANGE[0] <= peak <= _PEAK_RANGE[1]
    require(in_range and np.isfinite(offset).all(), "its step, peak or offset is out of range")
    table = [*_SLICE.iter_unpack(take(_SLICE.size * math.ceil(height / (cell * slice_rows))))]
    counts = [count for count, _ in table]
    check_count(sum(counts), source)
    too_many = "it claims more {} than its bytes can hold"
    require(all(count <= _GAUSSIANS_PER_BYTE * size for count, size in table), too_many.format("Gaussians"))
    profile = _inflate_profile(take(profile_length), source) if profile_length else None
    header = G2dHeader((width, height), basis, offset, peak, step, cell, profile, bool(flags))
    require(math.prod(header.grid) <= max_cells(sum(counts)), too_many.format("cells"))
    slices = [take(length) for _, length in table]
    require(position == len(body), "it is longer than its header says")
    return G2dFile(header, slice_rows, counts, slices)


def damaged(source: object, problem: str) -> InputError:
    return InputError(f"{source}: is not a valid {SUFFIX} file: {problem}")


def _check_start(start: bytes, source: object) -> None:
    if not start or not MAGIC.startswith(start[: len(MAGIC)]):
        raise InputError(f"{source}: is not a {SUFFIX} file, which `renderkit fit --bpp` writes")
    if len(start) > len(MAGIC) and (version := start[len(MAGIC)]) != VERSION:
        advice = "upgrade renderkit" if version > VERSION else "it is damaged"
        problem = f"has format version {version}, and this renderkit reads {VERSION}"
        raise InputError(f"{source}: {problem}; {advice}")


def _inflate_profile(compressed: bytes, source: object) -> bytes:
    inflater = zlib.decompressobj()
    try:
        profile = inflater.decompress(compressed, MAX_PROFILE_BYTES)
    except zlib.error as error:
        raise damaged(source, "its colour profile does not decompress") from error
    if not inflater.eof:
        raise damaged(source, f"its colour profile is cut short, or over {MAX_PROFILE_BYTES:,} bytes")
    return profile
