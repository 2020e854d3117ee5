"""A scene's camera, resolved for any image size."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from renderkit.geometry.sim3 import Float64Array
from renderkit.ops import Camera
from renderkit.primitives.base import RenderSettings
from renderkit.primitives.base3d import Primitive3D
from renderkit.scene.blend_range import BlendRange
from renderkit.scene.camera_matrices import spec_intrinsics, spec_viewmat
from renderkit.scene.camera_schema import CameraSpec
from renderkit.scene.framing import SceneBounds, auto_frame, orbit_pivot


class SceneCamera:
    """A camera spec with the scene's bounds, which supply what it leaves out.

    The bounds are measured once, on construction, so the camera stays still while the objects are fitted.
    """

    def __init__(self, spec: CameraSpec, models: Sequence[Primitive3D], size: tuple[int, int]) -> None:
        """`size` is the image size that `spec.K` refers to."""
        self.spec, self.size = spec, size
        self.bounds = SceneBounds.from_models(models)
        self._blend_range = None if spec.far else BlendRange.from_models(models)
        self._cached: tuple[object, RenderSettings] | None = None

    def with_keys(self, keys: Mapping[str, Any]) -> "SceneCamera":
        """A copy with these values in its spec, and the same bounds."""
        changed = copy.copy(self)
        changed.spec, changed._cached = self.spec.model_copy(update=keys), None
        return changed

    def resolve(self, size: tuple[int, int], *, orbit: bool = False, sphere: bool = False) -> CameraSpec:
        """The spec for an image of this size, with every key filled in.

        What is framed automatically fits all round an `orbit`, or from anywhere on a `sphere`.
        """
        spec, bounds = self.spec, self.bounds
        if spec.K:
            zoom = np.array([*np.divide(size, self.size), 1])
            spec = spec.model_copy(update={"K": (zoom[:, None] * spec.K).tolist()})
        if sphere:
            pivot = orbit_pivot(auto_frame(spec, bounds, size, orbit=False), bounds)
            bounds = SceneBounds(pivot[None], np.array([bounds.radius(pivot)]))
        spec = auto_frame(spec, bounds, size, orbit=orbit)
        if self._blend_range:
            assert spec.near
            blend_range = self._blend_range.for_cameras(spec_viewmat(spec), spec.near, spec.blend_range)
            spec = spec.model_copy(update={"blend_range": blend_range})
        return spec

    def render_settings(self, size: tuple[int, int], device: torch.device) -> RenderSettings:
        """The render settings for an image of this size. The last result is cached."""
        cached = self._cached
        if cached is None or cached[0] != (size, device):
            spec = self.resolve(size)
            assert spec.near
            far, blend_range = spec.far or math.inf, spec.far or spec.blend_range or 0.0
            settings = RenderSettings(*size, make_camera(spec, size, device), spec.near, far, blend_range)
            cached = self._cached = (size, device), settings
        return cached[1]

    def with_camera(self, settings: RenderSettings, camera: Camera) -> RenderSettings:
        """The settings with another camera. A blend range needs its view matrix read back to the host."""
        if not self._blend_range:
            return replace(settings, camera=camera)
        viewmats = camera.viewmat.detach().cpu().double().numpy()
        return replace(
            settings,
            camera=camera,
            blend_range=self._blend_range.for_cameras(viewmats, settings.near, settings.blend_range),
        )


@torch.inference_mode(False)
def make_camera(
    spec: CameraSpec, size: tuple[int, int], device: torch.device, viewmat: Float64Array | None = None
) -> Camera:
    """The camera of a resolved spec, or of its intrinsics with another `viewmat`.

    The view matrix stays float64 until an object's own transform has been applied to it.
    """
    world_to_camera = torch.tensor(
        spec_viewmat(spec) if viewmat is None else viewmat, dtype=torch.float64, device=device
    )
    intrinsics = torch.tensor(spec_intrinsics(spec, size), dtype=torch.float32, device=device)
    return Camera(world_to_camera, intrinsics, *size, spec.model)
