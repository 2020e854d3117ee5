"""Sniffing a text cloud's header: where the rows begin, their dialect, and the column names."""

import re
import warnings
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from renderkit.errors import InputError, quote_excerpt
from renderkit.io.clouds.columns import POSITIONS, UNITS, is_position_name, match_columns, require_positions
from renderkit.io.clouds.text_rows import (
    ERROR_CELL,
    Dialect,
    is_comment,
    is_number,
    split_cells,
    strip_delimiters,
)

_SEPARATORS = (";", "|", ",", "\t", None)
_TOKEN = re.compile(r'[^\s,;|"]+')
_HEADER_PREFIX = re.compile(r'^ *("?)(?:\s*(?:#|//|%)+ *)?(?:[A-Za-z ]+: +)?')
_SPACED_UNIT = re.compile(r"(?<! ) ++(?=[(\[])")
_BARE_UNIT = re.compile(rf"(?<=\w) (?:{UNITS})\b", re.IGNORECASE)
_UNIT = re.compile(rf"[(\[]?({UNITS}|deg|-)[)\]]?", re.IGNORECASE)
_THOUSANDS = re.compile("[-+]?[1-9][0-9]{0,2},[0-9]{3}")
_GEOGRAPHIC = re.compile("lat|lon|lng", re.IGNORECASE)
_MAX_TITLE_LINES = 1000


@dataclass(frozen=True)
class Header:
    """What the first lines of a text cloud say about the rest."""

    start: int
    """The index of the first line that may be a row or a point count."""
    first_row: int
    """The index of the first line of data."""
    dialect: Dialect
    names: list[str]
    """The file's names of its columns; empty if it gives none."""
    line: str | None
    """The text of the header row, if there is one."""


def is_point_count(line: str) -> bool:
    """Whether the line is one integer, like the point count of a PTS file."""
    return re.fullmatch("[0-9]{1,18}", strip_delimiters(line)) is not None


def sniff_header(path: Path, lines: list[str]) -> Header:
    """Infers the header from a file's first lines, and raises if the columns are ambiguous."""
    index, names = _find_header_row(lines)
    others = (
        n
        for n, line in enumerate(lines)
        if not (is_comment(line) or is_point_count(line) or _is_units_row(line))
    )
    body = list(islice(others, _MAX_TITLE_LINES))
    rows = [n for n in body if (n > index if names else _looks_like_data(lines[n]))]
    if not rows:
        text = next(
            (f"it begins with {quote_excerpt(line)}" for line in lines if line.strip()), "it is empty"
        )
        comments = "; lines that begin with #, // or % are comments" * any(
            map(is_comment, filter(strip_delimiters, lines))
        )
        raise InputError(f"{path}: has no rows of x, y and z; {text}{comments}")
    if names:
        first, width, used = (
            rows[0],
            len(names),
            tuple(require_positions(names, f"{path}:{index + 1}").values()),
        )
        separator = _sniff_separator(lines[first], used, width)
    else:
        first, separator, used = _sniff_headerless(path, lines, rows)
        width = used[-1] + 1
        for n in [n for n in body if n < rows[0]][-1:]:  # a title, unless it looks like unknown column names
            title = split_cells(lines[n], separator)
            if len(title) == width and (separator or "\t" in lines[n] or any(map(is_position_name, title))):
                _validate_unknown_names(title, f"{path}:{n + 1}")
    counts = [
        n for n in [n for n in range(first) if not is_comment(lines[n])][-2:] if is_point_count(lines[n])
    ]
    decimal_comma = _has_decimal_commas(lines[first:], separator, used, f"{path}:{first + 1}")
    start = min([index + 1 if names else first, *counts[-1:]])
    return Header(
        start, first, Dialect(width, used, separator, decimal_comma), names, lines[index] if names else None
    )


def _validate_unknown_names(names: list[str], where: str) -> None:
    """Accepts three unknown names as x, y and z, with a warning, unless geographic or out of order."""
    misplaced = (
        is_position_name(name) and name.lower()[0] != axis
        for name, axis in zip(names, POSITIONS, strict=False)
    )
    if len(names) > len(POSITIONS) or any(misplaced) or any(map(_GEOGRAPHIC.match, names)):
        require_positions(names, where)
    warnings.warn(
        f"{where}: the columns {quote_excerpt(', '.join(names))} are read as x, y and z", stacklevel=2
    )


def _sniff_headerless(
    path: Path, lines: list[str], rows: list[int]
) -> tuple[int, str | None, tuple[int, ...]]:
    """The first row's index, the separator and the columns to read, in a file that names no columns."""
    # For a bare array, pandas writes 0,1,2 as the header, and gives each row an index.
    labels = list(filter(is_number, _TOKEN.findall(lines[rows[0]])))
    numbered = (
        len(rows) > 1 and len(labels) >= len(POSITIONS) and labels == list(map(str, range(len(labels))))
    )
    separator = _sniff_separator(lines[rows[numbered]], (), 0)
    cells = split_cells(lines[rows[numbered]], separator)
    indexed = numbered and len(cells) == len(labels) + 1
    if numbered and not indexed:  # it could be a point, but pandas writes each float with a decimal mark
        numbered = not any(cell.lstrip("-").isdecimal() for cell in cells[: len(POSITIONS)])
        warnings.warn(
            f"{path}:{rows[0] + 1}: {quote_excerpt(lines[rows[0]])} is taken "
            f"{'to number the columns' if numbered else 'for a point'}; a header such as 'x y z' settles it",
            stacklevel=2,
        )
    first, where = rows[numbered], f"{path}:{rows[numbered] + 1}"
    if len(cells) < len(POSITIONS):
        raise InputError(
            f"{where}: has {len(cells)} value(s), and a point needs x, y and z: {quote_excerpt(lines[first])}"
        )
    if re.fullmatch(r"[A-Za-z][\w-]*", cells[0]) and not is_number(cells[0]):
        raise InputError(
            f"{where}: begins with the label {quote_excerpt(cells[0])}; name the columns in the row above "
            "it, as in 'name x y z'"
        )
    return first, separator, tuple(range(indexed, len(cells)))


def _find_header_row(lines: list[str]) -> tuple[int, list[str]]:
    """The index and the cells of the last line above the data that names x, y and z."""
    is_row = (_looks_like_data(line) and sum(map(is_number, _TOKEN.findall(line))) >= 3 for line in lines)
    end = next((index for index, found in enumerate(is_row) if found), len(lines))
    widths = {len(split_cells(row, separator)) for row in lines[end : end + 1] for separator in _SEPARATORS}
    for index in reversed(range(end)[-_MAX_TITLE_LINES:]):
        line = _HEADER_PREFIX.sub(r"\1", lines[index])
        line = _BARE_UNIT.sub("", line) if _is_units_row(line) else line
        for separator in _SEPARATORS:
            cells = split_cells(line if separator else _SPACED_UNIT.sub("", line), separator)
            # A comment of another width only mentions x, y and z.
            if POSITIONS[0] in match_columns(cells) and (
                len(cells) in widths or not is_comment(lines[index])
            ):
                return index, cells
    return 0, []


def _looks_like_data(line: str) -> bool:
    """Whether the line is a data row, even a malformed one, which must not be skipped as a title."""
    numbers = [is_number(word) or ERROR_CELL.match(word) is not None for word in _TOKEN.findall(line)]
    return not is_comment(line) and (any(numbers[:1]) or sum(numbers) > max(1, len(numbers) / 2))


def _is_units_row(line: str) -> bool:
    words = _TOKEN.findall(line)
    return not any(map(is_number, words)) and sum(map(bool, map(_UNIT.fullmatch, words))) >= len(POSITIONS)


def _sniff_separator(row: str, used: tuple[int, ...], width: int) -> str | None:
    """The separator that gives the most numbers in the used columns, and then the nearest to `width`."""

    def score(separator: str | None) -> tuple[int, int]:
        cells = split_cells(row, separator)
        numbers = sum(is_number(cell) for index, cell in enumerate(cells) if index in used or not used)
        return numbers, -abs(len(cells) - (width or max(numbers, len(POSITIONS))))

    return max((separator for separator in _SEPARATORS if width or separator != "\t"), key=score)


def _has_decimal_commas(lines: list[str], separator: str | None, used: tuple[int, ...], where: str) -> bool:
    """Whether the numbers have decimal commas. Raises if every comma could be a thousands separator."""
    mark = '"' if separator == "," else ","
    rows = (split_cells(line, separator) for line in lines if mark in line and not is_comment(line))
    found = [
        cell
        for row in rows
        for index, cell in enumerate(row)
        if index in used and "," in cell and is_number(cell)
    ]
    if found and separator != ";" and all(map(_THOUSANDS.fullmatch, found)):
        raise InputError(
            f"{where}: the comma in {found[0]!r} may mark decimals or thousands; "
            "save the numbers with a decimal point and no other marks"
        )
    return bool(found)
