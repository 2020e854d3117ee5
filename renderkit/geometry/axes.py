"""Signed coordinate axes by name, as a scene's `up` gives them."""

from collections.abc import Sequence
from typing import Literal, cast

Axis = Literal["x", "y", "z", "-x", "-y", "-z"]


def nearest_axis(up: Axis | Sequence[float]) -> Axis:
    """The signed axis that a direction is closest to."""
    if isinstance(up, str):
        return up
    value, letter = max(zip(up, "xyz", strict=True), key=lambda pair: abs(pair[0]))
    return cast(Axis, "-" * (value < 0) + letter)
