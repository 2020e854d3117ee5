"""SPZ's extension records: a type and a length, both u32, then the payload."""

import math
import struct
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from renderkit.errors import join_truncated
from renderkit.io import DEFAULT_BLUR, DEFAULT_SPZ_AXES

_RECORD_HEADER, _UINT32, _FLOAT64 = struct.Struct("<II"), struct.Struct("<I"), struct.Struct("<d")
# The upper half of a type names its vendor: Adobe, and "RK".
_COORDINATE_SYSTEM_TYPE, _BLUR_TYPE = 0xADBE0003, 0x524B0001
# Where x, y and z point, by the record's code: left or right, up or down, back or forward. 0 is unspecified.
_AXES_BY_CODE = (
    DEFAULT_SPZ_AXES,
    *("ldb", "rdb", "lub", "rub", "ldf", "rdf", "luf", "ruf"),
    *("lfd", "rfd", "lfu", "rfu", "lbd", "rbd", "lbu", "rbu"),
)
# LichtFeld Studio's record says only which build wrote the file.
_PROVENANCE = b'{"lichtfeld_provenance"'


@dataclass(frozen=True)
class Extensions:
    """The settings that the extension records declare. A default value is written as no record."""

    axes: str = DEFAULT_SPZ_AXES
    blur: float = DEFAULT_BLUR

    @classmethod
    def parse(cls, path: Path, data: bytes) -> "Extensions":
        """Parses the records, and warns about those that are unknown or damaged."""
        axes, blur, ignored = cls.axes, cls.blur, []
        for record_type, payload in _split_records(data):
            if record_type == _COORDINATE_SYSTEM_TYPE and (code := _unpack_scalar(_UINT32, payload)) < len(
                _AXES_BY_CODE
            ):
                axes = _AXES_BY_CODE[int(code)]
            elif record_type == _BLUR_TYPE and 0 <= (number := _unpack_scalar(_FLOAT64, payload)) < math.inf:
                blur = number
            elif not payload.startswith(_PROVENANCE):
                ignored.append(f"0x{record_type:08X}")
        if ignored:
            warnings.warn(
                f"{path}: {len(ignored):,} of its SPZ extensions are ignored, as unknown or damaged: "
                f"{join_truncated(ignored)}",
                stacklevel=2,
            )
        return cls(axes, blur)

    def to_bytes(self) -> bytes:
        records = {}
        if self.axes != DEFAULT_SPZ_AXES:
            records[_COORDINATE_SYSTEM_TYPE] = _UINT32.pack(_AXES_BY_CODE.index(self.axes))
        if self.blur != DEFAULT_BLUR:
            records[_BLUR_TYPE] = _FLOAT64.pack(self.blur)
        return b"".join(
            _RECORD_HEADER.pack(record_type, len(payload)) + payload
            for record_type, payload in records.items()
        )


def _split_records(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Yields each record's type and payload. The last may be truncated."""
    offset = 0
    while offset < len(data):
        record_type, length = _RECORD_HEADER.unpack(
            data[offset : offset + _RECORD_HEADER.size].ljust(_RECORD_HEADER.size, b"\0")
        )
        offset += _RECORD_HEADER.size + length
        yield record_type, data[offset - length : offset]


def _unpack_scalar(layout: struct.Struct, payload: bytes) -> float:
    """The payload's one number, or NaN if the payload has the wrong size."""
    return float(layout.unpack(payload)[0]) if len(payload) == layout.size else math.nan
