"""PyTorch3D's point rasteriser, compositors and renderer."""

from renderkit.compat.pytorch3d.renderer.points.compositor import AlphaCompositor, NormWeightedCompositor
from renderkit.compat.pytorch3d.renderer.points.rasterize_points import rasterize_points
from renderkit.compat.pytorch3d.renderer.points.rasterizer import (
    PointFragments,
    PointsRasterizationSettings,
    PointsRasterizer,
)
from renderkit.compat.pytorch3d.renderer.points.renderer import PointsRenderer, PulsarPointsRenderer

__all__ = [
    "AlphaCompositor",
    "NormWeightedCompositor",
    "PointFragments",
    "PointsRasterizationSettings",
    "PointsRasterizer",
    "PointsRenderer",
    "PulsarPointsRenderer",
    "rasterize_points",
]
