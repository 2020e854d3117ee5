"""Writing 8-bit PNGs on all the cores. Pillow uses one, and spends half its time in choosing filters."""

import struct
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from renderkit.io.threads import in_bands

SIGNATURE = b"\x89PNG\r\n\x1a\n"

_COLOR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}  # by the number of channels
_UP_FILTER = 2
_FASTEST_LEVEL, _ZLIB_HEADER = 1, b"\x78\x01"


def write_png(path: Path, levels: NDArray[np.unsignedinteger]) -> None:
    """Takes `(H, W, C)` bytes. Bands are deflated apart and end on a byte, so they form one stream."""
    height, width, channels = levels.shape
    rows = levels.reshape(height, -1)
    lines = np.empty((height, 1 + width * channels), np.uint8)
    lines[:, 0], lines[0, 1:] = _UP_FILTER, rows[0]

    def deflated(band: slice) -> bytes:
        first, end = max(band.start, 1), band.stop
        np.subtract(rows[first:end], rows[first - 1 : end - 1], out=lines[first:end, 1:])
        deflater = zlib.compressobj(_FASTEST_LEVEL, wbits=-zlib.MAX_WBITS)
        data = deflater.compress(lines[band].data)
        return _chunk(b"IDAT", data + deflater.flush(zlib.Z_FINISH if end == height else zlib.Z_SYNC_FLUSH))

    header = _chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, _COLOR_TYPES[channels], 0, 0, 0))
    bands = in_bands(deflated, lines.shape)
    checksum = _chunk(b"IDAT", struct.pack(">I", zlib.adler32(lines.data)))
    with path.open("wb") as file:
        file.writelines([SIGNATURE, header, _chunk(b"IDAT", _ZLIB_HEADER), *bands, checksum, _chunk(b"IEND")])


def _chunk(kind: bytes, data: bytes = b"") -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(data, zlib.crc32(kind)))
