"""Differentiable torch ops over the compiled kernels.

Images are float32 `(H, W, C)` with row 0 on top and pixel centres at +0.5. The device is the tensors'.
"""

from renderkit.ops.camera import Camera, Rays
from renderkit.ops.capacity import IntersectionCapacity
from renderkit.ops.frame import Frame, GeometryFrame
from renderkit.ops.gaussians2d import gaussians2d
from renderkit.ops.gaussians3d import gaussians3d
from renderkit.ops.grouping import group
from renderkit.ops.hashgrid import hashgrid
from renderkit.ops.mvp import mvp
from renderkit.ops.point_search import farthest_points, knn
from renderkit.ops.points import Fragments, points
from renderkit.ops.spheres import spheres
from renderkit.ops.ssim import ssim

__all__ = [
    "Camera",
    "Fragments",
    "Frame",
    "GeometryFrame",
    "IntersectionCapacity",
    "Rays",
    "farthest_points",
    "gaussians2d",
    "gaussians3d",
    "group",
    "hashgrid",
    "knn",
    "mvp",
    "points",
    "spheres",
    "ssim",
]
