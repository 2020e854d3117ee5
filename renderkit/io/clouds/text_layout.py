"""Inferring the columns of a text cloud that has no header, from their number and their values."""

import numpy as np

from renderkit.errors import InputError
from renderkit.io.clouds.columns import COLORS, NORMALS, POSITIONS, UINT8_MAX, UINT16_MAX
from renderkit.io.clouds.text_rows import Table

# What may follow x y z: a colour, a normal (uvw), and `.` for an intensity, alpha or class.
_LAYOUTS = ["", ".", "..", "rgb", "uvw", ".rgb", "rgb.", ".uvw", "uvw.", "rgbuvw", "uvwrgb"]
_LAYOUTS += [".rgbuvw", "rgb.uvw", "rgbuvw.", ".uvwrgb", "uvw.rgb", "uvwrgb."]
_LAYOUTS_BY_SUFFIX = {".xyzrgb": ["rgb"], ".xyzn": ["uvw"], ".pts": [".", "rgb", ".rgb", ".rgbuvw"]}
_NAMES = dict(zip("xyzrgbuvw.", (*POSITIONS, *COLORS, *NORMALS, "other"), strict=True))
_UNIT_TOLERANCE = 0.02  # normals written with two decimals
_SAMPLE_ROWS = 50_000
_MIN_SEQUENTIAL_IDS, _MIN_MAP_COORDINATE = 5, 100
_LAS_CLASSES = range(1, 32)  # not 0, which is as likely to be the blue of a ramp from red to green


def infer_columns(table: Table, suffix: str, where: str) -> list[str]:
    """A name for each column. Raises unless exactly one layout suits the values best."""
    sample = table[:: len(table) // _SAMPLE_ROWS + 1]
    sample = sample[np.isfinite(sample[:, : len(POSITIONS)]).all(1)]
    layouts = [layout for layout in _LAYOUTS if len(POSITIONS) + len(layout) == table.shape[1]]
    conventional = [layout for layout in layouts if layout in _LAYOUTS_BY_SUFFIX.get(suffix, ())]
    hint = "name the columns in a first row, such as 'x y z intensity r g b nx ny nz'"
    with np.errstate(all="ignore"):
        if not conventional and _may_begin_with_ids(sample):
            raise InputError(
                f"{where}: the first column holds whole numbers, and may be x or the points' ids; name the "
                "columns in a first row, such as 'id northing easting z' or 'x y z intensity'"
            )
        candidates = [] if conventional and suffix != ".pts" else layouts
        scores = {
            layout: score
            for layout in candidates
            if (score := _score(layout, sample, layout in conventional))
        }
    best = [layout for layout, score in scores.items() if score == max(scores.values())] or conventional
    names = [[_NAMES[letter] for letter in f"xyz{layout}"] for layout in best]
    if not layouts:
        raise InputError(f"{where}: cannot tell what {table.shape[1]} columns without a header are; {hint}")
    if not names:
        raise InputError(f"{where}: the values after x y z are neither colours nor unit normals; {hint}")
    if len(names) > 1:
        raise InputError(
            f"{where}: the columns may be {' or '.join(repr(' '.join(n)) for n in names)}; {hint}"
        )
    return names[0]


def _all_integers(values: Table) -> bool:
    return bool((values == values.round()).all())


def _may_begin_with_ids(sample: Table) -> bool:
    """Whether the first column could as well be point ids as x. Surveyors put an id before the position."""
    if sample.shape[1] == len(POSITIONS):
        return False
    first, middle, fourth = sample[:, 0], sample[:, 1:3], sample[:, 3]
    if not _all_integers(first) or (first < 0).any() or 2 * len(np.unique(first)) <= len(first):
        return False
    if sample.shape[1] in (6, 9) and (
        _all_integers(fourth) or (abs(fourth) <= 1).all()
    ):  # no column is spare
        return False
    increasing = len(first) >= _MIN_SEQUENTIAL_IDS and (np.diff(first) > 0).all()
    georeferenced = abs(middle).min() > max(first.max(), _MIN_MAP_COORDINATE)
    return bool(increasing or georeferenced or not (_all_integers(middle[:, 0]) or _all_integers(fourth)))


def _score(layout: str, sample: Table, conventional: bool) -> tuple[bool, ...]:
    """The evidence for a layout, the strongest first; empty if the values rule it out."""
    parts = (
        sample[:, [index for index, c in enumerate(layout, 3) if c in part]] for part in ("rgb", "uvw", ".")
    )
    colors, normals, others = (part[np.isfinite(part).all(1)] for part in parts)
    lengths, peak = np.linalg.norm(normals, axis=1), colors.max(initial=0)
    is_unit = ((lengths == 0) | (abs(lengths - 1) < _UNIT_TOLERANCE)).all()
    if not is_unit or (colors < 0).any() or peak > (UINT16_MAX if _all_integers(colors) else UINT8_MAX):
        return ()
    opaque = next(full for full in (1, UINT8_MAX, UINT16_MAX) if peak <= full)
    return (
        not _all_integers(normals)
        or bool((normals < 0).any()),  # colours have unit length only if they are pure
        _all_integers(colors) or bool(peak <= 1),  # 8-bit values have fractions only after averaging
        conventional,
        len(np.unique((colors > UINT8_MAX).any(0))) < 2,  # the channels share one range
        "rgb" in layout or bool(normals.any()),  # zeros are black, or stand for missing normals
        "rgb." in layout and bool((others == opaque).all()),
        # A constant column.
        len(np.unique(others)) == 1 and ("rgb." not in layout or others[0, 0] in _LAS_CLASSES),
    )
