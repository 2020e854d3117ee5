"""Converts a frame's outputs to images for saving or display."""

from collections.abc import Collection, Iterable

import numpy as np
import torch

from renderkit.io.images.buffer import ImageBuffer
from renderkit.ops import Frame, GeometryFrame
from renderkit.scene.module import Scene, frame_to_image

DepthRange = tuple[float, float]

DEPTH_OUTPUTS = ("depth", "surface_depth")

# The grey level of the furthest depth, which sets it apart from the black of empty pixels.
_FAR_GRAY = 0.1
_PERCENTILES = (1, 99)
# A lower bound on far / near, so that a flat wall does not show its rounding errors.
_MIN_DEPTH_RATIO = 1.01
_SAMPLES = 65_536
NORMAL_MAP_AXES = (1.0, -1.0, -1.0)
"""From the camera's axes to those of a normal map, and back: x right, y up and z towards the viewer."""
MIN_SURFACE_ALPHA = 0.5
"""A normal map, and a data set's depth map, are black where the alpha is no more than this."""


def needs_geometry(outputs: Collection[str]) -> bool:
    """Whether any of the outputs is one that only a `GeometryFrame` has."""
    return not set(outputs) <= set(Frame._fields)


def depth_range(frames: Iterable[Frame | GeometryFrame]) -> DepthRange:
    """The 1st and 99th percentile of the covered pixels' depths, as the range of a depth visualisation."""
    covered = (frame.depth[frame.depth > 0] for frame in frames)
    depths = torch.cat([depths[:: len(depths) // _SAMPLES + 1].cpu() for depths in covered]).numpy()
    near, far = np.percentile(depths, _PERCENTILES).tolist() if len(depths) else (0.0, 0.0)
    return near, max(far, near * _MIN_DEPTH_RATIO)


def output_images(
    scene: Scene,
    frame: Frame | GeometryFrame,
    outputs: Iterable[str],
    depths: DepthRange | None,
    *,
    raw: bool = False,
) -> dict[str, ImageBuffer]:
    """The named outputs as images.

    Depth is mapped to grey over `depths`, if there are any. Normals are a normal map's colours over
    black, unless `raw`.
    """

    def to_image(name: str) -> ImageBuffer:
        if name == "color":
            return frame_to_image(scene, Frame(*frame[:3]))
        values = getattr(frame, name)
        if name in DEPTH_OUTPUTS and depths is not None:
            values = _depth_to_gray(values, *depths)
        if name == "normal" and not raw:
            is_covered = (frame.alpha > MIN_SURFACE_ALPHA) & values.any(2)
            values = (values * values.new_tensor(NORMAL_MAP_AXES) + 1) / 2 * is_covered[..., None]
        return ImageBuffer(torch.atleast_3d(values).contiguous().cpu().numpy(), is_float=True)

    return {name: to_image(name) for name in outputs}


def _depth_to_gray(depth: torch.Tensor, near: float, far: float) -> torch.Tensor:
    """Maps depth linearly from white at `near` to dark grey at `far`. Empty pixels are black."""
    fraction = ((depth - near) / (far - near)).clamp(0, 1) if far > near else 0.0
    return (depth > 0) * (1 - (1 - _FAR_GRAY) * fraction)
