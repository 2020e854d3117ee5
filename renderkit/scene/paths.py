"""Camera paths for videos: an orbit, or a spline through keyframes."""

import math
from collections.abc import Callable

import numpy as np
import torch

from renderkit.geometry.camera_math import orbit_viewmat
from renderkit.geometry.splines import monotone_cubic
from renderkit.ops import Camera
from renderkit.scene.camera_matrices import spec_viewmat
from renderkit.scene.framing import pivot_of
from renderkit.scene.rig import Rig, camera_of

# The camera at a time in seconds.
CameraPath = Callable[[float], Camera]


def orbit(
    rig: Rig, size: tuple[int, int], device: torch.device, period: float, swing: float | None = None
) -> CameraPath:
    """A path that makes one revolution in `period` seconds about `up`, through the look-at point.

    With `swing`, the camera oscillates like a pendulum, over that many degrees from end to end.
    """

    def turns(phase: float) -> float:
        return phase if swing is None else swing / 720 * math.sin(math.tau * phase)

    spec = rig.resolved(size, orbit=True)
    start, pivot = spec_viewmat(spec), pivot_of(spec, rig.subject)
    return lambda time: camera_of(
        spec, size, device, orbit_viewmat(start, pivot, spec.up, turns(time / period))
    )


def flight(rig: Rig, size: tuple[int, int], device: torch.device) -> CameraPath:
    """A path through the camera's keyframes. It is constant before the first and after the last."""
    spec = rig.resolved(size)
    assert spec.keyframes
    times, aims = np.array([keyframe.time for keyframe in spec.keyframes]), [spec.given()]
    for keyframe in spec.keyframes[1:]:
        aims.append({**aims[-1], **keyframe.given()})
    curves = {key: monotone_cubic(times, np.array([aim[key] for aim in aims])) for key in aims[0]}
    return lambda time: camera_of(
        spec.model_copy(update={key: curve(time).tolist() for key, curve in curves.items()}), size, device
    )
