"""Interpolation through keyframes."""

from collections.abc import Callable

import numpy as np

from renderkit.geometry.sim3 import Float64Array


def monotone_cubic(times: Float64Array, values: Float64Array) -> Callable[[float], Float64Array]:
    """A monotone cubic Hermite spline through `values` `(K, ...)` at the rising `times` `(K,)`.

    It never overshoots, so a repeated value is held, and it is constant outside the times. The tangent at a
    knot is the harmonic mean of the secants on its two sides, or 0 if they differ in sign.
    """
    spans = np.diff(times)
    secants = (np.diff(values, axis=0).T / spans).T
    before, after = np.concatenate([secants[:1], secants]), np.concatenate([secants, secants[-1:]])
    tangents = np.divide(2 * before * after, before + after, np.zeros_like(before), where=before * after > 0)

    def evaluate(time: float) -> Float64Array:
        index = int(np.searchsorted(times[1:-1], time))
        t = np.clip((time - times[index]) / spans[index], 0, 1)
        bend = (1 - t) * (tangents[index] - secants[index]) - t * (tangents[index + 1] - secants[index])
        value: Float64Array = values[index] + t * spans[index] * (secants[index] + (1 - t) * bend)
        return value

    return evaluate
