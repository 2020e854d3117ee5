"""The mark by which renderkit recognises a file that it wrote, such as `renderkit render 5d1c09af`.

A writer puts `blank_mark` in the file's metadata, and `seal_mark` fills in a CRC-32 of the finished file.
So a file that was edited afterwards is not recognised, even if the editor kept its metadata.
"""

import os
import zlib
from pathlib import Path
from typing import BinaryIO

_DIGITS = 8
# The CRC-32 leaves out the digits and the four bytes after them, where a PNG has its chunk's own CRC.
_SKIPPED_BYTES = _DIGITS + 4
# Every format that we write has its metadata within this many bytes of one end.
_SEARCH_BYTES = 8 << 20
_PNG_SIGNATURE, _PNG_TEXT = b"\x89PNG", b"tEXt"


def blank_mark(kind: str) -> str:
    """The mark with a checksum of zeros, which a writer must store uncompressed, in ASCII."""
    return _prefix(kind) + "0" * _DIGITS


def seal_mark(path: Path, kind: str) -> None:
    """Fills in the checksum of a finished file's blank mark."""
    with path.open("r+b") as file:
        offset = _find_digits(file, kind)
        assert offset is not None, "the writer left out the mark"
        patch = _checksum(file, offset)
        file.seek(0)
        if file.read(len(_PNG_SIGNATURE)) == _PNG_SIGNATURE:
            before = file.read(offset - len(_PNG_SIGNATURE))
            patch += zlib.crc32(before[before.rindex(_PNG_TEXT) :] + patch).to_bytes(4)
        file.seek(offset)
        file.write(patch)


def has_mark(path: Path, kind: str) -> bool:
    """Whether renderkit wrote the file as this kind of output, and nothing has changed it since."""
    with path.open("rb") as file:
        if (offset := _find_digits(file, kind)) is None:
            return False
        file.seek(offset)
        return file.read(_DIGITS) == _checksum(file, offset)


def _prefix(kind: str) -> str:
    return f"renderkit {kind} "


def _find_digits(file: BinaryIO, kind: str) -> int | None:
    """The offset of the mark's checksum; None if the file has no mark of this kind."""
    prefix, size = _prefix(kind).encode(), file.seek(0, os.SEEK_END)
    for start in (0, max(size - _SEARCH_BYTES, 0)):
        file.seek(start)
        if (found := file.read(_SEARCH_BYTES).find(prefix)) >= 0:
            return start + found + len(prefix)
    return None


def _checksum(file: BinaryIO, digits_offset: int) -> bytes:
    """The file's CRC-32 without the mark's digits, in hexadecimal."""
    checksum, size = 0, file.seek(0, os.SEEK_END)
    for start, end in ((0, digits_offset), (digits_offset + _SKIPPED_BYTES, size)):
        file.seek(start)
        for offset in range(start, end, _SEARCH_BYTES):
            checksum = zlib.crc32(file.read(min(_SEARCH_BYTES, end - offset)), checksum)
    return b"%08x" % checksum
