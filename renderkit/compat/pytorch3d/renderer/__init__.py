"""PyTorch3D's cameras and point renderer."""

from renderkit.compat.pytorch3d.renderer.cameras import (
    CamerasBase,
    FoVOrthographicCameras,
    FoVPerspectiveCameras,
    OrthographicCameras,
    PerspectiveCameras,
    camera_position_from_spherical_angles,
    look_at_rotation,
    look_at_view_transform,
)
from renderkit.compat.pytorch3d.renderer.compositing import alpha_composite, norm_weighted_sum, weighted_sum
from renderkit.compat.pytorch3d.renderer.points import (
    AlphaCompositor,
    NormWeightedCompositor,
    PointFragments,
    PointsRasterizationSettings,
    PointsRasterizer,
    PointsRenderer,
    PulsarPointsRenderer,
    rasterize_points,
)

__all__ = [
    "AlphaCompositor",
    "CamerasBase",
    "FoVOrthographicCameras",
    "FoVPerspectiveCameras",
    "NormWeightedCompositor",
    "OrthographicCameras",
    "PerspectiveCameras",
    "PointFragments",
    "PointsRasterizationSettings",
    "PointsRasterizer",
    "PointsRenderer",
    "PulsarPointsRenderer",
    "alpha_composite",
    "camera_position_from_spherical_angles",
    "look_at_rotation",
    "look_at_view_transform",
    "norm_weighted_sum",
    "rasterize_points",
    "weighted_sum",
]
