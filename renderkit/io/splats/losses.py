"""Counting what a compact format cannot hold, for the warning that writing it gives."""

import math
import warnings
from collections import Counter
from pathlib import Path

import numpy as np

from renderkit.io import DEFAULT_BLUR
from renderkit.io.splats.blocks import blocks
from renderkit.io.splats.model import Y0, Splats

# For each array that a format clips: the least and the greatest value, and the slack that is only rounding.
_RANGES: dict[str, dict[str, tuple[float, float, float]]] = {
    "compressed ply": {"scales": (math.exp(-20), math.inf, 0), "harmonics": (-4, 4, 0)},
    "splat": {"colors": (0, 1, 0.002)},
    "spz": {
        "colors": (0.5 - Y0 / 0.3, 0.5 + Y0 / 0.3, 0.004),
        "scales": (math.exp(-10), math.exp(255 / 16 - 10), 1e-6),
        "harmonics": (-1, 1, 0.03),
    },
}


def warn_of_losses(path: Path, name: str, splats: Splats) -> None:
    """Warns of every loss in the format `name` but that of precision."""
    ranges, clipped = _RANGES.get(name, {}), Counter[str]()
    has_harmonics = bool(splats.degree) and name != "splat"
    for block in blocks(splats.count if ranges else 0):
        arrays = splats.select(block).arrays()
        if not has_harmonics:  # a negative colour is drawn as 0 anyway
            arrays["colors"] = np.maximum(arrays["colors"], 0)
        for key, (low, high, slack) in ranges.items():
            outside = (arrays[key] < low - slack) | (arrays[key] > high + slack)
            clipped[key] += int(outside.reshape(len(outside), -1).any(1).sum())
    losses = [
        f"clips {key.replace('colors', 'colours')} to [{ranges[key][0]:.3g}, {ranges[key][1]:.3g}] "
        f"in {count:,} splat(s)"
        for key, count in clipped.items()
        if count
    ]
    if name == "splat":
        if count := int(splats.harmonics.any((1, 2)).sum()):
            losses.append(f"drops the harmonics of {count:,} splat(s)")
        settings = ["`antialiased: true`"] * splats.antialiased
        settings += [f"`blur: {splats.blur:g}`"] * (splats.blur != DEFAULT_BLUR)
        if settings:
            losses.append(f"cannot state {' or '.join(settings)}")
    if losses:
        warnings.warn(f"{path}: this format {'; '.join(losses)}. A plain .ply keeps all", stacklevel=3)
