"""A capture in memory."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from renderkit.io.captures.lens import Lens
from renderkit.io.clouds import Cloud


@dataclass(frozen=True, eq=False)
class Shot:
    name: str
    """Unique in its capture; a relative POSIX path with no `..`."""
    photo: Path
    mask: Path | None
    viewmat: NDArray[np.float64]
    """`(4, 4)`, rigid, from the capture's own coordinates to the camera's: x right, y down, z forward."""
    lens: Lens
    """As the file states it, which may be for a larger size than the photo's."""
    split: str | None = None
    """`train`, `val` or `test`, if the capture divides its photos."""


@dataclass(frozen=True, eq=False)
class Capture:
    folder: Path
    format: str
    """`colmap` or `transforms`."""
    shots: list[Shot]
    """Those that have a photo, sorted by name; at least one."""
    points: Cloud | None
    """The finite ones, in the cameras' coordinates."""
    missing: int
    """How many listed photos were not found."""
    files: tuple[Path, ...]
    """The files of poses and points that were read."""


@dataclass(frozen=True, eq=False)
class Photo:
    levels: NDArray[np.uint8]
    """`(H, W, 3)`, or premultiplied `(H, W, 4)` if a pixel is not opaque. It keeps the lens's distortion."""
    weights: NDArray[np.uint8] | None
    """`(H, W)`, from the mask: 0 is ignored and 255 counts in full."""
    lens: Lens
    """Scaled to these pixels."""
    up: tuple[float, float] = (0.0, -1.0)
    """The direction in these pixels, x right and y down, that the EXIF orientation calls up."""
