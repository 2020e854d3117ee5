"""Rows of numbers in text, through NumPy's reader. No row is passed over unless it is blank or a comment."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray

from renderkit.errors import InputError, shown
from renderkit.limits import MAX_LINE_CHARACTERS, check_count

Block = tuple[int, list[str]]
"""The number of its first line, and its lines."""

ERROR_CELL = re.compile(r"#N/A|#[A-Z/0]{3,12}[!?]|#{3,40}+(?=[,;\t])")
"""What a spreadsheet writes for a formula that failed, or for a number too wide for its column."""

_NUMBER = re.compile(r"[-+]?(([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[-+]?[0-9]+)?|nan|inf|infinity)", re.IGNORECASE)
_LONGEST_NUMBER = 400
_QUOTED_DECIMAL_COMMA = re.compile(r'"([-+]?[0-9]*),([0-9][^",\n]*)"')
_SWAP_MARKS = str.maketrans(",.", ".,")
_FILLER = ' \t\xa0,;|"'
_BLOCK_CHARACTERS = 2**18


def blocks_of(file: TextIO, path: Path, first_line: int = 1) -> Iterator[Block]:
    while text := file.read(_BLOCK_CHARACTERS):
        text += file.readline(MAX_LINE_CHARACTERS)
        if "\0" in text:
            raise InputError(f"{path}: is not UTF-8 text; it is binary, or was saved as UTF-16")
        lines = text.replace("\N{MINUS SIGN}", "-").removesuffix("\n").split("\n")
        if len(longest := max(lines, key=len)) >= MAX_LINE_CHARACTERS:
            raise InputError(
                f"{path}:{first_line + lines.index(longest)}: is no row of a cloud; "
                f"a line has fewer than {MAX_LINE_CHARACTERS:,} characters"
            )
        yield first_line, lines
        first_line += len(lines)


def bare(line: str) -> str:
    """Without the separators and quotes at its ends, so empty for a blank row of a spreadsheet."""
    return line.strip().strip(_FILLER)


def is_remark(line: str) -> bool:
    """Whether it is blank or a comment."""
    text = bare(line)
    return not text or (text.startswith(("#", "//", "%")) and not ERROR_CELL.match(text))


def _spaced(line: str) -> str:
    """Undoes what a spreadsheet does to values between spaces, which it takes for one cell."""
    line = line.rstrip(",; \t")
    return line[1:-1] if line.count('"') == 2 and line[0] == line[-1] == '"' else line


def is_number(cell: str) -> bool:
    """With either decimal mark."""
    return len(cell) < _LONGEST_NUMBER and _NUMBER.fullmatch(cell) is not None


def cells_of(line: str, separator: str | None) -> list[str]:
    """Without empty cells at the end. `None` separates at any white space."""
    line = line.strip(" ") if separator else " ".join(_spaced(line).split())
    cells = [
        cell.strip() for cell in next(csv.reader([line], delimiter=separator or " ", skipinitialspace=True))
    ]
    while cells and not cells[-1]:
        cells.pop()
    return cells


@dataclass(frozen=True)
class Rows:
    values: NDArray[np.float64]
    """A column for each of `Dialect.used`."""
    lines: NDArray[np.int64]
    """Where each row stood."""


@dataclass(frozen=True)
class Dialect:
    width: int
    used: tuple[int, ...]
    """The columns to read. The others may hold any text."""
    separator: str | None = None
    decimal_comma: bool = False

    def read(
        self, path: Path, blocks: Iterable[Block], takes: Callable[[int, str], bool] | None = None
    ) -> Rows:
        """`takes` is offered a line and its number, and says whether it is something other than a row."""
        values, places, count = [np.empty((0, len(self.used)))], [np.empty(0, np.int64)], 0
        for first, lines in blocks:
            try:
                values.append(self._parse(lines))
                places.append(np.arange(first, first + len(lines)))
            except ValueError:
                rows = {
                    number: line
                    for number, line in enumerate(lines, first)
                    if not is_remark(line) and not (takes and takes(number, line))
                }
                values += self._parse_untidy(path, rows)
                places.append(np.fromiter(rows, np.int64))
            count += len(places[-1])
            check_count(count, path)
        return Rows(np.concatenate(values), np.concatenate(places))

    def _parse(self, lines: list[str]) -> NDArray[np.float64]:
        """Raises a `ValueError` unless every line is a row."""
        if not lines[0].strip():  # NumPy would warn if they all were blank
            raise ValueError
        if self.decimal_comma and self.separator == ",":
            lines = _QUOTED_DECIMAL_COMMA.sub(r'"\1.\2"', "\n".join(lines)).split("\n")
        elif self.decimal_comma:  # a point becomes a comma and is refused, as it may mark thousands
            lines = "\n".join(lines).translate(_SWAP_MARKS).split("\n")
        kinds: list[Any] = [(str(at), "f8" if at in self.used else "U1") for at in range(self.width)]
        rows = np.loadtxt(lines, kinds, comments=None, delimiter=self.separator, quotechar='"', ndmin=1)
        if len(rows) != len(lines):
            raise ValueError
        return np.stack([rows[str(at)] for at in self.used], 1)

    def _parse_untidy(self, path: Path, rows: dict[int, str]) -> list[NDArray[np.float64]]:
        lines = [self._tidy(line) for line in rows.values()]
        with suppress(ValueError):
            return [self._parse(lines)] if lines else []
        values = []
        for number, line in zip(rows, lines, strict=True):
            try:
                values.append(self._parse([line]))
            except ValueError:
                raise InputError(f"{path}:{number}: {self._fault(line)}") from None
        return values

    def _tidy(self, line: str) -> str:
        """Without separators beyond the last column, and without the spaces that hide an opening quote."""
        if not (separator := self.separator):
            return _spaced(line)
        short = line.rstrip(separator + " \t")
        empty_cells = min(line.count(separator), self.width - 1) - short.count(separator)
        return short.lstrip(" ").replace(f'{separator} "', f'{separator}"') + separator * empty_cells

    def _fault(self, line: str) -> str:
        cells = cells_of(line, self.separator)
        if len(cells) > self.width or len(cells) <= max(self.used):
            return f"has {len(cells)} value(s), and a row has {self.width}: {shown(line)}"
        for at in self.used:
            if not is_number(cells[at]):
                return f"column {at + 1} is {shown(cells[at]) if cells[at] else 'empty'}, not a number"
            if ("." if self.decimal_comma else ",") in cells[at]:
                mark = "comma" if self.decimal_comma else "point"
                return f"column {at + 1} is {shown(cells[at])}, but the file's decimal mark is a {mark}"
        return f"expected {self.width} values: {shown(line)}"
