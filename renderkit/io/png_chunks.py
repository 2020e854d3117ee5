"""The metadata of a PNG that its decoders drop: colour tags, and the count of an animation's frames."""

import os
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

from renderkit.io.color_tags import cicp_profile

SIGNATURE = b"\x89PNG"
MAX_CHUNK_BYTES = 2**26


class PngMetadata(NamedTuple):
    profile: bytes | None
    """Not checked: it may be damaged."""
    frames: int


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
        packed = chunks[b"iCCP"].partition(b"\0")[2][1:]
        try:
            profile = zlib.decompressobj().decompress(packed, MAX_CHUNK_BYTES)
        except zlib.error:
            profile = packed
    elif len(codes := chunks.get(b"cICP", b"")) >= 2:
        profile = cicp_profile(codes[0], codes[1], name)
    return PngMetadata(profile, int.from_bytes(chunks.get(b"acTL", b"\1")[:4]))
