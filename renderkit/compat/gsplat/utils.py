"""gsplat's small tensor functions, in plain torch, and its older PLY writer."""

import math
import os
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from renderkit.compat.gsplat.exporter import encode_plain_ply, finite_columns
from renderkit.compat.gsplat.strategy.base import Params
from renderkit.geometry.rotations import quat_to_rotmat
from renderkit.geometry.tensor_math import dot
from renderkit.io.splats.data import SH_C0
from renderkit.io.writing import write_bytes


def save_ply(splats: Params, dir: str | os.PathLike[str], colors: Tensor | None = None) -> None:
    """Writes a PLY, with zero normals, to the file `dir`. RGB `colors`, `(N, 3)`, replace `sh0` and `shN`."""
    if colors is None:
        sh0, shN = splats["sh0"], splats["shN"]
    else:
        sh0 = (colors.reshape(-1, 1, 3) - 0.5) / SH_C0
        shN = sh0[:, :0]
    columns = finite_columns(
        splats["means"], splats["scales"], splats["quats"], splats["opacities"], sh0, shN
    )
    write_bytes(Path(dir), encode_plain_ply(columns, normals=True))


def normalized_quat_to_rotmat(quat: Tensor) -> Tensor:
    """Rotation matrices `(..., 3, 3)` from wxyz quaternions `(..., 4)`."""
    if quat.shape[-1:] != (4,):
        raise ValueError(f"quat: expected shape (..., 4), got {tuple(quat.shape)}")
    return quat_to_rotmat(quat.reshape(-1, 4)).view(*quat.shape[:-1], 3, 3)


def log_transform(x: Tensor) -> Tensor:
    """sign(x) log(1 + |x|)."""
    return x.sign() * x.abs().log1p()


def inverse_log_transform(y: Tensor) -> Tensor:
    """The inverse of `log_transform`."""
    return y.sign() * y.abs().expm1()


def depth_to_points(depths: Tensor, camtoworlds: Tensor, Ks: Tensor, z_depth: bool = True) -> Tensor:
    """The world positions `(..., H, W, 3)` of the pixel centres of pinhole cameras.

    Args:
        depths: `(..., H, W, 1)`: camera z, or without `z_depth` the distance along the ray.
        camtoworlds, Ks: `(..., 4, 4)` and `(..., 3, 3)`.
    """
    if depths.ndim < 3 or depths.shape[-1] != 1:
        raise ValueError(f"depths: expected shape (..., H, W, 1), got {tuple(depths.shape)}")
    rows, columns = (torch.arange(side, device=depths.device) + 0.5 for side in depths.shape[-3:-1])
    pixels = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1)
    poses, intrinsics = camtoworlds[..., None, None, :, :], Ks[..., None, None, :, :]
    slopes = (pixels - intrinsics[..., :2, 2]) / intrinsics.diagonal(0, -2, -1)[..., :2]
    rays = dot(poses[..., :3, :3], functional.pad(slopes, (0, 1), value=1.0)[..., None, :])[..., 0]
    return poses[..., :3, 3] + depths * (rays if z_depth else functional.normalize(rays, dim=-1))


def depth_to_normal(depths: Tensor, camtoworlds: Tensor, Ks: Tensor, z_depth: bool = True) -> Tensor:
    """World normals `(..., H, W, 3)` that face the camera, by central differences. The border's are zero."""
    points = depth_to_points(depths, camtoworlds, Ks, z_depth)
    down = points[..., 2:, 1:-1, :] - points[..., :-2, 1:-1, :]
    right = points[..., 1:-1, 2:, :] - points[..., 1:-1, :-2, :]
    normals = torch.zeros_like(points)
    normals[..., 1:-1, 1:-1, :] = functional.normalize(torch.linalg.cross(down, right), dim=-1)
    return normals


def get_projection_matrix(
    znear: float, zfar: float, fovX: float, fovY: float, device: str | torch.device = "cuda"
) -> Tensor:
    """A perspective matrix for z forward, which takes depths to 0..1. The fields of view are in radians."""
    depth_scale = zfar / (zfar - znear)
    rows = [
        [1 / math.tan(fovX / 2), 0, 0, 0],
        [0, 1 / math.tan(fovY / 2), 0, 0],
        [0, 0, depth_scale, -znear * depth_scale],
        [0, 0, 1, 0],
    ]
    return torch.tensor(rows, device=device)
