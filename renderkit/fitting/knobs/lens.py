"""`camera.fov`, `camera.height` or `camera.K`, whichever the scene has."""

from typing import Any

import torch
from torch import Tensor

from renderkit.fitting.knobs.base import Offsets
from renderkit.geometry.camera_math import span_to_fov
from renderkit.scene.camera_matrices import spec_intrinsics
from renderkit.scene.camera_schema import MAX_FOV, MIN_FOV, CameraSpec


class Lens:
    """The offset is the log of the zoom; for K, also of the pixels' shape, and then the centre's shift."""

    def __init__(self, spec: CameraSpec, size: tuple[int, int], device: torch.device) -> None:
        self.spec, self.half_height = spec, size[1] / 2
        self.name = "camera.K" if spec.K else "camera.height" if spec.height else "camera.fov"
        self.sizes = {self.name: 4 if spec.K else 1}
        self.start = torch.tensor(spec_intrinsics(spec, size), dtype=torch.float64, device=device)

    def zoom(self, offsets: Offsets) -> Tensor:
        zoom, fov = offsets[self.name][0].exp(), self.spec.fov
        return zoom.clamp(min=fov / MAX_FOV) if fov and self.spec.model == "fisheye" else zoom

    def intrinsics(self, offsets: Offsets) -> Tensor:
        _, shape, right, down = torch.nn.functional.pad(offsets[self.name], (0, 4 - self.sizes[self.name]))
        zoom, intrinsics = self.zoom(offsets), self.start.clone()
        intrinsics[0, 0] = self.start[0, 0] * zoom * shape.exp()
        intrinsics[1, 1] = self.start[1, 1] * zoom / shape.exp()
        intrinsics[:2, 2] = self.start[:2, 2] + self.half_height * torch.stack([right, down])
        return intrinsics

    def values(self, offsets: Offsets) -> dict[str, Any]:
        intrinsics = self.intrinsics(offsets).tolist()
        if self.spec.K:
            return {self.name: intrinsics}
        span = 2 * (self.half_height / intrinsics[1][1])
        if self.spec.height:
            return {self.name: span}
        fov = span_to_fov(span, fisheye=self.spec.model == "fisheye")
        return {self.name: min(max(fov, MIN_FOV), MAX_FOV)}
