"""Interpolation through keyframes, of NumPy arrays or of tensors, whose gradients it keeps."""

import bisect
from collections.abc import Sequence
from typing import Any, TypeVar

_Array = TypeVar("_Array")


def find_segment(times: Sequence[float], time: float) -> tuple[int, float]:
    """The index of the knot before `time`, and the fraction of the way to the next, clamped to 0 to 1."""
    index = bisect.bisect_left(times, time, 1, len(times) - 1) - 1
    return index, min(max((time - times[index]) / (times[index + 1] - times[index]), 0), 1)


def monotone_cubic(times: Sequence[float], knots: Sequence[_Array], time: float) -> _Array:
    """The value of a monotone cubic Hermite spline through `knots` at the rising `times`.

    It never overshoots, so a repeated value is held, and it is constant outside the times. The tangent at a
    knot is the harmonic mean of the secants on its two sides, or 0 if they differ in sign.
    """
    index, t = find_segment(times, time)
    if t in (0, 1):
        return knots[index + round(t)]
    values: Sequence[Any] = knots

    def slope(first: int) -> Any:
        return (values[first + 1] - values[first]) / (times[first + 1] - times[first])

    secant = slope(index)
    start = _tangent(slope(index - 1), secant) if index else secant
    end = _tangent(secant, slope(index + 1)) if index + 2 < len(times) else secant
    bend = (1 - t) * (start - secant) - t * (end - secant)
    value: _Array = values[index] + t * (times[index + 1] - times[index]) * (secant + (1 - t) * bend)
    return value


def _tangent(before: Any, after: Any) -> Any:
    is_monotone = before * after > 0
    return 2 * before * (after * is_monotone / ((before + after) * is_monotone + ~is_monotone))
