"""What the columns of a text without a header are, judged by their number and their values."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from renderkit.errors import InputError
from renderkit.io.clouds.columns import BYTE, COLORS, NORMALS, POSITIONS, WORD

Table = NDArray[np.float64]

# What may follow x y z, by the number of columns: colours, normals, and `.` for an intensity, alpha or class.
_LAYOUTS = {
    3: [""],
    4: ["."],
    5: [".."],
    6: ["rgb", "nnn"],
    7: [".rgb", "rgb.", ".nnn", "nnn."],
    9: ["rgbnnn", "nnnrgb"],
    10: [".rgbnnn", "rgb.nnn", "rgbnnn.", ".nnnrgb", "nnn.rgb", "nnnrgb."],
}
_NAMED_BY_SUFFIX = {(".xyzrgb", 6): "rgb", (".xyzn", 6): "nnn"}
_USUAL_IN_PTS = ("rgb", ".rgb", ".rgbnnn")
_UNIT_TOLERANCE = 0.02  # normals written with two decimals
_SAMPLE_ROWS = 50_000
_HINT = "name them in a first row, such as 'x y z intensity r g b nx ny nz'"


@dataclass(frozen=True)
class _Layout:
    letters: str

    def places(self, triple: str) -> list[int]:
        at = self.letters.find(triple)
        return [] if at < 0 else [len(POSITIONS) + at + step for step in range(3)]

    @property
    def colors(self) -> list[int]:
        return self.places("rgb")

    @property
    def normals(self) -> list[int]:
        return self.places("nnn")

    @property
    def columns(self) -> dict[str, int]:
        groups = {POSITIONS: [0, 1, 2], COLORS: self.colors, NORMALS: self.normals}
        return {name: at for names, places in groups.items() for name, at in zip(names, places, strict=False)}

    def __str__(self) -> str:
        names = {at: name for name, at in self.columns.items()}
        return repr(" ".join(names.get(at, "other") for at in range(len(POSITIONS) + len(self.letters))))


def judge_columns(table: Table, suffix: str, where: str) -> dict[str, int]:
    """The places of the columns, under our names. `where` is the first row."""
    width = table.shape[1]
    if letters := _NAMED_BY_SUFFIX.get((suffix, width)):
        return _Layout(letters).columns
    if width not in _LAYOUTS:
        raise InputError(f"{where}: cannot tell what {width} columns without a header are; {_HINT}")
    sample = table[:: len(table) // _SAMPLE_ROWS + 1]
    sample = sample[np.isfinite(sample[:, : len(POSITIONS)]).all(1)]
    layouts = [_Layout(letters) for letters in _LAYOUTS[width]]
    usual = [layout for layout in layouts if suffix == ".pts" and layout.letters in _USUAL_IN_PTS]
    with np.errstate(all="ignore"):
        scores = {
            layout: _score(layout, sample, layout in usual) for layout in layouts if _fits(layout, sample)
        }
    best = [layout for layout, score in scores.items() if score == max(scores.values())] or usual
    if not best:
        raise InputError(
            f"{where}: the values after x y z are neither colours (from 0 to 1, {BYTE} or {WORD}) "
            f"nor unit normals; {_HINT}"
        )
    if len(best) > 1:
        raise InputError(f"{where}: the columns may be {_either(best)}; {_HINT}")
    return best[0].columns


def _either(layouts: Iterable[_Layout]) -> str:
    return " or ".join(map(str, layouts))


def _known(sample: Table, places: list[int]) -> Table:
    values = sample[:, places]
    return np.asarray(values[np.isfinite(values).all(1)])


def _whole(values: Table) -> bool:
    return bool((values == values.round()).all())


def _fits(layout: _Layout, sample: Table) -> bool:
    colors, normals = _known(sample, layout.colors), _known(sample, layout.normals)
    lengths = np.linalg.norm(normals, axis=1)
    return bool(
        (colors >= 0).all()
        and (colors <= (WORD if _whole(colors) else BYTE)).all()
        and ((lengths == 0) | (abs(lengths - 1) < _UNIT_TOLERANCE)).all()
    )


def _score(layout: _Layout, sample: Table, usual: bool) -> tuple[bool, ...]:
    """The evidence for a layout that fits, the strongest first."""
    colors, normals = _known(sample, layout.colors), _known(sample, layout.normals)
    others = sample[:, [len(POSITIONS) + at for at, letter in enumerate(layout.letters) if letter == "."]]
    constant = others.size > 0 and bool((others == others[:1]).all())
    one_range = len(np.unique((colors > BYTE).any(0))) < 2
    return (
        not _whole(normals) or bool((normals < 0).any()),  # colours have unit length only if they are pure
        _whole(colors) or bool((colors <= 1).all()),  # levels have fractions only after averaging
        usual,
        one_range,
        bool(layout.colors) or bool(normals.any()),  # zeros are black, or stand for missing normals
        constant and "rgb." in layout.letters and others[0, 0] == _full(colors),  # an opaque alpha
        constant,
    )


def _full(colors: Table) -> int:
    return next(full for full in (1, BYTE, WORD) if colors.max(initial=0) <= full)
