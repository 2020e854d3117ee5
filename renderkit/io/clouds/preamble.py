"""What the top of a text shows: where its rows begin, how they are written, and the columns' names."""

import re
import warnings
from dataclasses import dataclass
from pathlib import Path

from renderkit.errors import InputError, shown
from renderkit.io.clouds.columns import (
    POSITIONS,
    UNITS,
    names_a_position,
    recognise,
    require_positions,
    up_axis,
)
from renderkit.io.clouds.rows import ERROR_CELL, Dialect, bare, cells_of, is_number, is_remark

COUNT = re.compile("[0-9]{1,18}")

_SEPARATORS = (";", "|", ",", "\t", None)
_WORD = re.compile(r'[^\s,;|"]+')
_LEAD_IN = re.compile(r'^ *("?)(?:\s*(?:#|//|%)+ *)?(?:[A-Za-z ]+: +)?')
_SPACED_UNIT = re.compile(r"(?<! ) ++(?=[(\[])")
_BARE_UNIT = re.compile(rf"(?<=\w) (?:{UNITS})\b", re.IGNORECASE)
_THOUSANDS = re.compile("[-+]?[1-9][0-9]{0,2},[0-9]{3}")
_UNIT = re.compile(rf"[(\[]?({UNITS}|deg|-)[)\]]?", re.IGNORECASE)
_LABEL = re.compile(r"[A-Za-z][\w-]*")
_HEADER_REACH = 1000  # lines above the first row


@dataclass(frozen=True)
class Preamble:
    start: int
    """The index of the first row, or of the count above it."""
    dialect: Dialect
    names: tuple[str, ...] = ()
    """Ours, for the dialect's columns; none without a header."""
    header: str = ""
    up: str = "y"


def read_preamble(path: Path, lines: list[str]) -> Preamble:
    """`lines` are the file's first."""
    header, first = _find_start(path, lines)
    numbered, indexed = _numbering(path, lines, first) if header is None else (False, False)
    first += numbered
    where, row = f"{path}:{first + 1}", lines[first]
    above = [at for at in range(first) if not is_remark(lines[at])]
    counts = [at for at in above[-2:] if COUNT.fullmatch(bare(lines[at]))]
    titles = [at for at in above if at not in counts and not _gives_units(lines[at])]
    places: dict[str, int] = {}
    up = Preamble.up
    if header is not None:
        names = _names(lines[header])
        places, width = require_positions(names, f"{path}:{header + 1}"), len(names)
        separator, up = _separator_under(places, width, row), up_axis(names)
    else:
        separator = _separator_alone(row)
        width = len(cells_of(row, separator))
        if width < len(POSITIONS):
            raise InputError(f"{where}: has {width} value(s), and a point needs x, y and z: {shown(row)}")
        if titles and not numbered:
            _check_title(f"{path}:{titles[-1] + 1}", lines[titles[-1]], separator, width)
        if not is_number(label := cells_of(row, separator)[0]) and _LABEL.fullmatch(label):
            raise InputError(
                f"{where}: begins with the label {shown(label)}; name the columns in the row above it, "
                "as in 'name x y z'"
            )
    used = tuple(places.values() or range(indexed, width))
    dialect = Dialect(width, used, separator, _has_decimal_commas(lines[first:], separator, used, where))
    return Preamble(
        min([first, *counts[-1:]]), dialect, tuple(places), "" if header is None else lines[header], up
    )


def _names(line: str) -> list[str]:
    """The line's cells if it is a header, else none."""
    line = _LEAD_IN.sub(r"\1", line)
    if _gives_units(line):
        line = _BARE_UNIT.sub("", line)
    for separator in _SEPARATORS:
        cells = cells_of(line if separator else _SPACED_UNIT.sub("", line), separator)
        if POSITIONS[0] in recognise(cells):
            return cells
    return []


def _is_like_a_row(line: str) -> bool:
    """Also a faulty row, which must not pass for a title."""
    if is_remark(line) or COUNT.fullmatch(bare(line)):
        return False
    numbers = [is_number(word) or ERROR_CELL.match(word) is not None for word in _WORD.findall(line)]
    return any(numbers[:1]) or sum(numbers) > max(1, len(numbers) / 2)


def _is_a_row(line: str) -> bool:
    return _is_like_a_row(line) and sum(map(is_number, _WORD.findall(line))) >= len(POSITIONS)


def _find_start(path: Path, lines: list[str]) -> tuple[int | None, int]:
    """The index of the header, if there is one, and of the first row."""
    end = next((at for at, line in enumerate(lines) if _is_a_row(line)), len(lines))
    widths = {len(cells_of(row, separator)) for row in lines[end : end + 1] for separator in _SEPARATORS}
    first = end
    for at in reversed(range(end)[-_HEADER_REACH:]):
        line = lines[at]
        names = _names(line) if first < len(lines) else []
        if names and (len(names) in widths or not is_remark(line)):  # a remark may only mention x, y and z
            return at, first
        if not (is_remark(line) or COUNT.fullmatch(bare(line)) or _gives_units(line)):
            first = at
    for first, line in enumerate(lines):
        if _is_like_a_row(line):
            return None, first
    text = next((f"it begins with {shown(line)}" for line in lines if line.strip()), "it is empty")
    raise InputError(f"{path}: has no rows of x, y and z; {text}")


def _separator_under(places: dict[str, int], width: int, row: str) -> str | None:
    """The one that gives the most numbers in the header's places, then the nearest to its width."""

    def merit(separator: str | None) -> tuple[int, int]:
        cells = cells_of(row, separator)
        return sum(at < len(cells) and is_number(cells[at]) for at in places.values()), -abs(
            len(cells) - width
        )

    return max(_SEPARATORS, key=merit)


def _separator_alone(row: str) -> str | None:
    def merit(separator: str | None) -> tuple[bool, int, int]:
        numbers = [is_number(cell) for cell in cells_of(row, separator)]
        return len(numbers) >= len(POSITIONS) and all(numbers), sum(numbers), len(numbers)

    return max((separator for separator in _SEPARATORS if separator != "\t"), key=merit)


def _gives_units(line: str) -> bool:
    words = _WORD.findall(line)
    return not any(map(is_number, words)) and sum(map(bool, map(_UNIT.fullmatch, words))) >= len(POSITIONS)


def _numbering(path: Path, lines: list[str], first: int) -> tuple[bool, bool]:
    """Whether the line is the `0,1,2` that pandas writes over an array, and whether rows have an index."""
    row = "".join(lines[first + 1 : first + 2])
    separator = _separator_alone(row)
    numbers, below = cells_of(lines[first], separator), cells_of(row, separator)
    if numbers and not is_number(numbers[0]):  # the index's name
        del numbers[0]
    counts = len(numbers) >= len(POSITIONS) and numbers == [str(at) for at in range(len(numbers))]
    if not (counts and all(map(is_number, below)) and len(below) - len(numbers) in (0, 1)):
        return False, False
    if len(below) > len(numbers):
        return True, True
    # It could be a point, but pandas writes every float with a decimal mark.
    is_header = not any(cell.lstrip("-").isdecimal() for cell in below[: len(POSITIONS)])
    reading = (
        "is taken to number the columns; if it is a point, add a first row such as 'x y z'"
        if is_header
        else "is read as a point; if it numbers the columns, replace it with their names"
    )
    warnings.warn(f"{path}:{first + 1}: {shown(lines[first])} {reading}", stacklevel=2)
    return is_header, False


def _check_title(where: str, line: str, separator: str | None, width: int) -> None:
    """It may name the columns, in words that leave x, y and z in doubt."""
    cells = cells_of(line, separator)
    if len(cells) != width or not (separator or "\t" in line or any(map(names_a_position, cells))):
        return
    if width > len(POSITIONS):
        require_positions(cells, where)
    warnings.warn(f"{where}: the columns {shown(', '.join(cells))} are read as x, y and z", stacklevel=2)


def _has_decimal_commas(lines: list[str], separator: str | None, used: tuple[int, ...], where: str) -> bool:
    found = []
    for line in lines:
        if ('"' if separator == "," else ",") in line and not is_remark(line):
            cells = cells_of(line, separator)
            for cell in (cells[at] for at in used if at < len(cells) and "," in cells[at]):
                if is_number(cell) and (separator == ";" or not _THOUSANDS.fullmatch(cell)):
                    return True
                found.append(cell)
    if doubtful := next(filter(is_number, found), None):
        raise InputError(
            f"{where}: the comma in {doubtful!r} may mark decimals or thousands; "
            "save the numbers with a decimal point and no other marks"
        )
    return False
