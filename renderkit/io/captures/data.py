"""A capture in memory: its posed images, its SfM points, and a decoded photo."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from renderkit.io.captures.intrinsics import Intrinsics
from renderkit.io.captures.tone_curve import ToneCurve
from renderkit.io.clouds import Cloud


@dataclass(frozen=True, eq=False)
class PosedImage:
    """A photo's files, pose and intrinsics. `read_photo` decodes its pixels."""

    name: str
    """A relative POSIX path with no `..`, unique in its capture."""
    path: Path
    mask_path: Path | None
    viewmat: NDArray[np.float64]
    """`(4, 4)`, the rigid world-to-camera transform. The camera has x right, y down and z forward."""
    intrinsics: Intrinsics
    """The intrinsics in the pose file, which may be for a larger size than the photo's."""
    split: str | None = None
    """`train`, `val` or `test`, if the capture has splits."""
    dynamic_mask_path: Path | None = None
    """instant-ngp's mask of moving objects: whatever is not black is ignored."""
    crop_radius: float | None = None
    """The distance from the photo's centre beyond which it is masked, in the pixels of `intrinsics`."""
    face: str | None = None
    """The cube face, if this is one perspective view of a panorama. `viewmat` is then the face's."""
    tone_curve: ToneCurve | None = None
    """The encoding of linear floats in 8 bits. Without one, floats are display values from 0 to 1."""
    priors: Mapping[str, Path] = field(default_factory=dict)
    """The files of its `depth` and `normal` maps, if it has any."""
    depth_unit: float | None = None
    """The length that the pose file gives a depth map's value of 1."""

    @property
    def masked(self) -> bool:
        return bool(self.mask_path or self.dynamic_mask_path or self.crop_radius)

    @property
    def files(self) -> list[Path]:
        return [path for path in (self.path, self.mask_path, self.dynamic_mask_path) if path]


@dataclass(frozen=True, eq=False)
class PosedCamera:
    """A camera that the renderer can draw: one with no distortion."""

    name: str
    """Its photo's name in its capture, with a panorama's face after it; empty if it has none."""
    model: str
    """`pinhole`, `fisheye` or `ortho`."""
    size: tuple[int, int]
    K: NDArray[np.float64]
    viewmat: NDArray[np.float64]
    split: str | None = None
    time: float | None = None
    """In seconds."""


@dataclass(frozen=True, eq=False)
class Capture:
    """A multi-view dataset as read from disk: posed images, and optionally SfM points."""

    folder: Path
    format: str
    """`colmap` or `transforms`."""
    images: list[PosedImage]
    """The images whose photo was found, sorted by listed path; at least one."""
    points: Cloud | None
    """The finite SfM points, in the same world coordinates as the poses."""
    missing: int
    """How many listed photos were not found."""
    files: tuple[Path, ...]
    """The files of poses and points that were read."""
    background: list[float] | None = None
    """The colour that its images were rendered over, if it says."""
    is_rendered: bool = False
    """Whether its transforms.json is an unchanged render, so that its maps' meaning is known."""


@dataclass(frozen=True, eq=False)
class Photo:
    """A decoded photo, resized but not undistorted."""

    pixels: NDArray[np.uint8]
    """sRGB `(H, W, 3)`, or premultiplied `(H, W, 4)` if any pixel is not opaque."""
    mask: NDArray[np.uint8] | None
    """`(H, W)`, all masks combined: 0 is ignored, and 255 has full weight."""
    intrinsics: Intrinsics
    """The intrinsics, scaled to these pixels."""
    up: tuple[float, float] = (0.0, -1.0)
    """The direction in these pixels, x right and y down, that the EXIF orientation calls up."""
    full_size: tuple[int, int] = (0, 0)
    """Width and height in the file."""
    dropped: dict[str, float] = field(default_factory=dict)
    """The fraction of pixels that were clipped or masked out, keyed by the reason as a warning words it."""
