"""The rasteriser of clouds in world space, and its settings."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from renderkit import ops
from renderkit.compat.pytorch3d.batching import broadcast_batches
from renderkit.compat.pytorch3d.renderer import cameras as stock
from renderkit.compat.pytorch3d.renderer.points.rasterize_points import (
    ImageSize,
    PointFragments,
    Radius,
    ndc_camera,
    pixel_camera,
    rasterize,
)

__all__ = ["PointFragments", "PointsRasterizationSettings", "PointsRasterizer"]

# A subclass may project in another way.
_STOCK_CAMERAS = (
    stock.FoVPerspectiveCameras,
    stock.FoVOrthographicCameras,
    stock.PerspectiveCameras,
    stock.OrthographicCameras,
)


@dataclass
class PointsRasterizationSettings:
    """The arguments of `rasterize_points`."""

    image_size: ImageSize = 256
    radius: Radius = 0.01
    points_per_pixel: int = 8
    bin_size: int | None = None
    max_points_per_bin: int | None = None


class PointsRasterizer(torch.nn.Module):
    """Rasterises each cloud through its camera, or all through one.

    A call's keyword arguments may replace `cameras`, `raster_settings` or attributes of the cameras.
    """

    def __init__(
        self, cameras: Any = None, raster_settings: PointsRasterizationSettings | None = None
    ) -> None:
        super().__init__()
        self.cameras, self.raster_settings = cameras, raster_settings or PointsRasterizationSettings()

    def transform(self, point_clouds: Any, **kwargs: Any) -> Any:
        """The clouds with x and y in NDC, and z in view space."""
        cameras, points = self._cameras(kwargs), point_clouds.points_padded()
        to_view = cameras.get_world_to_view_transform(**kwargs)
        _check_camera_count(len(to_view), points)
        # A point that is not finite would give the cameras a gradient of NaN.
        is_finite = points.isfinite().all(2, keepdim=True)
        points = points.where(is_finite, 0)
        z = to_view.transform_points(points, eps=kwargs.get("eps"))[..., 2:]
        # A point at z = 0, as padding can be, is culled. It is projected from one unit ahead, so that its
        # gradient is 0 rather than 0 / 0.
        forward = to_view.get_matrix()[:, None, :3, 2].detach().to(points.device)
        ndc = cameras.transform_points_ndc(points + (z == 0) * forward, **kwargs)
        return point_clouds.update_padded(torch.cat([ndc[..., :2], z], 2).where(is_finite, torch.nan))

    def forward(self, point_clouds: Any, **kwargs: Any) -> PointFragments:
        settings = kwargs.get("raster_settings", self.raster_settings)
        points, camera = self.op_inputs(point_clouds, settings.image_size, kwargs)
        return rasterize(point_clouds, points, camera, settings.radius, settings.points_per_pixel)

    def op_inputs(
        self, clouds: Any, image_size: ImageSize, kwargs: dict[str, Any]
    ) -> tuple[Tensor, ops.Camera]:
        """The padded points and the camera for `ops.points`.

        The kernels project through the four stock cameras. Any other camera projects the points itself.
        """
        cameras = self._cameras(kwargs)
        is_stock = type(cameras) in _STOCK_CAMERAS and type(self).transform is PointsRasterizer.transform
        parameters = cameras.ndc_parameters(kwargs) if is_stock else None
        if parameters is None:
            points = self.transform(clouds, **kwargs).points_padded()
            return points, ndc_camera(image_size, points.device)
        points, (focal, principal) = clouds.points_padded(), parameters
        viewmat, focal, principal = broadcast_batches(
            poses=cameras.view_matrices(kwargs), focal_length=focal, principal_point=principal
        )
        _check_camera_count(len(viewmat), points)
        return points, pixel_camera(
            viewmat, focal, principal, image_size, "pinhole" if cameras.is_perspective() else "ortho"
        )

    def _cameras(self, kwargs: dict[str, Any]) -> Any:
        cameras = kwargs.get("cameras", self.cameras)
        if cameras is None:
            raise ValueError("cameras: give them to the PointsRasterizer, or to the call")
        return cameras


def _check_camera_count(count: int, points: Tensor) -> None:
    if count not in (1, len(points)):
        raise ValueError(
            f"cameras: expected one, or one for each of {len(points)} cloud(s), got {count}; "
            "Pointclouds.extend repeats a cloud"
        )
