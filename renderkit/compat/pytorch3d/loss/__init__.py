"""PyTorch3D's loss between point clouds."""

from renderkit.compat.pytorch3d.loss.chamfer import chamfer_distance

__all__ = ["chamfer_distance"]
