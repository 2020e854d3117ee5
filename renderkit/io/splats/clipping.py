"""The warning that counts what a compact splat format clips or drops in writing."""

import warnings
from collections import Counter
from pathlib import Path

import numpy as np

from renderkit.io import DEFAULT_BLUR
from renderkit.io.splats.blocks import row_blocks
from renderkit.io.splats.data import Splats
from renderkit.io.splats.formats import Format


def warn_clipped_or_dropped(path: Path, format: Format, splats: Splats) -> None:
    """Warns about everything that writing in `format` loses, apart from quantisation error."""
    ranges, clipped = format.codec.CLIP_RANGES, Counter[str]()
    has_sh = bool(splats.degree) and format.stores_sh
    for block in row_blocks(splats.count if ranges else 0):
        arrays = splats.select(block).arrays()
        if not has_sh:  # without SH, a negative colour renders as 0 anyway
            arrays["colors"] = np.maximum(arrays["colors"], 0)
        for key, (low, high, tolerance) in ranges.items():
            outside = (arrays[key] < low - tolerance) | (arrays[key] > high + tolerance)
            clipped[key] += int(outside.reshape(len(outside), -1).any(1).sum())
    problems = [
        f"clips {key.replace('colors', 'colours')} to [{ranges[key].low:.3g}, {ranges[key].high:.3g}] "
        f"in {count:,} splat(s)"
        for key, count in clipped.items()
        if count
    ]
    if not format.stores_sh and (count := int(splats.harmonics.any((1, 2)).sum())):
        problems.append(f"drops the spherical harmonics of {count:,} splat(s)")
    if not format.stores_filter:
        settings = ["`antialiased: true`"] * splats.antialiased
        settings += [f"`blur: {splats.blur:g}`"] * (splats.blur != DEFAULT_BLUR)
        if settings:
            problems.append(f"cannot state {' or '.join(settings)}")
    if problems:
        warnings.warn(f"{path}: this format {'; '.join(problems)}. A plain .ply keeps all", stacklevel=3)
