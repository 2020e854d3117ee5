"""Converts a frame's colour, alpha and depth to images for saving or display."""

from collections.abc import Iterable

import numpy as np
import torch

from renderkit.io.images.buffer import ImageBuffer
from renderkit.ops import Frame
from renderkit.scene.module import Scene, frame_to_image

DepthRange = tuple[float, float]

# The grey level of the furthest depth, which sets it apart from the black of empty pixels.
_FAR_GRAY = 0.1
_PERCENTILES = (1, 99)
# A lower bound on far / near, so that a flat wall does not show its rounding errors.
_MIN_DEPTH_RATIO = 1.01
_SAMPLES = 65_536


def depth_range(frames: Iterable[Frame]) -> DepthRange:
    """The 1st and 99th percentile of the covered pixels' depths, as the range of a depth visualisation."""
    covered = (frame.depth[frame.depth > 0] for frame in frames)
    depths = torch.cat([depths[:: len(depths) // _SAMPLES + 1].cpu() for depths in covered]).numpy()
    near, far = np.percentile(depths, _PERCENTILES).tolist() if len(depths) else (0.0, 0.0)
    return near, max(far, near * _MIN_DEPTH_RATIO)


def output_images(
    scene: Scene, frame: Frame, outputs: Iterable[str], depths: DepthRange | None
) -> dict[str, ImageBuffer]:
    """The named outputs as images. Depth is mapped to grey over `depths`, or is raw if that is None."""
    if depths is not None:
        frame = frame._replace(depth=_depth_to_gray(frame.depth, *depths))
    return {
        name: frame_to_image(scene, frame)
        if name == "color"
        else ImageBuffer(getattr(frame, name)[..., None].contiguous().cpu().numpy(), is_float=True)
        for name in outputs
    }


def _depth_to_gray(depth: torch.Tensor, near: float, far: float) -> torch.Tensor:
    """Maps depth linearly from white at `near` to dark grey at `far`. Empty pixels are black."""
    fraction = ((depth - near) / (far - near)).clamp(0, 1) if far > near else 0.0
    return (depth > 0) * (1 - (1 - _FAR_GRAY) * fraction)
