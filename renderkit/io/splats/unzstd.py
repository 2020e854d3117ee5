"""Unpacking zstd frames. It is imported only for the files that have them."""

import io
import sys

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

__all__ = ["Unzstd", "zstd"]


class Unzstd:
    def __init__(self, file: io.BufferedReader) -> None:
        self._frames = zstd.ZstdFile(file)

    def read(self, size: int) -> bytes:
        """Raises `EOFError` for frames that are truncated or damaged."""
        try:
            return self._frames.read(size)
        except zstd.ZstdError as error:
            raise EOFError(error) from error
