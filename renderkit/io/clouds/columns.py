"""Conversion between a `Cloud` and named columns, which is how every format stores one."""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from renderkit.errors import InputError
from renderkit.io.clouds.data import Cloud

Columns = Mapping[str, NDArray[Any]]

POSITIONS, COLORS, NORMALS, RADIUS = ("x", "y", "z"), ("red", "green", "blue"), ("nx", "ny", "nz"), "radius"
UINT8_MAX, UINT16_MAX = 255, 65_535

UNITS = r"[u\u00b5\u03bcmck]?m|ft|usft|in|meters?|metres?|feet"

# Surveyors' names, which also say that z is up.
_EASTING_NORTHING = ("easting northing", "east north", "e n")
_HEIGHTS = ("elevation", "elev", "height", "rl", "altitude", "alt")
# Each group's accepted names after `_normalize_name`, in order of preference.
_ALIASES = {
    POSITIONS: ", ".join(
        [
            "x y z, posx posy posz, positionx positiony positionz, points0 points1 points2",
            "xcoord ycoord zcoord, xcoordinate ycoordinate zcoordinate",
            *(
                f"{horizontal} {height}"
                for horizontal in _EASTING_NORTHING
                for height in ("z", "up", *_HEIGHTS, "h", "level")
            ),
            *(f"x y {height}" for height in _HEIGHTS),
        ]
    ),
    COLORS: (
        "red green blue, r g b, diffusered diffusegreen diffuseblue, colorr colorg colorb, "
        "colourr colourg colourb, rf gf bf, scalarred scalargreen scalarblue"
    ),
    NORMALS: "nx ny nz, normalx normaly normalz, normals0 normals1 normals2",
    (RADIUS,): "radius",
}
_UNIT_AND_PUNCTUATION = re.compile(r"[(\[].*|[\W_]")
_JOINED_UNIT = re.compile(rf"(?<=\w)[\W_](?:{UNITS})$", re.IGNORECASE)
# Floats that run from 0 to 1 overshoot a little after filtering or a change of colour space.
_MAX_OVERSHOOT = 0.5
# A 16-bit cloud that peaks below this is less likely than 8-bit colours with one wrong value.
_MIN_UINT16_PEAK = 1024


def _normalize_name(name: str) -> str:
    """The name in lower case, without punctuation or a bracketed unit."""
    return _UNIT_AND_PUNCTUATION.sub("", name.lower())


def _normalize_names(names: Sequence[str]) -> list[str]:
    """The normalised names. A unit, as in `x_m`, is stripped only if no other columns hold positions."""
    normalized = [_normalize_name(name) for name in names]
    if _match_group(POSITIONS, normalized):
        return normalized
    return [_normalize_name(_JOINED_UNIT.sub("", name)) for name in names]


def _match_group(group: tuple[str, ...], normalized: list[str]) -> dict[str, int]:
    """The column index of each name in a group, under its first alias that is complete; else empty."""
    for alias in map(str.split, _ALIASES[group].split(",")):
        if all(name in normalized for name in alias):
            return dict(zip(group, map(normalized.index, alias), strict=True))
    return {}


def match_columns(names: Sequence[str]) -> dict[str, int]:
    """The index of each recognised column, by canonical name. A group of three is complete or absent."""
    normalized = _normalize_names(names)
    return {name: i for group in _ALIASES for name, i in _match_group(group, normalized).items()}


def is_position_name(name: str) -> bool:
    return _normalize_name(name) in _ALIASES[POSITIONS].replace(",", "").split()


def up_axis(names: Sequence[str]) -> str:
    """The up axis that the names of the position columns imply: z for surveyors' names, and else y."""
    normalized = _normalize_names(names)
    x, y, z = (normalized[i] for i in _match_group(POSITIONS, normalized).values())
    return "z" if f"{x} {y}" in _EASTING_NORTHING or z in _HEIGHTS else "y"


def unused_columns(names: Sequence[str], indices: Mapping[str, int]) -> tuple[str, ...]:
    """The names of the columns that are not read, except for padding and pandas' unnamed index."""
    return tuple(name for i, name in enumerate(names) if i not in indices.values() and name.strip("_"))


def require_positions(names: Sequence[str], where: object) -> dict[str, int]:
    """The result of `match_columns`, or an `InputError` if positions are missing or a column is ambiguous."""
    indices, normalized = match_columns(names), _normalize_names(names)
    if POSITIONS[0] not in indices:
        found = ", ".join(names)[:200]
        raise InputError(f"{where}: a cloud needs the columns x, y and z; found {found!r}; rename them")
    for canonical, index in indices.items():
        if normalized.count(normalized[index]) > 1:
            first, second = (names[i][:60] for i in (index, normalized.index(normalized[index], index + 1)))
            problem = f"the columns {first!r} and {second!r} may both be {canonical}; rename one"
            raise InputError(
                f"{where}: {f'the column {first!r} is named twice' if first == second else problem}"
            )
    return indices


def from_columns(path: Path, columns: Columns, lines: NDArray[np.int64] | None = None) -> Cloud:
    """Builds a cloud from columns with canonical names. `lines` are a text's line numbers, for messages."""

    def group(names: Sequence[str], dtype: type[np.floating]) -> NDArray[Any] | None:
        if names[0] not in columns:
            return None
        with np.errstate(over="ignore", invalid="ignore"):
            values = np.stack([columns[name] for name in names], 1, dtype=dtype)
            values *= 1  # quiets a signalling NaN, which would have NumPy warn at every later step
        return values

    def where(row: int) -> str:
        return f"{path}: point {row + 1:,}" if lines is None else f"{path}:{lines[row]}"

    positions, colors = group(POSITIONS, np.float64), group(COLORS, np.float32)
    normals, radii = group(NORMALS, np.float32), group([RADIUS], np.float32)
    assert positions is not None
    if colors is not None:
        _normalize_colors(path, colors, columns[COLORS[0]].dtype, where)
    return Cloud(
        positions,
        colors,
        normals if normals is not None and normals.any() else None,
        None if radii is None else radii[:, 0],
    )


def to_columns(cloud: Cloud) -> Columns:
    """A cloud's columns for writing. Colours become uint8, which is what other programs expect."""
    colors = (
        None if cloud.colors is None else np.rint(np.nan_to_num(cloud.colors) * UINT8_MAX).astype(np.uint8)
    )
    groups: dict[tuple[str, ...], NDArray[Any] | None] = {
        POSITIONS: cloud.compact_positions(),
        COLORS: colors,
        NORMALS: cloud.normals,
        (RADIUS,): cloud.radii,
    }
    return {
        name: column
        for names, array in groups.items()
        if array is not None
        for name, column in zip(names, array.reshape(-1, len(names)).T, strict=True)
    }


def _normalize_colors(
    path: Path, colors: NDArray[np.float32], stored: np.dtype[Any], where: Callable[[int], str]
) -> None:
    """Scales colours to 0..1 in place.

    The range is inferred from the values, since 8-bit colours turn up in 16-bit fields and in floats.
    """
    if stored.kind == "i" and stored.itemsize == 1:  # some writers declare bytes as signed
        colors %= UINT8_MAX + 1
    finite = np.where(np.isfinite(colors), colors, 0) if stored.kind == "f" else colors
    low, high = finite.min(initial=0), finite.max(initial=0)
    if (
        low < -_MAX_OVERSHOOT
        or high > UINT16_MAX
        or (stored.kind == "f" and UINT8_MAX < high < _MIN_UINT16_PEAK)
    ):
        invalid = low if low < -_MAX_OVERSHOOT else high
        raise InputError(
            f"{where(int((finite == invalid).argmax()) // 3)}: has a colour value of {invalid:g}; "
            f"colours run from 0 to 1, to {UINT8_MAX} or to {UINT16_MAX}"
        )
    if stored.kind != "f" or high > 1 + _MAX_OVERSHOOT:
        colors /= UINT8_MAX if high <= UINT8_MAX else UINT16_MAX
    if clipped := int((abs(colors - 0.5) > 0.5 + 0.5 / UINT8_MAX).any(1).sum()):
        warnings.warn(
            f"{path}: clipped the colours of {clipped:,} point(s) to the range 0 to 1", stacklevel=2
        )
    colors.clip(0, 1, colors)
