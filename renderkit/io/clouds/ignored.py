"""Warnings about data in a point cloud's file that a render, or a converted file, leaves out."""

import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from renderkit.io.clouds.columns import UINT8_MAX, UINT16_MAX
from renderkit.io.clouds.data import Cloud
from renderkit.io.ply import describe_ignored

_MESH_ELEMENTS = ("face", "edge", "tristrips")
_OPACITY = re.compile(r"(.*[\W_])?(alpha|opacity)", re.IGNORECASE)
_COLOR = re.compile(r"(.*[\W_])?(red|green|blue|rgba?|colou?rs?|gr[ae]y)([\W_].*)?|[rgb]", re.IGNORECASE)
# In 8-bit steps: above the error of six decimals, and below one 16-bit step.
_ROUNDING_TOLERANCE = 1e-3


def is_trivial_alpha(alpha: NDArray[Any]) -> bool:
    """Whether an alpha column carries no information: it is opaque throughout, or all zeros."""
    return any((alpha == value).all() for value in (0, 1, UINT8_MAX, UINT16_MAX))


def warn_not_rendered(path: Path, cloud: Cloud) -> None:
    """Warns about those ignored columns and elements that could have changed the image."""
    columns = [
        name
        for name in cloud.ignored_columns
        if _OPACITY.fullmatch(name) or (cloud.colors is None and _COLOR.fullmatch(name))
    ]
    elements = {name: count for name, count in cloud.ignored_elements.items() if name in _MESH_ELEMENTS}
    if parts := describe_ignored(columns, elements):
        warnings.warn(f"{path}: its points are rendered without {'; '.join(parts)}", stacklevel=2)


def warn_not_written(path: Path, cloud: Cloud, *, stores_up: bool) -> None:
    """Warns about everything in the cloud's source that the file written at `path` lacks."""
    parts = describe_ignored(cloud.ignored_columns, cloud.ignored_elements)
    if cloud.colors is not None:
        scaled = cloud.colors * UINT8_MAX
        if rounded := int((~(abs(scaled - np.rint(scaled)) < _ROUNDING_TOLERANCE)).any(1).sum()):
            parts.append(f"the exact colours of {rounded:,} point(s), which are rounded to 8 bits")
    if cloud.up != "y" and not stores_up:
        parts.append(f"which axis is up, so render it with `up: {cloud.up}`")
    if parts:
        warnings.warn(f"{path}: does not keep {'; '.join(parts)}", stacklevel=2)
