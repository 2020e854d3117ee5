"""Camera paths for videos: an orbit, or a spline through keyframes."""

import math
from collections.abc import Callable

import numpy as np
import torch

from renderkit.geometry.camera_math import orbit_viewmat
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
    times, values = np.array([keyframe.time for keyframe in spec.keyframes]), [spec.animated_values()]
    for keyframe in spec.keyframes[1:]:
        values.append({**values[-1], **keyframe.animated_values()})
    curves = {key: monotone_cubic(times, np.array([knot[key] for knot in values])) for key in values[0]}
    return lambda time: make_camera(
        spec.model_copy(update={key: curve(time).tolist() for key, curve in curves.items()}), size, device
    )
