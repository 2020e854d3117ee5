"""Where the camera stands and how it is turned."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from renderkit.fitting.knobs.base import Offsets
from renderkit.geometry.camera_math import camera_axes, normalize
from renderkit.geometry.rotations import quat_to_rotmat, rotvec_to_quat
from renderkit.geometry.sim3 import Float64Array
from renderkit.geometry.tensor_math import matmul_exact
from renderkit.scene.camera_matrices import spec_intrinsics, spec_viewmat, viewmat_to_look_at
from renderkit.scene.camera_schema import CameraSpec
from renderkit.scene.framing import SceneBounds

# Keeps the way to the right as it was for a camera that looks along `up`.
_TIE = 1e-12


class Pose:
    """Turns about a point among the objects, so that a turn does not also shift them across the picture.

    The offset is that turn, the shift in half heights of the picture, and the log of the distance. The
    distance follows a zoom, which then changes only the perspective.
    """

    NAME: ClassVar[str] = "camera.pose"

    def __init__(
        self, spec: CameraSpec, size: tuple[int, int], subject: SceneBounds, device: torch.device
    ) -> None:
        self.spec, self.sizes = spec, {self.NAME: 6}
        start = spec_viewmat(spec)
        (seen,) = subject.camera_space_centers([start])
        ahead = seen[2][seen[2] > 0]
        self.distance = float(np.median(ahead)) if len(ahead) else subject.radius(subject.center)
        self.stride = _half_height(spec, size, self.distance)
        self.start = torch.tensor(start, dtype=torch.float64, device=device)

    def viewmat(self, offsets: Offsets, zoom: Tensor | float) -> Tensor:
        turn, shift, away = offsets[self.NAME].split([3, 2, 1])
        rotation = quat_to_rotmat(rotvec_to_quat(turn)[None])[0]
        away = torch.ones_like(away) if self.spec.model == "ortho" else away.exp() * zoom
        shift = torch.cat([self.stride * shift, self.distance * away]) - self.distance * rotation[:, 2]
        return torch.cat([matmul_exact(torch.cat([rotation, shift[:, None]], 1), self.start), self.start[3:]])

    def values(self, offsets: Offsets, zoom: Tensor | float) -> dict[str, Any]:
        viewmat = self.viewmat(offsets, zoom).cpu().numpy()
        keys = {"viewmat": viewmat} if self.spec.viewmat else viewmat_to_look_at(viewmat, self.spec)
        return {f"camera.{key}": value.tolist() for key, value in keys.items()}


class Aim:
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
        self.strides = (
            on_device(distance * axes * [[1], [1], [spec.model != "ortho"]]),
            on_device(_half_height(spec, size, distance) * axes[:2]),
        )
        self.up, self.right, self.last_row = map(on_device, (normalize(spec.up), axes[0], np.eye(4)[3:]))

    def _points(self, offsets: Offsets) -> dict[str, Tensor]:
        return {
            name: start + matmul_exact(offsets[name], strides) if name in self.sizes else start
            for name, start, strides in zip(self.SIZES, self.starts, self.strides, strict=True)
        }

    def viewmat(self, offsets: Offsets, zoom: Tensor | float) -> Tensor:
        position, look_at = self._points(offsets).values()
        forward = functional.normalize(look_at - position, dim=0, eps=0)
        right = functional.normalize(forward.cross(self.up, 0) + _TIE * self.right, dim=0, eps=0)
        rotation = torch.stack([right, forward.cross(right, 0), forward])
        return torch.cat(
            [torch.cat([rotation, -matmul_exact(position, rotation.T)[:, None]], 1), self.last_row]
        )

    def values(self, offsets: Offsets, zoom: Tensor | float) -> dict[str, Any]:
        return {name: point.tolist() for name, point in self._points(offsets).items() if name in self.sizes}


def _half_height(spec: CameraSpec, size: tuple[int, int], distance: float) -> float:
    """Of the picture, in world units at this distance."""
    return float(size[1] / 2 / spec_intrinsics(spec, size)[1, 1]) * (1 if spec.model == "ortho" else distance)
