"""The camera's pose and intrinsics, as scene parameters."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from renderkit.geometry.camera_math import camera_axes, normalize, span_to_fov
from renderkit.geometry.rotations import quat_to_rotmat, rotvec_to_quat
from renderkit.geometry.sim3 import Float64Array
from renderkit.geometry.tensor_math import matmul_exact
from renderkit.scene.camera_matrices import spec_intrinsics, spec_viewmat, viewmat_to_look_at
from renderkit.scene.camera_schema import MAX_FOV, MIN_FOV, CameraSpec
from renderkit.scene.framing import SceneBounds
from renderkit.scene.module import RenderRequest
from renderkit.train.scene_params.base import Deltas, SceneParam

# Keeps the right vector as it was, for a camera that looks along `up`.
_TIE_BREAK = 1e-12


class CameraParam(SceneParam):
    """The keys of the camera that are named."""

    @staticmethod
    def names(spec: CameraSpec) -> list[str]:
        """The names that a resolved camera offers."""
        keys = ("position", "look_at", "viewmat", "fov", "height", "K")
        return (
            []
            if spec.keyframes
            else [PoseDelta.NAME, *(f"camera.{key}" for key in keys if getattr(spec, key))]
        )

    def __init__(
        self,
        spec: CameraSpec,
        size: tuple[int, int],
        bounds: SceneBounds,
        names: Collection[str],
        device: torch.device,
    ) -> None:
        intrinsics = IntrinsicsDelta(spec, size, device)
        self.intrinsics = intrinsics if intrinsics.name in names else None
        self.pose: PoseDelta | LookAtDelta | None = None
        if PoseDelta.NAME in names or "camera.viewmat" in names:
            self.pose = PoseDelta(spec, size, bounds, device)
        elif look_at_names := [name for name in LookAtDelta.SIZES if name in names]:
            self.pose = LookAtDelta(spec, size, look_at_names, device)
        self.sizes = {
            **(self.pose.sizes if self.pose else {}),
            **(self.intrinsics.sizes if self.intrinsics else {}),
        }

    def _zoom(self, deltas: Deltas) -> Tensor | float:
        return self.intrinsics.zoom(deltas) if self.intrinsics else 1.0

    def apply(self, request: RenderRequest, deltas: Deltas) -> RenderRequest:
        camera = request.settings.camera
        assert camera
        if self.pose:
            camera = camera._replace(viewmat=self.pose.viewmat(deltas, self._zoom(deltas)))
        if self.intrinsics:
            camera = camera._replace(K=self.intrinsics.matrix(deltas).float())
        return replace(request, settings=replace(request.settings, camera=camera))

    def values(self, deltas: Deltas) -> dict[str, Any]:
        values = self.pose.values(deltas, self._zoom(deltas)) if self.pose else {}
        return values | (self.intrinsics.values(deltas) if self.intrinsics else {})


class IntrinsicsDelta:
    """`camera.fov`, `camera.height` or `camera.K`, whichever the scene has.

    The delta is the log of the zoom; for K, also of the pixels' aspect, and the principal point's offset.
    """

    def __init__(self, spec: CameraSpec, size: tuple[int, int], device: torch.device) -> None:
        self.spec, self.half_height = spec, size[1] / 2
        self.name = "camera.K" if spec.K else "camera.height" if spec.height else "camera.fov"
        self.sizes = {self.name: 4 if spec.K else 1}
        self.start = torch.tensor(spec_intrinsics(spec, size), dtype=torch.float64, device=device)

    def zoom(self, deltas: Deltas) -> Tensor:
        zoom, fov = deltas[self.name][0].exp(), self.spec.fov
        return zoom.clamp(min=fov / MAX_FOV) if fov and self.spec.model == "fisheye" else zoom

    def matrix(self, deltas: Deltas) -> Tensor:
        _, aspect, right, down = torch.nn.functional.pad(deltas[self.name], (0, 4 - self.sizes[self.name]))
        zoom, intrinsics = self.zoom(deltas), self.start.clone()
        intrinsics[0, 0] = self.start[0, 0] * zoom * aspect.exp()
        intrinsics[1, 1] = self.start[1, 1] * zoom / aspect.exp()
        intrinsics[:2, 2] = self.start[:2, 2] + self.half_height * torch.stack([right, down])
        return intrinsics

    def values(self, deltas: Deltas) -> dict[str, Any]:
        intrinsics = self.matrix(deltas).tolist()
        if self.spec.K:
            return {self.name: intrinsics}
        span = 2 * (self.half_height / intrinsics[1][1])
        if self.spec.height:
            return {self.name: span}
        fov = span_to_fov(span, fisheye=self.spec.model == "fisheye")
        return {self.name: min(max(fov, MIN_FOV), MAX_FOV)}


class PoseDelta:
    """Rotates about a point among the objects, so that a rotation does not also move them across the image.

    The delta is a rotation vector, the translation in half heights of the image, and the log of the distance.
    The distance follows a zoom, which then changes only the perspective.
    """

    NAME: ClassVar[str] = "camera.pose"

    def __init__(
        self, spec: CameraSpec, size: tuple[int, int], bounds: SceneBounds, device: torch.device
    ) -> None:
        self.spec, self.sizes = spec, {self.NAME: 6}
        start = spec_viewmat(spec)
        (centers,) = bounds.camera_space_centers([start])
        ahead = centers[2][centers[2] > 0]
        self.distance = float(np.median(ahead)) if len(ahead) else bounds.radius(bounds.center)
        self.unit = _half_height(spec, size, self.distance)
        self.start = torch.tensor(start, dtype=torch.float64, device=device)

    def viewmat(self, deltas: Deltas, zoom: Tensor | float) -> Tensor:
        rotvec, translation, log_distance = deltas[self.NAME].split([3, 2, 1])
        rotation = quat_to_rotmat(rotvec_to_quat(rotvec)[None])[0]
        dolly = torch.ones_like(log_distance) if self.spec.model == "ortho" else log_distance.exp() * zoom
        translation = (
            torch.cat([self.unit * translation, self.distance * dolly]) - self.distance * rotation[:, 2]
        )
        return torch.cat(
            [matmul_exact(torch.cat([rotation, translation[:, None]], 1), self.start), self.start[3:]]
        )

    def values(self, deltas: Deltas, zoom: Tensor | float) -> dict[str, Any]:
        viewmat = self.viewmat(deltas, zoom).cpu().numpy()
        keys = {"viewmat": viewmat} if self.spec.viewmat else viewmat_to_look_at(viewmat, self.spec)
        return {f"camera.{key}": value.tolist() for key, value in keys.items()}


class LookAtDelta:
    """`position`, `look_at` or both, with the camera kept upright. `look_at` only moves sideways."""

    SIZES: ClassVar[dict[str, int]] = {"camera.position": 3, "camera.look_at": 2}

    def __init__(
        self, spec: CameraSpec, size: tuple[int, int], names: Sequence[str], device: torch.device
    ) -> None:
        assert spec.position and spec.look_at
        self.sizes = {name: self.SIZES[name] for name in names}
        axes, distance = (
            camera_axes(spec_viewmat(spec)),
            float(np.linalg.norm(np.subtract(spec.look_at, spec.position))),
        )

        def on_device(values: Float64Array | list[float]) -> Tensor:
            return torch.tensor(values, dtype=torch.float64, device=device)

        self.starts = on_device(spec.position), on_device(spec.look_at)
        self.units = (
            on_device(distance * axes * [[1], [1], [spec.model != "ortho"]]),
            on_device(_half_height(spec, size, distance) * axes[:2]),
        )
        self.up, self.right, self.last_row = map(on_device, (normalize(spec.up), axes[0], np.eye(4)[3:]))

    def _points(self, deltas: Deltas) -> dict[str, Tensor]:
        return {
            name: start + matmul_exact(deltas[name], units) if name in self.sizes else start
            for name, start, units in zip(self.SIZES, self.starts, self.units, strict=True)
        }

    def viewmat(self, deltas: Deltas, zoom: Tensor | float) -> Tensor:
        position, look_at = self._points(deltas).values()
        forward = functional.normalize(look_at - position, dim=0, eps=0)
        right = functional.normalize(forward.cross(self.up, 0) + _TIE_BREAK * self.right, dim=0, eps=0)
        rotation = torch.stack([right, forward.cross(right, 0), forward])
        return torch.cat(
            [torch.cat([rotation, -matmul_exact(position, rotation.T)[:, None]], 1), self.last_row]
        )

    def values(self, deltas: Deltas, zoom: Tensor | float) -> dict[str, Any]:
        return {name: point.tolist() for name, point in self._points(deltas).items() if name in self.sizes}


def _half_height(spec: CameraSpec, size: tuple[int, int], distance: float) -> float:
    """Half the image's height, in world units at this distance."""
    return float(size[1] / 2 / spec_intrinsics(spec, size)[1, 1]) * (1 if spec.model == "ortho" else distance)
