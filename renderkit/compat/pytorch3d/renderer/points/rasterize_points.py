"""Rasterising clouds with `ops.points`, and the conversions between NDC and its pixels."""

import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor

from renderkit import ops
from renderkit.compat.pytorch3d.ops.utils import padding_mask
from renderkit.ops.checks import check_image_side

ImageSize = int | list[int] | tuple[int, int]
Radius = float | list[Any] | tuple[Any, ...] | Tensor


class PointFragments(NamedTuple):
    """Each pixel's points, nearest first, as `(N, H, W, points_per_pixel)` padded with -1."""

    idx: Tensor
    """int32 rows of the packed points."""
    zbuf: Tensor
    """The points' z in view space."""
    dists: Tensor
    """Their squared distances from the pixel's centre, in NDC."""


def rasterize_points(
    pointclouds: Any,
    image_size: ImageSize = 256,
    radius: Radius = 0.01,
    points_per_pixel: int = 8,
    bin_size: int | None = None,
    max_points_per_bin: int | None = None,
) -> PointFragments:
    """Rasterises clouds of NDC x and y and view space z, as discs.

    `image_size` is one side or (H, W). `radius` is in NDC: one number, or `(N, P)` for the padded points. No
    bin can overflow, so `bin_size` and `max_points_per_bin` are ignored.
    """
    points = pointclouds.points_padded()
    return rasterize(pointclouds, points, ndc_camera(image_size, points.device), radius, points_per_pixel)


def pixel_camera(
    viewmat: Tensor, focal: Tensor, principal: Tensor, image_size: ImageSize, model: str
) -> ops.Camera:
    """The op's camera for a view matrix, and a focal length and a principal point `(N, 2)` in NDC.

    Its focal lengths are negative, as view space has x to the left and y up.
    """
    sides: Any = image_size if isinstance(image_size, list | tuple) else (image_size, image_size)
    if len(sides) != 2:
        raise ValueError(f"image_size: expected one side or (H, W), got {image_size!r}")
    height, width = (check_image_side("image_size", side) for side in sides)
    K = focal.new_zeros(len(focal), 9)
    K[:, 0:5:4], K[:, 2:6:3] = focal, principal
    K *= -min(height, width) / 2
    K[:, 2].add_(width / 2)
    K[:, 5].add_(height / 2)
    return ops.Camera(viewmat.squeeze(0), K.view(-1, 3, 3).squeeze(0), width, height, model)


def ndc_camera(image_size: ImageSize, device: torch.device) -> ops.Camera:
    """The op's camera for points that are already in NDC."""
    ones = torch.ones(1, 2, device=device)
    return pixel_camera(torch.eye(4, device=device), ones, torch.zeros_like(ones), image_size, "ortho")


def pixel_radii(clouds: Any, points: Tensor, camera: ops.Camera, radius: Radius) -> Tensor:
    """The radii `(N, P)` of the padded points in pixels, with zero for the padding, which culls it."""
    shape, scale = points.shape[:2], _pixels_per_unit(camera)
    if isinstance(radius, numbers.Real):
        radii = torch.full(shape, float(radius) * scale, device=points.device)
    else:
        radii = torch.as_tensor(radius, dtype=torch.float32, device=points.device)
        if radii.ndim and radii.shape != shape and (1, *radii.shape) != shape:
            raise ValueError(f"radius: expected a number or shape {tuple(shape)}, got {tuple(radii.shape)}")
        radii = (radii * scale).expand(shape)
    return (
        radii
        if clouds.equisized
        else radii.masked_fill(padding_mask(clouds.num_points_per_cloud(), shape[1]), 0)
    )


def rasterize(
    clouds: Any, points: Tensor, camera: ops.Camera, radius: Radius, points_per_pixel: int
) -> PointFragments:
    """The fragments of the clouds' padded `points` through the op's camera."""
    radii, features = pixel_radii(clouds, points, camera, radius), points.new_zeros(*points.shape[:2], 1)
    _, (idx, depth, dist2) = ops.points(
        points, radii, features, camera, points_per_pixel=points_per_pixel, return_fragments=True
    )
    empty = idx < 0
    if not clouds.equisized:
        padded_starts = torch.arange(len(points), device=points.device) * points.shape[1]
        shifts = (padded_starts - clouds.cloud_to_packed_first_idx()).int()
        idx = (idx - shifts[:, None, None, None]).masked_fill(empty, -1)
    return PointFragments(idx, depth, (dist2 / _pixels_per_unit(camera) ** 2).masked_fill_(empty, -1))


def _pixels_per_unit(camera: ops.Camera) -> float:
    return min(camera.width, camera.height) / 2
