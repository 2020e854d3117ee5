"""Converts between a scene's `camera` block and its view and intrinsic matrices, in float64."""

import math

import numpy as np

from renderkit.geometry.camera_math import centered_intrinsics, fov_to_span, look_along, normalize
from renderkit.geometry.sim3 import Float64Array
from renderkit.scene.camera_schema import CameraSpec

# A component under this fraction of a length is too small to give a direction.
_MIN_FRACTION = 0.1


def spec_viewmat(camera: CameraSpec) -> Float64Array:
    """The world-to-camera matrix: the block's `viewmat`, or else from its `position`, `look_at` and `up`."""
    if camera.viewmat:
        return np.array(camera.viewmat)
    assert camera.position and camera.look_at
    return look_along(camera.position, np.subtract(camera.look_at, camera.position), camera.up)


def viewmat_to_look_at(viewmat: Float64Array, reference: CameraSpec) -> dict[str, Float64Array]:
    """The `position`, `look_at` and `up` that give a rigid view matrix and are nearest to `reference`'s."""
    assert reference.position and reference.look_at
    right, down, forward = viewmat[:3, :3]
    position = -viewmat[:3, 3] @ viewmat[:3, :3]
    depth = (reference.look_at - position) @ forward
    old_distance = math.dist(reference.look_at, reference.position)
    up = normalize(reference.up)
    up = normalize(up - (up @ right) * right) if -up @ down > _MIN_FRACTION else -down
    return {
        "position": position,
        "look_at": position + max(depth, _MIN_FRACTION * old_distance) * forward,
        "up": up,
    }


def spec_intrinsics(camera: CameraSpec, size: tuple[int, int]) -> Float64Array:
    """The intrinsic matrix for an image of `size`: the block's `K`, or else from its `height` or `fov`."""
    if camera.K:
        return np.array(camera.K)
    if camera.height:
        return centered_intrinsics(size, camera.height)
    assert camera.fov
    return centered_intrinsics(size, fov_to_span(camera.fov, fisheye=camera.model == "fisheye"))
