"""A capture in memory."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from renderkit.io.captures.lens import Lens
from renderkit.io.captures.tone_curve import ToneCurve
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
    dynamic_mask: Path | None = None
    """instant-ngp's mask of what moved: whatever is not black is ignored."""
    crop_radius: float | None = None
    """In the pixels of `lens`: what lies further than this from the photo's centre is ignored."""
    face: str | None = None
    """Which perspective view of a panorama it is, once that has been cut. `viewmat` is then the face's."""
    tone_curve: ToneCurve | None = None
    """How linear floats come to 8 bits. Without one, they are taken as display values from 0 to 1."""

    @property
    def masked(self) -> bool:
        return bool(self.mask or self.dynamic_mask or self.crop_radius)

    @property
    def files(self) -> list[Path]:
        return [path for path in (self.photo, self.mask, self.dynamic_mask) if path]


@dataclass(frozen=True, eq=False)
class Capture:
    folder: Path
    format: str
    """`colmap` or `transforms`."""
    shots: list[Shot]
    """Those that have a photo, sorted by its listed path; at least one."""
    points: Cloud | None
    """The finite ones, in the cameras' coordinates."""
    missing: int
    """How many listed photos were not found."""
    files: tuple[Path, ...]
    """The files of poses and points that were read."""


@dataclass(frozen=True, eq=False)
class Photo:
    levels: NDArray[np.uint8]
    """sRGB `(H, W, 3)`, or premultiplied `(H, W, 4)` if a pixel is not opaque. It keeps the distortion."""
    weights: NDArray[np.uint8] | None
    """`(H, W)`, from the masks: 0 is ignored and 255 counts in full."""
    lens: Lens
    """Scaled to these pixels."""
    up: tuple[float, float] = (0.0, -1.0)
    """The direction in these pixels, x right and y down, that the EXIF orientation calls up."""
    full_size: tuple[int, int] = (0, 0)
    """Width and height in the file."""
    dropped: dict[str, float] = field(default_factory=dict)
    """The fractions of its pixels that were clipped or left out, by the reason, as a warning words it."""
