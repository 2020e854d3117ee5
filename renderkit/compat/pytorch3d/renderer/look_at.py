"""The poses of cameras that face a point."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from renderkit.compat.pytorch3d.batching import Device, as_batch, broadcast_batches


def camera_position_from_spherical_angles(
    distance: Any, elevation: Any, azimuth: Any, degrees: bool = True, device: Device = "cpu"
) -> Tensor:
    """Positions `(N, 3)` at an elevation above the xz plane, and an azimuth from +z towards +x."""
    distance, elevation, azimuth = _batches(
        (), device, distance=distance, elevation=elevation, azimuth=azimuth
    )
    if degrees:
        elevation, azimuth = elevation.deg2rad(), azimuth.deg2rad()
    directions = [elevation.cos() * azimuth.sin(), elevation.sin(), elevation.cos() * azimuth.cos()]
    positions: Tensor = distance[:, None] * torch.stack(directions, 1)
    return positions


def look_at_rotation(
    camera_position: Any, at: Any = ((0, 0, 0),), up: Any = ((0, 1, 0),), device: Device = "cpu"
) -> Tensor:
    """The `R` `(N, 3, 3)` of cameras that face `at`. Looking exactly along `up` takes another axis."""
    position, at, up = _batches((3,), device, camera_position=camera_position, at=at, up=up)
    forward = normalize(at - position)
    left = torch.linalg.cross(up, forward)
    other_up = one_hot(forward.abs().argmin(1), 3).to(forward.dtype)
    left = normalize(
        left.where(left.norm(dim=1, keepdim=True) > 1e-12, torch.linalg.cross(other_up, forward))
    )
    return torch.stack([left, torch.linalg.cross(forward, left), forward], 2)


def look_at_view_transform(
    dist: Any = 1.0,
    elev: Any = 0.0,
    azim: Any = 0.0,
    degrees: bool = True,
    eye: Any = None,
    at: Any = ((0, 0, 0),),
    up: Any = ((0, 1, 0),),
    device: Device = "cpu",
) -> tuple[Tensor, Tensor]:
    """The `R` and `T` of cameras that face `at`, from `eye` or else from a distance and angles about `at`."""
    if eye is None:
        offset = camera_position_from_spherical_angles(dist, elev, azim, degrees, device)
        offset, at = _batches((3,), device, angles=offset, at=at)
        eye = at + offset
    eye, at, up = _batches((3,), device, eye=eye, at=at, up=up)
    R = look_at_rotation(eye, at, up, device)
    return R, -(R * eye[..., None]).sum(1)


def _batches(shape: tuple[int, ...], device: Device, **values: Any) -> list[Tensor]:
    return broadcast_batches(**{name: as_batch(name, value, shape, device) for name, value in values.items()})
