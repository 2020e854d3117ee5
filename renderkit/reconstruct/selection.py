"""The rows of an input that pass `convert`'s filters, and how many each filter dropped."""

import warnings
from collections import Counter
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from renderkit.errors import InputError
from renderkit.io.aabb import in_aabb, in_sphere
from renderkit.reconstruct.options import ConvertOptions

Mask = NDArray[np.bool_]

# The words for each key of the summary's `dropped`. An option's name goes in the braces.
_REASONS = {
    "not_finite": ("not finite", ""),
    "crop": ("outside {}", "crop"),
    "crop_sphere": ("outside {}", "crop_sphere"),
    "opacity": ("below {}", "min_opacity"),
    "invisible": ("invisible", ""),
    "floaters": ("floater(s)", ""),
    "needles": ("needle(s)", ""),
    "smears": ("smear(s)", ""),
    "count": ("beyond {}", "count"),
}
_ALWAYS_COUNTED = "not_finite", "crop", "opacity"


class Selection:
    """A mask of the rows that are kept. A dropped row is counted under the first reason that applied."""

    def __init__(self, finite: Mask, path: Path, noun: str) -> None:
        """Starts without the rows that are not `finite`, and warns of them."""
        self.keep = np.ones_like(finite)
        self.dropped = dict.fromkeys(_ALWAYS_COUNTED, 0)
        self.drop("not_finite", ~finite)
        if count := self.dropped["not_finite"]:
            warnings.warn(f"{path}: skipped {count:,} {noun}(s) with a NaN or infinite value", stacklevel=2)

    @property
    def count(self) -> int:
        return int(self.keep.sum())

    def drop(self, reason: str, rows: Mask) -> None:
        self.dropped[reason] = int((self.keep & rows).sum())
        self.keep &= ~rows

    def crop(self, positions: NDArray[np.floating], options: ConvertOptions) -> None:
        """Drops the rows outside the box and the sphere that the options have."""
        if box := options.crop:
            self.drop("crop", ~in_aabb(positions, box[:3], box[3:]))
        if sphere := options.crop_sphere:
            self.drop("crop_sphere", ~in_sphere(positions, sphere[:3], sphere[3]))


def total_dropped(selections: list[Selection]) -> dict[str, int]:
    """The counts of all the inputs together, by reason."""
    total = Counter[str]()
    for selection in selections:
        total.update(selection.dropped)
    return {reason: total[reason] for reason in _REASONS if reason in total}


def describe_dropped(dropped: dict[str, int], options: ConvertOptions) -> str:
    """The counts as text, such as `3 outside --crop, 20 floater(s)`."""
    words = {reason: text.format(options.label(option)) for reason, (text, option) in _REASONS.items()}
    return ", ".join(f"{count:,} {words[reason]}" for reason, count in dropped.items() if count)


def require_rows(selections: list[Selection], paths: list[Path], noun: str, options: ConvertOptions) -> None:
    """Raises an `InputError` if the filters have left nothing."""
    if not any(selection.count for selection in selections):
        reasons = describe_dropped(total_dropped(selections), options) or "it has none"
        raise InputError(f"{', '.join(map(str, paths))}: no {noun}s are left to write ({reasons})")
