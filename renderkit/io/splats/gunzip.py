"""Unpacking gzip in large steps. `gzip.GzipFile` takes small ones, and waits for the GIL after each."""

import io
import zlib

GZIP_WINDOW = 16 + zlib.MAX_WBITS
"""zlib's `wbits` for a stream with gzip's header and checksum."""

_STEP_BYTES = 2**19


class Gunzip:
    def __init__(self, file: io.BufferedIOBase) -> None:
        self.file, self.inflater = file, zlib.decompressobj(GZIP_WINDOW)

    def read(self, size: int) -> bytes:
        """Gives fewer bytes only at the end of the stream, where the checksum is tested."""
        data = b""
        while len(data) < size and not self.inflater.eof:
            if not (packed := self.inflater.unconsumed_tail or self.file.read(_STEP_BYTES)):
                raise EOFError("its gzip stream has no end")
            data += self.inflater.decompress(packed, size - len(data))
        return data
