"""Normals and unbiased depth from blended planes, after PGSR (Chen et al., 2024).

Each primitive has a plane n · p + d = 0 in camera space, with n facing the camera. A rasteriser blends
(n, d) as four channels. The result is a plane again, whatever the coverage, and the surface is where the
pixel's ray meets it. So a slanted disc has the depth of each of its points, and not that of its centre.
"""

import torch
from torch import Tensor

from renderkit.geometry.camera_rays import depth_rays, world_to_camera
from renderkit.geometry.tensor_math import cofactor_matrix, dot
from renderkit.ops.camera import Camera

PLANE_CHANNELS = 4

# Added to a Gaussian's variances, as a fraction of their sum, so that a scale may be zero.
_MIN_VARIANCE = 1e-8
# A ray with a smaller -n · r grazes the plane, and its depth falls back towards the expected one.
_MIN_SLOPE = 0.05
_MAX_DEPTH_RATIO = 1.5
_TINY = 1e-36


def gaussian_planes(means: Tensor, quats: Tensor, scales: Tensor, visible: Tensor, camera: Camera) -> Tensor:
    """`([B,] N, 4)`: the plane on which rays near each Gaussian's centre meet its peak density.

    Its normal is -Σ⁻¹ v for the view direction v (RaDe-GS, Zhang et al., 2024): the shortest axis of a flat
    Gaussian, and the direction to the camera for a round one. Those that are not `visible` may hold NaN.
    """
    means, quats, scales = (array.where(visible[..., None], 1) for array in (means, quats, scales))
    cofactors = cofactor_matrix(camera.viewmat[..., None, :3, :3])
    cofactors = _rescale(cofactors.flatten(-2)).unflatten(-1, (3, 3))
    points, quats = world_to_camera(means, camera.viewmat), normalize(_rescale(quats))
    directions = _matvec(cofactors.mT, _rescale(_view_directions(points, camera)))
    variances = _rescale(scales).square()
    variances = variances / variances.detach().sum(-1, keepdim=True).clamp(min=1) + _MIN_VARIANCE
    local = _rotate(-quats[..., :1], quats[..., 1:], directions) / variances
    normals = -normalize(_matvec(cofactors, _rotate(quats[..., :1], quats[..., 1:], local)))
    return torch.cat([normals, -dot(normals, points)], -1)


def point_planes(positions: Tensor, normals: Tensor, camera: Camera) -> Tensor:
    """`([B,] N, 4)`: the planes of points with unoriented normals. A zero normal faces the camera."""
    points = world_to_camera(positions.nan_to_num(0, 0, 0), camera.viewmat)
    directions = _view_directions(points, camera)
    normals = _matvec(camera.viewmat[..., None, :3, :3], _rescale(normals))
    normals = normalize(normals.where(normals.any(-1, keepdim=True), _rescale(directions)))
    normals = normals.where(dot(normals, directions) < 0, -normals)
    return torch.cat([normals, -dot(normals, points)], -1)


def append_channels(*arrays: Tensor) -> Tensor:
    """Concatenates along the last axis, broadcasting any batch axis."""
    rows = max((array.shape[:-1] for array in arrays), key=len)
    return torch.cat([array.expand(*rows, -1) for array in arrays], -1)


def surface_depth_limit(expected_depth: Tensor) -> Tensor:
    """The depth from which a Gaussian is no part of a pixel's surface. It passes no gradient.

    A glimpse of a distant sky through a surface would otherwise move that surface by much of its depth.
    """
    depth = expected_depth.detach()
    return depth + (_MAX_DEPTH_RATIO - 1) * depth.abs()


def resolve_planes(blended: Tensor, expected_depth: Tensor, camera: Camera) -> tuple[Tensor, Tensor]:
    """The normals and the surface depth of blended planes `([B,] H, W, 4)`."""
    normal, distance = blended.split(3, -1)
    inv_length, (origins, directions) = _inverse_length(normal), depth_rays(camera)
    normal = normal * inv_length
    offset = distance * inv_length + dot(normal, origins + expected_depth[..., None] * directions)
    return normal, expected_depth + (offset / (-dot(normal, directions)).clamp(min=_MIN_SLOPE))[..., 0]


def depth_to_normals(depth: Tensor, camera: Camera) -> Tensor:
    """`([B,] H, W, 3)`: the normals of a depth map, and zero where it is.

    At a silhouette, the neighbour with the nearer depth stands for the pixel's surface.
    """
    origins, directions = depth_rays(camera)
    points, tangents = origins + depth[..., None] * directions, []
    for axis, fallback in ((-3, (0.0, 1.0, 0.0)), (-2, (1.0, 0.0, 0.0))):
        beyond = torch.zeros_like(points.narrow(axis, 0, 1))
        padded, length = torch.cat([beyond, points, beyond], axis), points.shape[axis]
        before, after = padded.narrow(axis, 0, length), padded.narrow(axis, 2, length)
        # Each side's weight is the other side's step, and all of it if that side is empty.
        steps = [
            (side - points).detach().norm(dim=-1, keepdim=True).where(side[..., 2:] > 0, torch.inf)
            for side in (before, after)
        ]
        weight = (1 / (1 + (steps[1] / steps[0]) ** 4)).nan_to_num(0.5)
        tangent = (points - before).lerp(after - points, weight)
        tangents.append(tangent.where(steps[0].minimum(steps[1]) < torch.inf, points.new_tensor(fallback)))
    normals = normalize(torch.linalg.cross(*map(_rescale, tangents)))
    return normals.where(dot(normals, directions) < 0, -normals) * (depth[..., None] > 0)


def normalize(vectors: Tensor) -> Tensor:
    """Unit vectors along the last axis. A zero vector stays zero, and passes no gradient."""
    return vectors * _inverse_length(vectors)


def _inverse_length(vectors: Tensor) -> Tensor:
    squares = dot(vectors, vectors)
    return squares.where(squares > _TINY, torch.inf).rsqrt()


def _rescale(vectors: Tensor) -> Tensor:
    """The vectors over their largest component, as a constant, so that no product overflows."""
    return vectors / vectors.detach().abs().amax(-1, keepdim=True).clamp(min=_TINY)


def _view_directions(points: Tensor, camera: Camera) -> Tensor:
    return torch.eye(3, device=points.device)[2].expand_as(points) if camera.model == "ortho" else points


def _matvec(matrices: Tensor, vectors: Tensor) -> Tensor:
    x, y, z = (matrices[..., k] * vectors[..., k, None] for k in range(3))
    return x + y + z


def _rotate(w: Tensor, axis: Tensor, vectors: Tensor) -> Tensor:
    """Rotates vectors by the unit quaternions (w, axis)."""
    side = 2 * torch.linalg.cross(axis, vectors)
    rotated: Tensor = vectors + w * side + torch.linalg.cross(axis, side)
    return rotated
