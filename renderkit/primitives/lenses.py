"""A camera's geometry in torch, for sizes, shading and rays. A batch axis on the camera carries through."""

import torch
from torch import Tensor

from renderkit.ops import Camera


def dot(first: Tensor, second: Tensor) -> Tensor:
    """Along the last axis, which is kept. A matrix product would be rounded by autocast and TF32."""
    return (first * second).sum(-1, keepdim=True)


def in_camera(positions: Tensor, viewmat: Tensor) -> Tensor:
    """`([B,] N, 3)`, in the camera's axes."""
    return dot(positions[:, None], viewmat[..., None, :3, :3])[..., 0] + viewmat[..., None, :3, 3]


def focal_length(camera: Camera) -> Tensor:
    """`([B,] 1)`: the geometric mean of fx and fy."""
    return (camera.K[..., 0, :1] * camera.K[..., 1, 1:2]).abs().sqrt()


def camera_scale(camera: Camera) -> Tensor:
    """`([B,] 1)`: the view matrix's uniform scale, which is the camera's units in one of the world's."""
    return camera.viewmat[..., :3, :3].square().sum(-1).mean(-1, keepdim=True).sqrt()


def pixel_sizes(positions: Tensor, camera: Camera, near: float) -> Tensor:
    """`([B,] N)` or `([B,] 1)`: the world units that a pixel spans at each position, from `near` on."""
    focal = focal_length(camera) * camera_scale(camera)
    if camera.model == "ortho":
        return focal.reciprocal()
    if camera.model == "fisheye":
        distances = in_camera(positions, camera.viewmat).norm(dim=-1)
    else:
        axis = camera.viewmat[..., 2, :]
        distances = (positions * axis[..., None, :3]).sum(-1) + axis[..., 3:]
    sizes: Tensor = distances.clamp(min=near) / focal
    return sizes


def pixel_rays(camera: Camera) -> tuple[Tensor, Tensor]:
    """Each pixel's origin and unit direction in the camera's axes. They broadcast to `([B,] H, W, 3)`."""
    intrinsics = camera.K[..., None, None]
    columns, rows = (torch.arange(length, device=camera.K.device) + 0.5 for length in camera[2:4])
    x, y = torch.broadcast_tensors(
        (columns - intrinsics[..., 0, 2, :, :]) / intrinsics[..., 0, 0, :, :],
        (rows[:, None] - intrinsics[..., 1, 2, :, :]) / intrinsics[..., 1, 1, :, :],
    )
    aside = torch.stack([x, y, torch.zeros_like(x)], -1)
    forward = torch.eye(3, device=x.device)[2]
    if camera.model == "ortho":
        return aside, forward
    if camera.model == "fisheye":
        angle = aside.norm(dim=-1, keepdim=True)
        return torch.zeros_like(forward), aside * (angle / torch.pi).sinc() + forward * angle.cos()
    return torch.zeros_like(forward), torch.nn.functional.normalize(aside + forward, dim=-1)
