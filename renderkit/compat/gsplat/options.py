"""The types in which gsplat's trainers declare the options of `rasterization`."""

from dataclasses import dataclass
from enum import Enum
from typing import Literal

CameraModel = Literal["pinhole", "ortho", "fisheye", "ftheta", "lidar"]
RasterizeMode = Literal["classic", "antialiased"]
RenderMode = Literal["RGB", "D", "ED", "RGB+D", "RGB+ED"]


class RollingShutterType(Enum):
    """The order in which a sensor is read. renderkit renders `GLOBAL` alone."""

    ROLLING_TOP_TO_BOTTOM = 0
    ROLLING_LEFT_TO_RIGHT = 1
    ROLLING_BOTTOM_TO_TOP = 2
    ROLLING_RIGHT_TO_LEFT = 3
    GLOBAL = 4


@dataclass
class RendererConfig:
    """A choice among gsplat 1.6's kernels, which all give one image."""


class RendererConfig_MixedBatch(RendererConfig):
    """Selects gsplat's mixed-batch kernels. renderkit draws the same image for every choice."""


class RendererConfig_ParallelBatch(RendererConfig):
    """Selects gsplat's parallel-batch kernels. renderkit draws the same image for every choice."""
