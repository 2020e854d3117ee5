"""Statistics of arrays for `renderkit info`, as data and as text."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from renderkit.cli.printing import format_table
from renderkit.io.images.buffer import Floats


def finite_statistics(values: Floats) -> dict[str, float | None]:
    """The minimum, mean and maximum of the finite values, or None for each if there are none."""
    finite = values[np.isfinite(values)]
    if not finite.size:
        return dict.fromkeys(("min", "mean", "max"))
    return {
        "min": float(finite.min()),
        "mean": float(finite.mean(dtype=np.float64)),
        "max": float(finite.max()),
    }


def format_numbers(*values: float | None) -> list[str]:
    return ["-" if value is None else f"{value:.5g}" for value in values]


def format_bounds(bounds: list[list[float]] | None) -> str:
    """Formats a box's two corners, with as many extra digits as map coordinates need to show its size."""
    if not bounds:
        return ""
    size = max(high - low for low, high in zip(*bounds, strict=True))
    magnitude = max(abs(value) for corner in bounds for value in corner)
    digits = 5 + (min(max(int(math.log10(magnitude / size)), 0), 10) if 0 < size < math.inf else 0)
    return " to ".join(f"({', '.join(f'{value:.{digits}g}' for value in corner)})" for corner in bounds)


def summarize_arrays(arrays: Mapping[str, Floats]) -> tuple[dict[str, dict[str, Any]], str]:
    """The shape and statistics of each array, as data and as a table."""
    parameters: dict[str, dict[str, Any]] = {
        name: {"shape": list(array.shape), **finite_statistics(array)} for name, array in arrays.items()
    }
    rows = [
        [name, "x".join(map(str, entry["shape"])), *format_numbers(entry["min"], entry["mean"], entry["max"])]
        for name, entry in parameters.items()
    ]
    return parameters, format_table([["parameter", "shape", "min", "mean", "max"], *rows])


def summarize_channels(values: Floats) -> tuple[dict[str, list[float | None]], str]:
    """The statistics of each channel, as data and as a table."""
    channels = [finite_statistics(values[..., index]) for index in range(values.shape[-1])]
    by_statistic = {name: [channel[name] for channel in channels] for name in channels[0]}
    return by_statistic, format_table(
        [[name, *format_numbers(*numbers)] for name, numbers in by_statistic.items()]
    )
