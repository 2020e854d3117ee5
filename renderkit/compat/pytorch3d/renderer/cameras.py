"""PyTorch3D's four cameras: perspective or orthographic, given by a field of view or by a focal length."""

from typing import Any

import torch
from torch import Tensor

from renderkit.compat.pytorch3d.batching import Device
from renderkit.compat.pytorch3d.renderer.camera_base import CamerasBase
from renderkit.compat.pytorch3d.renderer.look_at import (
    camera_position_from_spherical_angles,
    look_at_rotation,
    look_at_view_transform,
)

__all__ = [
    "CamerasBase",
    "FoVOrthographicCameras",
    "FoVPerspectiveCameras",
    "OrthographicCameras",
    "PerspectiveCameras",
    "camera_position_from_spherical_angles",
    "look_at_rotation",
    "look_at_view_transform",
]

_R, _T = (((1.0, 0.0, 0.0), (0.0, 1.0, 0.0), (0.0, 0.0, 1.0)),), ((0.0, 0.0, 0.0),)


class _FoVCameras(CamerasBase):
    """Cameras whose projection takes the depths from `znear` to `zfar` to those from 0 to 1."""

    def unproject_points(
        self,
        xy_depth: Tensor,
        world_coordinates: bool = True,
        scaled_depth_input: bool = False,
        **kwargs: Any,
    ) -> Tensor:
        """The points at `([N,] P, 3)` of NDC x and y, and view space z or, if scaled, projected depth."""
        projection = self.get_projection_transform(**kwargs)
        if not scaled_depth_input:
            return self._unproject(xy_depth, projection, world_coordinates, kwargs)
        if world_coordinates:
            projection = self.get_world_to_view_transform(**kwargs).compose(projection)
        return projection.inverse().transform_points(xy_depth)


class FoVPerspectiveCameras(_FoVCameras):
    """Pinhole cameras with a field of view across the shorter side. `aspect_ratio` is a pixel's."""

    _PERSPECTIVE = True

    def __init__(
        self, znear: Any = 1.0, zfar: Any = 100.0, aspect_ratio: Any = 1.0, fov: Any = 60.0,
        degrees: bool = True, R: Any = _R, T: Any = _T, K: Any = None, device: Device = "cpu",
    ) -> None:  # fmt: skip
        super().__init__(device, znear=znear, zfar=zfar, aspect_ratio=aspect_ratio, fov=fov, R=R, T=T, K=K)
        self.degrees = degrees

    def _projection_parameters(self, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
        fov, aspect_ratio = self._values(kwargs, "fov", "aspect_ratio")
        half_height = (fov * (torch.pi / 360 if kwargs.get("degrees", self.degrees) else 0.5)).tan()
        focal = torch.stack([half_height * aspect_ratio, half_height], 1).reciprocal()
        return focal, torch.zeros_like(focal)

    def _depth_mapping(self, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
        near, far = self._values(kwargs, "znear", "zfar")
        return far / (far - near), -far * near / (far - near)


class FoVOrthographicCameras(_FoVCameras):
    """Orthographic cameras that take a box in view space to NDC."""

    _PERSPECTIVE = False

    def __init__(
        self, znear: Any = 1.0, zfar: Any = 100.0, max_y: Any = 1.0, min_y: Any = -1.0, max_x: Any = 1.0,
        min_x: Any = -1.0, scale_xyz: Any = ((1.0, 1.0, 1.0),), R: Any = _R, T: Any = _T, K: Any = None,
        device: Device = "cpu",
    ) -> None:  # fmt: skip
        box = {"znear": znear, "zfar": zfar, "max_y": max_y, "min_y": min_y, "max_x": max_x, "min_x": min_x}
        super().__init__(device, **box, scale_xyz=scale_xyz, R=R, T=T, K=K)

    def _projection_parameters(self, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
        *box, scale = self._values(kwargs, "min_x", "min_y", "max_x", "max_y", "scale_xyz")
        low, high = torch.stack(box, 1).split(2, 1)
        size = high - low
        return 2 * scale[:, :2] / size, -(high + low) / size

    def _depth_mapping(self, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
        near, far, scale = self._values(kwargs, "znear", "zfar", "scale_xyz")
        return scale[:, 2] / (far - near), -near / (far - near)


class _SfMCameras(CamerasBase):
    """Cameras with a focal length and a principal point: in NDC, or in the pixels of a (height, width)."""

    def __init__(
        self, focal_length: Any = 1.0, principal_point: Any = ((0.0, 0.0),), R: Any = _R, T: Any = _T,
        K: Any = None, device: Device = "cpu", in_ndc: bool = True, image_size: Any = None,
    ) -> None:  # fmt: skip
        super().__init__(
            device,
            focal_length=focal_length,
            principal_point=principal_point,
            R=R,
            T=T,
            K=K,
            image_size=image_size,
        )
        self._in_ndc = in_ndc

    def in_ndc(self) -> bool:
        return self._in_ndc

    def _projection_parameters(self, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
        focal, principal = self._values(kwargs, "focal_length", "principal_point")
        return focal, principal

    def _depth_mapping(self, kwargs: dict[str, Any]) -> tuple[float, float]:
        return (0.0, 1.0) if self._PERSPECTIVE else (1.0, 0.0)

    def unproject_points(
        self, xy_depth: Tensor, world_coordinates: bool = True, from_ndc: bool = False, **kwargs: Any
    ) -> Tensor:
        """The points at `([N,] P, 3)` of projected or NDC x and y, and view space z."""
        projection = self.get_projection_transform(**kwargs)
        if from_ndc:
            projection = projection.compose(self.get_ndc_camera_transform(**kwargs))
        return self._unproject(xy_depth, projection, world_coordinates, kwargs)


class PerspectiveCameras(_SfMCameras):
    """Pinhole cameras, which project to `(fx x / z + px, fy y / z + py, 1 / z)`."""

    _PERSPECTIVE = True


class OrthographicCameras(_SfMCameras):
    """Orthographic cameras, which project to `(fx x + px, fy y + py, z)`."""

    _PERSPECTIVE = False
