"""PyTorch3D's point cloud tools on renderkit's kernels, under the names of its modules."""

from renderkit.compat.pytorch3d import loss, ops, renderer, structures, transforms
from renderkit.compat.pytorch3d.loss import chamfer_distance
from renderkit.compat.pytorch3d.ops import ball_query, knn_gather, knn_points, sample_farthest_points
from renderkit.compat.pytorch3d.renderer import (
    AlphaCompositor,
    CamerasBase,
    FoVOrthographicCameras,
    FoVPerspectiveCameras,
    NormWeightedCompositor,
    OrthographicCameras,
    PerspectiveCameras,
    PointFragments,
    PointsRasterizationSettings,
    PointsRasterizer,
    PointsRenderer,
    alpha_composite,
    camera_position_from_spherical_angles,
    look_at_rotation,
    look_at_view_transform,
    norm_weighted_sum,
    rasterize_points,
    weighted_sum,
)
from renderkit.compat.pytorch3d.structures import (
    Pointclouds,
    join_pointclouds_as_batch,
    join_pointclouds_as_scene,
)
from renderkit.compat.pytorch3d.transforms import Transform3d

__all__ = [
    "AlphaCompositor",
    "CamerasBase",
    "FoVOrthographicCameras",
    "FoVPerspectiveCameras",
    "NormWeightedCompositor",
    "OrthographicCameras",
    "PerspectiveCameras",
    "PointFragments",
    "Pointclouds",
    "PointsRasterizationSettings",
    "PointsRasterizer",
    "PointsRenderer",
    "Transform3d",
    "alpha_composite",
    "ball_query",
    "camera_position_from_spherical_angles",
    "chamfer_distance",
    "join_pointclouds_as_batch",
    "join_pointclouds_as_scene",
    "knn_gather",
    "knn_points",
    "look_at_rotation",
    "look_at_view_transform",
    "loss",
    "norm_weighted_sum",
    "ops",
    "rasterize_points",
    "renderer",
    "sample_farthest_points",
    "structures",
    "transforms",
    "weighted_sum",
]
