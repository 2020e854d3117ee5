"""Conversion between a `Cloud` and named columns, which is how every format stores one."""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from renderkit.errors import InputError
from renderkit.io.clouds.model import Cloud

Columns = Mapping[str, NDArray[Any]]

POSITIONS, COLORS, NORMALS, RADIUS = ("x", "y", "z"), ("red", "green", "blue"), ("nx", "ny", "nz"), "radius"
BYTE, WORD = 255, 65_535

UNITS = r"[u\u00b5\u03bcmck]?m|ft|usft|in|meters?|metres?|feet"

# Surveyors' names, which also say that z is up.
_COMPASS = ("easting northing", "east north", "e n")
_HEIGHTS = ("elevation", "elev", "height", "rl", "altitude", "alt")
# Each group's accepted names after `_normalize_name`, in order of preference.
_SPELLINGS = {
    POSITIONS: ", ".join(
        [
            "x y z, posx posy posz, positionx positiony positionz, points0 points1 points2",
            "xcoord ycoord zcoord, xcoordinate ycoordinate zcoordinate",
            *(f"{plan} {height}" for plan in _COMPASS for height in ("z", "up", *_HEIGHTS, "h", "level")),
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
_OVERSHOOT = 0.5
# A 16-bit cloud that peaks below this is less likely than 8-bit colours with one wrong value.
_DARKEST_WORD = 1024


def _plain(name: str) -> str:
    """The name in lower case, without punctuation or a bracketed unit."""
    return _UNIT_AND_PUNCTUATION.sub("", name.lower())


def _plain_names(names: Sequence[str]) -> list[str]:
    """The normalised names. A unit, as in `x_m`, is stripped only if no other columns hold positions."""
    plain = [_plain(name) for name in names]
    return plain if _find(POSITIONS, plain) else [_plain(_JOINED_UNIT.sub("", name)) for name in names]


def _find(group: tuple[str, ...], plain: list[str]) -> dict[str, int]:
    """The column index of each name in a group, under its first alias that is complete; else empty."""
    for spelling in map(str.split, _SPELLINGS[group].split(",")):
        if all(name in plain for name in spelling):
            return dict(zip(group, map(plain.index, spelling), strict=True))
    return {}


def recognise(names: Sequence[str]) -> dict[str, int]:
    """The index of each recognised column, by canonical name. A group of three is complete or absent."""
    plain = _plain_names(names)
    return {name: at for group in _SPELLINGS for name, at in _find(group, plain).items()}


def names_a_position(name: str) -> bool:
    return _plain(name) in _SPELLINGS[POSITIONS].replace(",", "").split()


def up_axis(names: Sequence[str]) -> str:
    """The up axis that the names of the position columns imply: z for surveyors' names, and else y."""
    plain = _plain_names(names)
    x, y, z = (plain[at] for at in _find(POSITIONS, plain).values())
    return "z" if f"{x} {y}" in _COMPASS or z in _HEIGHTS else "y"


def unused(names: Sequence[str], places: Mapping[str, int]) -> tuple[str, ...]:
    """The names of the columns that are not read, except for padding and pandas' unnamed index."""
    return tuple(name for at, name in enumerate(names) if at not in places.values() and name.strip("_"))


def require_positions(names: Sequence[str], where: object) -> dict[str, int]:
    """The result of `match_columns`, or an `InputError` if positions are missing or a column is ambiguous."""
    places, plain = recognise(names), _plain_names(names)
    if POSITIONS[0] not in places:
        found = ", ".join(names)[:200]
        raise InputError(f"{where}: a cloud needs the columns x, y and z; found {found!r}; rename them")
    for ours, place in places.items():
        if plain.count(plain[place]) > 1:
            first, second = (names[at][:60] for at in (place, plain.index(plain[place], place + 1)))
            fault = f"the columns {first!r} and {second!r} may both be {ours}; rename one"
            raise InputError(
                f"{where}: {f'the column {first!r} is named twice' if first == second else fault}"
            )
    return places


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
        _scale_colors(path, colors, columns[COLORS[0]].dtype, where)
    return Cloud(
        positions,
        colors,
        normals if normals is not None and normals.any() else None,
        None if radii is None else radii[:, 0],
    )


def to_columns(cloud: Cloud) -> Columns:
    """A cloud's columns for writing. Colours become uint8, which is what other programs expect."""
    colors = None if cloud.colors is None else np.rint(np.nan_to_num(cloud.colors) * BYTE).astype(np.uint8)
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


def _scale_colors(
    path: Path, colors: NDArray[np.float32], stored: np.dtype[Any], where: Callable[[int], str]
) -> None:
    """Scales colours to 0..1 in place.

    The range is inferred from the values, since 8-bit colours turn up in 16-bit fields and in floats.
    """
    if stored.kind == "i" and stored.itemsize == 1:  # some writers declare bytes as signed
        colors %= BYTE + 1
    finite = np.where(np.isfinite(colors), colors, 0) if stored.kind == "f" else colors
    low, high = finite.min(initial=0), finite.max(initial=0)
    if low < -_OVERSHOOT or high > WORD or (stored.kind == "f" and BYTE < high < _DARKEST_WORD):
        odd = low if low < -_OVERSHOOT else high
        raise InputError(
            f"{where(int((finite == odd).argmax()) // 3)}: has a colour value of {odd:g}; "
            f"colours run from 0 to 1, to {BYTE} or to {WORD}"
        )
    if stored.kind != "f" or high > 1 + _OVERSHOOT:
        colors /= BYTE if high <= BYTE else WORD
    if clipped := int((abs(colors - 0.5) > 0.5 + 0.5 / BYTE).any(1).sum()):
        warnings.warn(
            f"{path}: clipped the colours of {clipped:,} point(s) to the range 0 to 1", stacklevel=2
        )
    colors.clip(0, 1, colors)
