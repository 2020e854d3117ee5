"""Cameras for sequences: an orbit, a spline through keyframes, or a sphere of views."""

import math
from collections.abc import Callable

import numpy as np
import torch

from renderkit.geometry.camera_math import (
    camera_position,
    look_along,
    orbit_viewmat,
    upright_axes,
    viewmat_scale,
)
from renderkit.geometry.directions import spherical_spiral
from renderkit.geometry.splines import monotone_cubic
from renderkit.ops import Camera
from renderkit.scene.camera import SceneCamera, make_camera
from renderkit.scene.camera_matrices import spec_viewmat
from renderkit.scene.framing import orbit_pivot

# The camera at a time in seconds.
CameraPath = Callable[[float], Camera]


def orbit_path(
    scene_camera: SceneCamera, size: tuple[int, int], device: torch.device, period: float
) -> CameraPath:
    """A path that makes one revolution in `period` seconds about `up`, through the look-at point.

    A camera that has a `swing` oscillates like a pendulum, over that many degrees from end to end.
    """

    spec = scene_camera.resolve(size, orbit=True)

    def revolutions(phase: float) -> float:
        return phase if spec.swing is None else spec.swing / 720 * math.sin(math.tau * phase)

    start, pivot = spec_viewmat(spec), orbit_pivot(spec, scene_camera.bounds)
    return lambda time: make_camera(
        spec, size, device, orbit_viewmat(start, pivot, spec.up, revolutions(time / period))
    )


def keyframe_path(scene_camera: SceneCamera, size: tuple[int, int], device: torch.device) -> CameraPath:
    """A path through the camera's keyframes. It is constant before the first and after the last."""
    spec = scene_camera.resolve(size)
    assert spec.keyframes
    times, values = [keyframe.time for keyframe in spec.keyframes], [spec.animated_values()]
    for keyframe in spec.keyframes[1:]:
        values.append({**values[-1], **keyframe.animated_values()})
    knots = {key: [np.array(knot[key]) for knot in values] for key in values[0]}

    def camera_at(time: float) -> Camera:
        pose = {key: monotone_cubic(times, knots[key], time).tolist() for key in knots}
        return make_camera(spec.model_copy(update=pose), size, device)

    return camera_at


def sphere_cameras(
    scene_camera: SceneCamera, size: tuple[int, int], device: torch.device, count: int, *, hemisphere: bool
) -> list[Camera]:
    """Cameras on a spiral over a sphere about an orbit's pivot, or on its upper half, from the top down.

    They have the intrinsics and the distance of the scene's camera. One that is framed automatically stands
    back until the subject fits from every side.
    """
    spec = scene_camera.resolve(size, sphere=True)
    pivot, start = orbit_pivot(spec, scene_camera.bounds), spec_viewmat(spec)
    distance = math.dist(camera_position(start), pivot)
    directions = spherical_spiral(count * (1 + hemisphere))[:count] @ upright_axes(spec.up)
    scale = np.diag([*[viewmat_scale(start)] * 3, 1])
    return [
        make_camera(spec, size, device, scale @ look_along(pivot + distance * direction, -direction, spec.up))
        for direction in directions
    ]
