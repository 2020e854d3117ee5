"""PyTorch3D's batch of point clouds."""

from renderkit.compat.pytorch3d.structures.pointclouds import (
    Pointclouds,
    join_pointclouds_as_batch,
    join_pointclouds_as_scene,
)

__all__ = ["Pointclouds", "join_pointclouds_as_batch", "join_pointclouds_as_scene"]
