"""Signed coordinate axes by name, as a scene's `up` gives them."""

from collections.abc import Sequence
from typing import Literal, cast, get_args

Axis = Literal["x", "y", "z", "-x", "-y", "-z"]


def nearest_axis(up: Axis | Sequence[float]) -> Axis:
    """The signed axis that a direction is closest to."""
    if isinstance(up, str):
        return up
    value, letter = max(zip(up, "xyz", strict=True), key=lambda pair: abs(pair[0]))
    return cast(Axis, "-" * (value < 0) + letter)


def axis_vector(name: str) -> list[float]:
    """The unit vector of an axis such as `-y`, `Z` or `+z`. Raises `ValueError` for any other text."""
    if (axis := name.strip().lower().removeprefix("+")) not in get_args(Axis):
        raise ValueError(f"expected [x, y, z] or one of {', '.join(get_args(Axis))}, got {name!r}")
    return [(-1.0 if axis[0] == "-" else 1.0) if letter == axis[-1] else 0.0 for letter in "xyz"]
