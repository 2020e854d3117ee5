"""PLY reading and writing, with one structured array for each element.

List properties, such as a face's vertex indices, are skipped.
"""

import io
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from renderkit.errors import InputError, describe_first_bytes, join_truncated, quote_excerpt, suggestion
from renderkit.io.files import numbered_lines, require_file
from renderkit.io.writing import OVERWRITE, OutputPolicy, atomic_write
from renderkit.limits import MAX_PLY_HEADER_BYTES, check_count

Rows = NDArray[np.void]

_ENCODINGS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_CLASSIC_TYPES = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4"}
_CLASSIC_TYPES |= {"float": "f4", "double": "f8"}
_TYPES = _CLASSIC_TYPES | {np.dtype(code).name: code for code in (*_CLASSIC_TYPES.values(), "i8", "u8", "f2")}
_TYPE_NAMES = {code: name for name, code in reversed(_TYPES.items())}

_HEADER_END = re.compile(rb"[\r\n][ \t]*end_header[ \t]*(\r\n|\n|\r|\Z)")
_ASCII_BATCH_ROWS = 8192
_MAX_LISTED = 20
_MAX_TRAILING_BYTES = 2  # a line end after the last row


@dataclass(frozen=True)
class Property:
    """The type of a PLY property: a scalar, or the items of a list."""

    type: np.dtype[Any]
    length_type: np.dtype[Any] | None = None
    """The type of a list's length; `None` for a scalar."""


@dataclass(frozen=True)
class Element:
    """An element as the header declares it: its name, its number of rows and its properties."""

    name: str
    count: int
    properties: dict[str, Property] = field(default_factory=dict)

    @property
    def dtype(self) -> np.dtype[np.void]:
        """The structured dtype of a row's scalar properties."""
        return np.dtype([(name, p.type) for name, p in self.properties.items() if p.length_type is None])

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the scalar properties."""
        return self.dtype.names or ()

    @property
    def has_lists(self) -> bool:
        return len(self.columns) < len(self.properties)


@dataclass
class Ply:
    """A PLY file's parsed header, through which its elements are read."""

    path: Path
    header_bytes: int
    header_lines: int
    encoding: str = ""
    elements: dict[str, Element] = field(default_factory=dict)
    comments: list[str] = field(default_factory=list)
    """The text after each `comment`."""

    def element(self, name: str) -> Element:
        """The element of that name, or an `InputError` that lists those that the file has."""
        if name not in self.elements:
            found = ", ".join(self.elements) or "none"
            raise InputError(f"{self.path}: has no element {name!r}; its elements are: {found}")
        return self.elements[name]

    def read(self, *names: str) -> dict[str, Rows]:
        """Reads the named elements, and none after them. The arrays may be read-only views of the file."""
        for name in names:
            check_count(self.element(name).count, self.path)
        last = max(map(list(self.elements).index, names))
        elements = list(self.elements.values())[: last + 1]
        _validate_file_size(self, elements)
        read = (
            _read_ascii(self, elements, names) if self.encoding == "ascii" else _read_binary(self, elements)
        )
        return {name: rows for name, rows in read if name in names}


def open_ply(path: Path) -> Ply:
    """Parses a PLY file's header."""
    require_file(path)
    with path.open("rb") as file:
        head = file.read(MAX_PLY_HEADER_BYTES)
    end = _HEADER_END.search(head)
    lines = [
        line.decode("utf-8-sig", "replace") for line in head[: end.start() if end else None].splitlines()
    ]
    if not lines or lines[0].strip().lower() != "ply":
        raise InputError(
            f"{path}: is not a PLY file, which begins with 'ply'; it {describe_first_bytes(head)}"
        )
    if not end:
        raise InputError(
            f"{path}: has no 'end_header' line; it is truncated, or its header is over "
            f"{MAX_PLY_HEADER_BYTES >> 20} MiB"
        )
    ply = Ply(path, end.end(), len(head[: end.end()].splitlines()))
    for number, line in enumerate(lines[1:], 2):
        _parse_header_line(ply, line, f"{path}:{number}")
    if not ply.encoding:
        raise InputError(f"{path}: the header has no 'format' line")
    return ply


def describe_ignored(columns: Sequence[str], elements: Mapping[str, int]) -> list[str]:
    """Phrases for a warning about ignored data: one lists the columns, and one counts each element."""
    parts = (
        [f"{len(columns):,} column(s): {join_truncated(map(quote_excerpt, columns), _MAX_LISTED)}"]
        if columns
        else []
    )
    counts = islice(elements.items(), _MAX_LISTED)
    return parts + [f"{count:,} {quote_excerpt(name)} element(s)" for name, count in counts]


def write_ply(
    path: Path, elements: Mapping[str, Rows], comments: Iterable[str] = (), policy: OutputPolicy = OVERWRITE
) -> None:
    """Writes structured arrays as the elements of a binary little-endian PLY."""
    with atomic_write(path, policy) as temporary, temporary.open("wb") as file:
        file.writelines(encode_ply(elements, comments, policy.mark))


def encode_ply(
    elements: Mapping[str, Rows], comments: Iterable[str] = (), mark: str | None = None
) -> list[bytes | memoryview]:
    """The header of such a PLY, and then each element's bytes."""
    lines = ["ply", "format binary_little_endian 1.0", *(f"comment {text}" for text in comments)]
    packed = []
    for name, rows in elements.items():
        codes = {column: rows.dtype[column].str[1:] for column in rows.dtype.names or ()}
        lines.append(f"element {name} {len(rows)}")
        lines += [f"property {_TYPE_NAMES[code]} {column}" for column, code in codes.items()]
        packed.append(np.ascontiguousarray(rows, [(column, f"<{code}") for column, code in codes.items()]))
    if mark:  # last, as some splat viewers expect the vertex count on the third line
        lines.append(f"comment {mark}")
    return ["\n".join([*lines, "end_header\n"]).encode(), *(rows.data for rows in packed)]


def _parse_header_line(ply: Ply, line: str, where: str) -> None:
    def validate(word: str, choices: Mapping[str, str], what: str) -> str:
        if word not in choices:
            raise InputError(f"{where}: unknown {what} {quote_excerpt(word)}{suggestion(word, choices)}")
        return word

    def dtype(word: str) -> np.dtype[Any]:
        return np.dtype(_ENCODINGS[ply.encoding] + _TYPES[validate(word, _TYPES, "type")])

    def add(entries: dict[str, Any], name: str, entry: object) -> None:
        if entries.setdefault(name, entry) is not entry:
            raise InputError(f"{where}: {name!r} is declared twice")

    element = next(reversed(ply.elements.values()), None)
    match line.split():
        case [] | ["obj_info", *_]:
            pass
        case ["comment", *words]:
            ply.comments.append(" ".join(words))
        case ["format", encoding, _] if not element:
            ply.encoding = validate(encoding, _ENCODINGS, "format")
        case ["element", name, count] if ply.encoding and re.fullmatch("[0-9]{1,20}", count):
            add(ply.elements, name, Element(name, int(count)))
        case ["property", "list", length, kind, name] if element and dtype(length).kind in "iu":
            add(element.properties, name, Property(dtype(kind), dtype(length)))
        case ["property", kind, name] if element:
            add(element.properties, name, Property(dtype(kind)))
        case _:
            raise InputError(f"{where}: this header line is wrong or out of place: {quote_excerpt(line)}")


def _truncation_error(ply: Ply, element: Element) -> InputError:
    return InputError(
        f"{ply.path}: is truncated; it ends within the {element.count:,} {element.name!r} rows of its header"
    )


def _validate_file_size(ply: Ply, elements: list[Element]) -> None:
    """Rejects a file that is too small for the row counts in its header, before anything is allocated."""
    remaining = ply.path.stat().st_size - ply.header_bytes
    for element in elements:
        types = [p.type if p.length_type is None else p.length_type for p in element.properties.values()]
        remaining -= element.count * sum(1 if ply.encoding == "ascii" else dtype.itemsize for dtype in types)
        if remaining < 0:
            raise _truncation_error(ply, element)


def _read_binary(ply: Ply, elements: list[Element]) -> Iterator[tuple[str, Rows]]:
    data = np.memmap(ply.path, mode="r").data[ply.header_bytes :]
    for element in elements:
        packed, size = _strip_binary_lists(data, element)
        if size > len(data):
            raise _truncation_error(ply, element)
        yield element.name, np.ndarray(element.count if element.columns else 0, element.dtype, packed)
        data = data[size:]
    last = elements[-1]
    if len(elements) == len(ply.elements) and 0 < last.dtype.itemsize <= len(data) - _MAX_TRAILING_BYTES:
        warnings.warn(
            f"{ply.path}: its last {len(data):,} bytes are not read, as the header counts only "
            f"{last.count:,} {last.name!r} rows",
            stacklevel=2,
        )


def _strip_binary_lists(data: memoryview, element: Element) -> tuple[memoryview, int]:
    """The packed bytes of an element's scalar properties, and the whole element's size in bytes."""
    if not element.has_lists:
        return data, element.count * element.dtype.itemsize
    scalars, end = bytearray(), 0
    for _ in range(element.count):
        for p in element.properties.values():
            start = end
            if p.length_type is None:
                end += p.type.itemsize
                scalars += data[start:end]
            else:
                end += p.length_type.itemsize
                length = int.from_bytes(data[start:end], "big" if p.length_type.str[0] == ">" else "little")
                end += length * p.type.itemsize
        if end > len(data):
            break
    return memoryview(scalars), end


def _read_ascii(ply: Ply, elements: list[Element], names: tuple[str, ...]) -> Iterator[tuple[str, Rows]]:
    with ply.path.open("rb") as file, io.TextIOWrapper(file, "utf-8", "replace") as text:
        file.seek(ply.header_bytes)
        numbered = numbered_lines(text, ply.path, ply.header_lines + 1)
        lines = ((number, line) for number, line in numbered if not line.isspace())
        for element in elements:
            count = element.count if element.properties else 0
            rows = np.empty(count if element.name in names and element.columns else 0, element.dtype)
            for start in range(0, count, _ASCII_BATCH_ROWS):
                size = min(_ASCII_BATCH_ROWS, count - start)
                if len(batch := list(islice(lines, size))) < size:
                    raise _truncation_error(ply, element)
                if len(rows):
                    rows[start : start + size] = _parse_batch(ply, element, batch)
            yield element.name, rows
        if len(elements) == len(ply.elements) and elements[-1].columns and (extra := next(lines, None)):
            with suppress(ValueError):
                _parse_rows(elements[-1], [extra[1]])
                warnings.warn(
                    f"{ply.path}:{extra[0]}: the rows from here on are not read, as the header counts only "
                    f"{elements[-1].count:,}",
                    stacklevel=2,
                )


def _parse_batch(ply: Ply, element: Element, batch: list[tuple[int, str]]) -> Rows:
    """Parses numbered ASCII rows, and raises an `InputError` with the number of the first bad line."""
    try:
        return _parse_rows(element, [line for _, line in batch])
    except ValueError as error:
        if len(batch) == 1:
            raise InputError(f"{ply.path}:{batch[0][0]}: {error}") from None
    return np.concatenate([_parse_batch(ply, element, [line]) for line in batch])  # to name the line at fault


def _parse_rows(element: Element, lines: list[str]) -> Rows:
    """Parses ASCII rows. The message of a `ValueError` is accurate only for a single line."""
    if element.has_lists:
        lines = [_strip_ascii_lists(element, line) for line in lines]
    try:
        table = np.loadtxt(lines, comments=None, ndmin=2)
    except ValueError as error:
        raise ValueError(
            f"expected numbers with spaces between; {str(error).partition(' to float')[0]}"
        ) from None
    if table.shape[1] != len(element.columns):
        raise ValueError(
            f"has {table.shape[1]} values, and a {element.name!r} row has {len(element.columns)}"
        )
    rows = np.empty(len(lines), element.dtype)
    for name, values in zip(element.columns, table.T, strict=True):
        with np.errstate(all="ignore"):
            rows[name] = values
        if rows.dtype[name].kind != "f" and (rows[name] != values).any():
            raise ValueError(f"{name} is {values[0]:g}, which is no {_TYPE_NAMES[rows.dtype[name].str[1:]]}")
    return rows


def _strip_ascii_lists(element: Element, line: str) -> str:
    words, scalars, index = line.split(), [], 0
    for name, p in element.properties.items():
        if index >= len(words) or (p.length_type is not None and not words[index].isdecimal()):
            raise ValueError(f"the row lacks {'a value' if p.length_type is None else 'a length'} for {name}")
        if p.length_type is None:
            scalars.append(words[index])
        else:
            index += int(words[index])
        index += 1
    return " ".join(scalars + words[index:])
