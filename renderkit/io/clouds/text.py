"""Point clouds as delimited text: XYZ, PTS, CSV and the like."""

from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from renderkit.errors import InputError
from renderkit.io.clouds.columns import (
    POSITIONS,
    from_columns,
    match_columns,
    to_columns,
    unused_columns,
    up_axis,
)
from renderkit.io.clouds.data import Cloud
from renderkit.io.clouds.text_header import is_point_count, sniff_header
from renderkit.io.clouds.text_layout import infer_columns
from renderkit.io.clouds.text_rows import is_comment, read_line_blocks, strip_delimiters
from renderkit.io.splats.blocks import row_blocks
from renderkit.io.writing import OutputPolicy, atomic_write


def read(path: Path) -> Cloud:
    counts: dict[int, int] = {}

    def skip(number: int, line: str) -> bool:
        if is_point_count(line) and (counts or number <= header.first_row):
            counts[number] = int(strip_delimiters(line))
        is_above = number <= header.first_row and not is_comment(line)  # a title, or a row of units
        return is_above or number in counts or line == header.line  # concatenated files repeat it

    with path.open(encoding="utf-8-sig", errors="replace") as file:
        rest = read_line_blocks(file, path)
        _, lines = next(rest, (1, []))
        header = sniff_header(path, lines)
        table, line_numbers = header.dialect.read(
            path, chain([(header.start + 1, lines[header.start :])], rest), skip
        )
    _validate_point_counts(path, counts, line_numbers)
    if names := header.names:
        columns = dict(zip(match_columns(names), table.T, strict=True))
    else:
        names = infer_columns(table, ".pts" if counts else path.suffix.lower(), f"{path}:{line_numbers[0]}")
        columns = dict(zip(names, table.T, strict=True))
        names = [f"column {index + 1}" if name == "other" else name for index, name in enumerate(names)]
    cloud = from_columns(path, columns, line_numbers)
    return replace(cloud, up=up_axis(names), ignored_columns=unused_columns(names, match_columns(names)))


def write(path: Path, cloud: Cloud, policy: OutputPolicy) -> None:
    """Writes a CSV with a header row, or an XYZ, which has a header only if it has normals or radii."""
    columns = to_columns(cloud)
    if path.suffix.lower() == ".csv":
        separator, header = ",", ",".join(columns) + "\n"
    else:
        headerless = cloud.normals is None and cloud.radii is None
        separator, header = " ", "" if headerless else f"# {' '.join(columns)}\n"
    row = separator.join("%r" if name in POSITIONS else "%.9g" for name in columns) + "\n"
    with atomic_write(path, policy) as temporary, temporary.open("w", encoding="ascii", newline="") as file:
        file.write(header)
        for block in row_blocks(cloud.count):
            values = zip(*(column[block].tolist() for column in columns.values()), strict=True)
            file.writelines(map(row.__mod__, values))


def _validate_point_counts(path: Path, counts: dict[int, int], line_numbers: NDArray[np.int64]) -> None:
    """Checks each point count, given by line number, against the number of rows that follow it."""
    found = np.diff(line_numbers.searchsorted(list(counts)), append=len(line_numbers))
    for (line, count), present in zip(counts.items(), found, strict=True):
        if count != present:
            cause = "the file is truncated, or the count is wrong" if present < count else "correct the count"
            raise InputError(f"{path}:{line}: announces {count:,} points, but {present:,} follow; {cause}")
