"""A PNG's colour tags, bit depth and frame count, from its chunks.

No decoder gives them all. imageio and Pillow hide cICP and the bit depth, OpenImageIO hides APNG's frames,
and each drops a damaged profile in silence.
"""

import os
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

from renderkit.io.images.color_tags import cicp_profile

MAX_CHUNK_BYTES = 2**26

_BIT_DEPTH_OFFSET = 24


class PngMetadata(NamedTuple):
    """What the chunks before a PNG's image data say."""

    profile: bytes | None
    """The ICC profile, which may be damaged."""
    frames: int


def read_png_bit_depth(path: Path) -> int:
    """The bits of a sample, from IHDR; 0 if the file ends before that."""
    with path.open("rb") as file:
        file.seek(_BIT_DEPTH_OFFSET)
        return int.from_bytes(file.read(1))


def read_png_metadata(path: Path, name: object) -> PngMetadata:
    """Reads the chunks before the image data. A warning about them begins with `name`."""
    chunks: dict[bytes, bytes] = {}
    with path.open("rb") as file:
        file.seek(8)
        while len(header := file.read(8)) == 8:
            length, kind = struct.unpack(">I4s", header)
            if kind == b"IDAT" or length > MAX_CHUNK_BYTES:
                break
            if kind in (b"iCCP", b"cICP", b"acTL"):
                chunks[kind], length = file.read(length), 0
            file.seek(length + 4, os.SEEK_CUR)
    profile = None
    if b"iCCP" in chunks:
        compressed = chunks[b"iCCP"].partition(b"\0")[2][1:]
        try:
            profile = zlib.decompressobj().decompress(compressed, MAX_CHUNK_BYTES)
        except zlib.error:
            profile = compressed
    elif len(codes := chunks.get(b"cICP", b"")) >= 2:
        profile = cicp_profile(codes[0], codes[1], name)
    return PngMetadata(profile, int.from_bytes(chunks.get(b"acTL", b"\1")[:4]))
