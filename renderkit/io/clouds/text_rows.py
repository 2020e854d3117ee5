"""Parsing delimited rows of numbers. No line is skipped unless it is blank or a comment."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray

from renderkit.errors import InputError, quote_excerpt
from renderkit.limits import MAX_LINE_CHARACTERS, check_count

LineBlock = tuple[int, list[str]]
"""A run of lines, after the line number of its first."""
Table = NDArray[np.float64]

ERROR_CELL = re.compile(r"#N/A|#[A-Z/0]{3,12}[!?]|#{3,40}+(?=[,;\t])")
"""What a spreadsheet writes for a formula that failed, or for a number too wide for its column."""

_NUMBER = re.compile(r"[-+]?(([0-9]++[.,]?[0-9]*+|[.,][0-9]++)(e[-+]?[0-9]++)?|nan|inf|infinity)", re.I)
_COMMENT_MARKS = ("#", "//", "%")
_SWAP_MARKS = str.maketrans(",.", ".,")
_BLOCK_CHARACTERS = 2**18


def read_line_blocks(file: TextIO, path: Path, first_line: int = 1) -> Iterator[LineBlock]:
    """Yields a text's lines in blocks. Binary data and overlong lines are rejected."""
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


def strip_delimiters(line: str) -> str:
    """The line without leading and trailing separators and quotes; empty for a spreadsheet's blank row."""
    return line.strip().strip(' \t\xa0,;|"')


def is_comment(line: str) -> bool:
    """Whether the line is a comment or blank."""
    text = strip_delimiters(line)
    return not text or (text.startswith(_COMMENT_MARKS) and not ERROR_CELL.match(text))


def is_number(cell: str) -> bool:
    """Whether the cell is a number, with either decimal mark."""
    return _NUMBER.fullmatch(cell) is not None


def split_cells(line: str, separator: str | None) -> list[str]:
    """The line's cells, without empty ones at the end. `None` separates at any white space."""
    if not separator:  # a spreadsheet takes such a row for one cell, and may quote and pad it
        line = " ".join(re.sub(r'^"([^"]*)"$', r"\1", line.rstrip(",; \t")).split())
    reader = csv.reader([line.strip(" ")], delimiter=separator or " ", skipinitialspace=True)
    cells = [cell.strip() for cell in next(reader)]
    while cells and not cells[-1]:
        cells.pop()
    return cells


@dataclass(frozen=True)
class Dialect:
    """How a text's rows are written. `width` is the number of columns."""

    width: int
    used: tuple[int, ...]
    """The indices of the columns to read. The others may hold any text."""
    separator: str | None = None
    decimal_comma: bool = False

    def read(
        self, path: Path, blocks: Iterable[LineBlock], skip: Callable[[int, str], bool] = lambda *_: False
    ) -> tuple[Table, NDArray[np.int64]]:
        """Parses the used columns, and each row's line number. `skip` selects further lines to leave out."""
        tables, line_numbers, count = [np.empty((0, len(self.used)))], [np.empty(0, np.int64)], 0
        for first, lines in blocks:
            block_line_numbers = np.arange(first, first + len(lines))
            if (table := self._parse_fast(lines)) is None:
                numbered = enumerate(lines, first)
                rows = {n: line for n, line in numbered if not skip(n, line) and self._is_row(path, n, line)}
                block_line_numbers = np.fromiter(rows, np.int64)
                if (table := self._parse_fast(list(rows.values()))) is None:
                    table = np.array([self._parse_line(path, *row) for row in rows.items()])
            tables.append(table.reshape(-1, len(self.used)))
            line_numbers.append(block_line_numbers)
            check_count(count := count + len(block_line_numbers), path)
        return np.concatenate(tables), np.concatenate(line_numbers)

    def _parse_fast(self, lines: list[str]) -> Table | None:
        """Parses a block with `np.loadtxt`; `None` unless every line is a well-formed row."""
        separator = self.separator
        if 0 not in self.used and any(map(is_comment, lines)):
            return None
        if lines and separator and lines[0].count(separator) >= self.width:  # empty columns at the end
            lines = [line.rstrip(separator) for line in lines]
        if self.decimal_comma:  # a point becomes a comma and is refused, as it may mark thousands
            lines = "\n".join(lines).translate(_SWAP_MARKS).split("\n")
            separator = separator and separator.translate(_SWAP_MARKS)
        fields: list[Any] = [
            (str(index), "f8" if index in self.used else "U1") for index in range(self.width)
        ]
        with suppress(ValueError):
            if lines and lines[0].strip():  # NumPy would warn if they all were blank
                rows = np.loadtxt(lines, fields, comments=None, delimiter=separator, quotechar='"', ndmin=1)
                return (
                    np.stack([rows[str(index)] for index in self.used], 1)
                    if len(rows) == len(lines)
                    else None
                )
        return None

    def _is_row(self, path: Path, number: int, line: str) -> bool:
        """Whether a line is data. Raises if it could be a comment, or a row whose label looks like one."""
        if not is_comment(line):
            return True
        if 0 in self.used or not strip_delimiters(line):
            return False
        try:
            self._parse_line(path, number, line)
        except InputError:
            return False
        if line.lstrip().startswith(_COMMENT_MARKS):
            raise InputError(
                f"{path}:{number}: {quote_excerpt(line)} may be a comment, or a point whose first cell "
                "begins like one; delete the line, or put that cell in double quotes"
            )
        return True

    def _parse_line(self, path: Path, number: int, line: str) -> list[float]:
        """Parses one row, with an error that names the line and the column."""
        cells, (mark, other) = split_cells(line, self.separator), ",." if self.decimal_comma else ".,"
        if self.separator:  # empty cells at the end count, so that only a row that was cut is short
            cells += [""] * (min(line.count(self.separator) + 1, self.width) - len(cells))
        if len(cells) != self.width:
            raise InputError(
                f"{path}:{number}: has {len(cells)} value(s), and a row has {self.width}: "
                f"{quote_excerpt(line)}"
            )
        for index in self.used:
            if not is_number(cell := cells[index]) or other in cell:
                problem = f"but the file's decimal mark is {mark!r}" if is_number(cell) else "not a number"
                raise InputError(
                    f"{path}:{number}: column {index + 1} is "
                    f"{quote_excerpt(cell) if cell else 'empty'}, {problem}"
                )
        return [float(cells[index].replace(",", ".")) for index in self.used]
