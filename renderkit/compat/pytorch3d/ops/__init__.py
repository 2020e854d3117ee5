"""PyTorch3D's searches in point clouds."""

from renderkit.compat.pytorch3d.ops.ball_query import ball_query
from renderkit.compat.pytorch3d.ops.knn import knn_gather, knn_points
from renderkit.compat.pytorch3d.ops.sample_farthest_points import sample_farthest_points

__all__ = ["ball_query", "knn_gather", "knn_points", "sample_farthest_points"]
