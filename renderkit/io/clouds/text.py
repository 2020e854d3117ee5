"""Clouds as rows of text: XYZ, PTS, CSV and their kin."""

import warnings
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from renderkit.errors import InputError
from renderkit.io.clouds.columns import POSITIONS, from_columns, to_columns
from renderkit.io.clouds.layout import judge_columns
from renderkit.io.clouds.model import Cloud
from renderkit.io.clouds.preamble import COUNT, read_preamble
from renderkit.io.clouds.rows import Rows, bare, blocks_of
from renderkit.io.files import replacing
from renderkit.io.splats.blocks import blocks

_FEWEST_NUMBERED = 5


def read(path: Path) -> Cloud:
    counts: dict[int, int] = {}

    def takes(number: int, line: str) -> bool:
        if COUNT.fullmatch(bare(line)) and (counts or number == top.start + 1):
            counts[number] = int(bare(line))
        return number in counts or line == top.header  # files joined end to end repeat it

    with path.open(encoding="utf-8-sig", errors="replace") as file:
        rest = blocks_of(file, path)
        _, lines = next(rest, (1, []))
        top = read_preamble(path, lines)
        rows = top.dialect.read(path, chain([(top.start + 1, lines[top.start :])], rest), takes)
    _check_counts(path, counts, rows)
    if not len(rows.lines):
        raise InputError(f"{path}: has no rows of x, y and z")
    if top.names:
        places = {name: at for at, name in enumerate(top.names)}
    else:
        places = judge_columns(
            rows.values, ".pts" if counts else path.suffix.lower(), f"{path}:{rows.lines[0]}"
        )
        _warn_if_numbered(path, rows)
    cloud = from_columns(path, {name: rows.values[:, at] for name, at in places.items()}, rows.lines)
    return replace(cloud, up=top.up)


def write(path: Path, cloud: Cloud) -> None:
    """An XYZ has a header only where its values might not show what its columns are."""
    columns = to_columns(cloud)
    if path.suffix.lower() == ".csv":
        separator, header = ",", ",".join(columns) + "\n"
    else:
        plain = cloud.normals is None and cloud.radii is None
        separator, header = " ", "" if plain else f"# {' '.join(columns)}\n"
    row = separator.join("%r" if name in POSITIONS else "%.9g" for name in columns) + "\n"
    with replacing(path) as temporary, temporary.open("w", encoding="ascii", newline="") as file:
        file.write(header)
        for block in blocks(cloud.count):
            values = zip(*(column[block].tolist() for column in columns.values()), strict=True)
            file.writelines(map(row.__mod__, values))


def _check_counts(path: Path, counts: dict[int, int], rows: Rows) -> None:
    found = np.diff(rows.lines.searchsorted(list(counts)), append=len(rows.lines))
    for (line, count), present in zip(counts.items(), found, strict=True):
        if count != present:
            cause = (
                "the file is truncated, or the count is wrong"
                if present < count
                else "mend or remove the count"
            )
            raise InputError(f"{path}:{line}: announces {count:,} points, but {present:,} follow; {cause}")


def _warn_if_numbered(path: Path, rows: Rows) -> None:
    """Surveyors put a point's number first, but a line of points along x looks the same."""
    first, (count, width) = rows.values[:, 0], rows.values.shape
    if width in (4, 5) and count >= _FEWEST_NUMBERED and _counts_up(first):
        warnings.warn(
            f"{path}: the first column counts up, and is read as x; if it numbers the points, "
            "add a first row such as 'id x y z'",
            stacklevel=2,
        )


def _counts_up(values: NDArray[np.float64]) -> bool:
    return bool((values == values.round()).all() and (values[1:] > values[:-1]).all())
