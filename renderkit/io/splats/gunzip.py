"""The gzip container of SPZ: streaming decompression, and the header's comment."""

import io
import zlib

GZIP_WBITS = 16 + zlib.MAX_WBITS
"""zlib's `wbits` for a stream with gzip's header and checksum."""

_READ_BYTES = 2**19
# RFC 1952: the length of the header's fixed part, the offset of its flags, and the flag of a comment.
_HEADER_BYTES, _FLAGS_OFFSET, _FCOMMENT = 10, 3, 0x10


def add_gzip_comment(start: bytes, comment: str | None) -> bytes:
    """The start of a gzip stream as zlib writes it, with any comment added to its header."""
    if not comment:
        return start
    header = bytearray(start[:_HEADER_BYTES])
    header[_FLAGS_OFFSET] |= _FCOMMENT
    return bytes(header) + comment.encode("ascii") + b"\0" + start[_HEADER_BYTES:]


class GzipReader:
    """A gzip reader that gives zlib 512 KiB of input a call, where `gzip.GzipFile` gives it 8 KiB.

    Every call must take the GIL back from the threads that are decoding. `read_splats` on an SPZ of a million
    splats of degree 3 takes 0.31 s with this class and 0.37 s with `GzipFile` (Python 3.11, two cores, the
    best of seven).
    """

    def __init__(self, file: io.BufferedIOBase) -> None:
        self.file, self.decompressor = file, zlib.decompressobj(GZIP_WBITS)

    def read(self, size: int) -> bytes:
        """Reads `size` bytes, or fewer at the end of the stream, where the checksum is verified."""
        data = b""
        while len(data) < size and not self.decompressor.eof:
            if not (compressed := self.decompressor.unconsumed_tail or self.file.read(_READ_BYTES)):
                raise EOFError("its gzip stream has no end")
            data += self.decompressor.decompress(compressed, size - len(data))
        return data
