"""Pixel rays and pixel footprints of a camera, in torch. A batch axis on the camera carries through."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from renderkit.geometry.tensor_math import dot

if TYPE_CHECKING:
    from renderkit.ops import Camera


# A fisheye's ray that looks sideways or back has no depth, and is taken to have this much z.
_MIN_FORWARD = 1e-3


def world_to_camera(positions: Tensor, viewmat: Tensor) -> Tensor:
    """World positions `([B,] N, 3)` in camera space."""
    return dot(positions[..., None, :], viewmat[..., None, :3, :3])[..., 0] + viewmat[..., None, :3, 3]


def focal_length(camera: Camera) -> Tensor:
    """The geometric mean of fx and fy, `([B,] 1)`."""
    return (camera.K[..., 0, :1] * camera.K[..., 1, 1:2]).abs().sqrt()


def camera_scale(camera: Camera) -> Tensor:
    """The view matrix's uniform scale, `([B,] 1)`: camera units per world unit."""
    return camera.viewmat[..., :3, :3].square().sum(-1).mean(-1, keepdim=True).sqrt()


def pixel_footprints(positions: Tensor, camera: Camera, near: float) -> Tensor:
    """A pixel's size in world units at each position, `([B,] N)` or `([B,] 1)`. Depth clamps at `near`."""
    focal = focal_length(camera) * camera_scale(camera)
    if camera.model == "ortho":
        return focal.reciprocal()
    if camera.model == "fisheye":
        distances = world_to_camera(positions, camera.viewmat).norm(dim=-1)
    else:
        axis = camera.viewmat[..., 2, :]
        distances = (positions * axis[..., None, :3]).sum(-1) + axis[..., 3:]
    sizes: Tensor = distances.clamp(min=near) / focal
    return sizes


def pixel_rays(camera: Camera) -> tuple[Tensor, Tensor]:
    """Each pixel's ray origin and unit direction in camera space. They broadcast to `([B,] H, W, 3)`."""
    intrinsics = camera.K[..., None, None]
    columns, rows = (torch.arange(length, device=camera.K.device) + 0.5 for length in camera[2:4])
    x, y = torch.broadcast_tensors(
        (columns - intrinsics[..., 0, 2, :, :]) / intrinsics[..., 0, 0, :, :],
        (rows[:, None] - intrinsics[..., 1, 2, :, :]) / intrinsics[..., 1, 1, :, :],
    )
    lateral = torch.stack([x, y, torch.zeros_like(x)], -1)
    forward = torch.eye(3, device=x.device)[2]
    if camera.model == "ortho":
        return lateral, forward
    if camera.model == "fisheye":
        angle = lateral.norm(dim=-1, keepdim=True)
        return torch.zeros_like(forward), lateral * (angle / torch.pi).sinc() + forward * angle.cos()
    return torch.zeros_like(forward), torch.nn.functional.normalize(lateral + forward, dim=-1)


def depth_rays(camera: Camera) -> tuple[Tensor, Tensor]:
    """The rays of `pixel_rays`, scaled so that origin + depth x direction has that camera z."""
    origins, directions = pixel_rays(camera)
    return origins, directions / directions[..., 2:].clamp(min=_MIN_FORWARD)


def ray_lengths(camera: Camera) -> Tensor:
    """Each pixel's distance along its ray for a unit of camera z. It broadcasts to `([B,] H, W)`."""
    lengths: Tensor = depth_rays(camera)[1].norm(dim=-1)
    return lengths


def unproject(depth: Tensor, camera: Camera) -> Tensor:
    """The world positions `(H, W, 3)` of one depth map's pixels. The view matrix must be rigid."""
    origins, directions = depth_rays(camera)
    offsets = origins + depth[..., None] * directions - camera.viewmat[:3, 3]
    x, y, z = (offsets[..., k, None] * camera.viewmat[k, :3] for k in range(3))
    return x + y + z


def project_points(points: Tensor, camera: Camera) -> Tensor:
    """The pixel coordinates `(..., 2)` of camera-space points, for one camera. NaN outside its image."""
    xy, z = points[..., :2], points[..., 2:]
    if camera.model == "fisheye":
        radius = xy.norm(dim=-1, keepdim=True).clamp(min=1e-12)
        xy = xy * (radius.atan2(z) / radius)
    elif camera.model == "pinhole":
        xy = xy / z
    pixels = xy * camera.K.diagonal()[:2] + camera.K[:2, 2]
    inside = (z > 0) & (pixels >= 0) & (pixels < pixels.new_tensor([camera.width, camera.height]))
    return pixels.where(inside.all(-1, keepdim=True), torch.nan)
