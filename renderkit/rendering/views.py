"""The camera and the time of each frame of a sequence."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from renderkit.geometry.camera_math import transform_viewmat, viewmat_scale
from renderkit.geometry.sim3 import Similarity
from renderkit.io.captures.data import PosedCamera
from renderkit.ops import Camera, Frame, GeometryFrame
from renderkit.rendering.cameras import ListedCameras, SphereCameras
from renderkit.rendering.plan import RenderPlan
from renderkit.scene import camera_paths
from renderkit.scene.camera import make_camera
from renderkit.scene.module import Scene, get_camera, get_to_capture

_HOST = torch.device("cpu")


class View(NamedTuple):
    """One frame of a sequence."""

    camera: PosedCamera | None
    """In the scene's coordinates. None for a 2D scene."""
    time: float | None
    """None for the first keyframes."""
    size: tuple[int, int]

    def render(self, scene: Scene, *, geometry: bool = False) -> Frame | GeometryFrame:
        if not (posed := self.camera):
            return scene.render(size=self.size, at=self.time, geometry=geometry)
        intrinsics = torch.tensor(posed.K, dtype=torch.float32)
        camera = Camera(torch.tensor(posed.viewmat), intrinsics, *self.size, posed.model)
        return scene.render(camera=camera, at=self.time, geometry=geometry)


def plan_views(scene: Scene, size: tuple[int, int], plan: RenderPlan) -> list[View]:
    """The frames of a sequence. Time runs along a path, and stands still for other cameras."""
    assert plan.timeline
    at, count, fps = plan.config.at, plan.timeline.frames, plan.timeline.fps
    if isinstance(plan.cameras, ListedCameras):
        to_capture = get_to_capture(scene) if plan.cameras.in_capture else None
        cameras = [pull_back(camera, to_capture) if to_capture else camera for camera in plan.cameras.cameras]
        return [View(camera, camera.time if at is None else at, camera.size) for camera in cameras]
    times = [index / fps for index in range(count)]
    if not (scene_camera := get_camera(scene)):
        return [View(None, time, size) for time in times]
    if isinstance(sphere := plan.cameras, SphereCameras):
        around = camera_paths.sphere_cameras(scene_camera, size, _HOST, count, hemisphere=sphere.hemisphere)
        return [View(_to_posed(camera), at, size) for camera in around]
    if plan.config.orbit:  # in a whole number of frames, so that it loops
        path = map(camera_paths.orbit_path(scene_camera, size, _HOST, count / fps), times)
    elif scene_camera.spec.keyframes:
        path = map(camera_paths.keyframe_path(scene_camera, size, _HOST), times)
    else:
        still = _to_posed(make_camera(scene_camera.resolve(size), size, _HOST))
        return [View(still, time, size) for time in times]
    return [
        View(_to_posed(camera), time if at is None else at, size)
        for camera, time in zip(path, times, strict=True)
    ]


def camera_scale(camera: PosedCamera) -> float:
    """The view matrix's uniform scale, which is exactly 1 if it is rigid but for rounding."""
    scale = viewmat_scale(camera.viewmat)
    return 1.0 if math.isclose(scale, 1, rel_tol=1e-6) else scale


def pull_back(camera: PosedCamera, transform: Similarity) -> PosedCamera:
    """The rigid camera that shows points as this one shows them after the transform."""
    scale = camera_scale(camera)
    viewmat = transform_viewmat(np.diag([1 / scale] * 3 + [1]) @ camera.viewmat, transform)
    # An orthographic camera's focal lengths are per unit of length.
    zoom = scale * transform.scale if camera.model == "ortho" else 1
    return replace(camera, viewmat=viewmat, K=camera.K * (zoom, zoom, 1))


def _to_posed(camera: Camera) -> PosedCamera:
    size = camera.width, camera.height
    return PosedCamera("", camera.model, size, camera.K.double().numpy(), camera.viewmat.numpy())
