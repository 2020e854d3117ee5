"""A camera's matrices from its keys, in float64."""

import math

import numpy as np
from numpy.typing import ArrayLike

from renderkit.primitives.similarity import Doubles, Similarity
from renderkit.scene.camera_schema import CameraSpec

# The sine under which two directions are taken to be parallel.
_PARALLEL = 1e-9
# A share of a length that is too little to tell a direction by.
_SLIGHT = 0.1


def unit(vector: ArrayLike) -> Doubles:
    values = np.asarray(vector, np.float64)
    return values / math.hypot(*values)


def upright_axes(up: ArrayLike) -> Doubles:
    """Rows for right, up and front. The front is the side towards +z, or towards -y if +z is up."""
    up = unit(up)
    right = np.cross(up, (0, 0, 1))
    right = unit(right) if np.linalg.norm(right) > _PARALLEL else np.array([1.0, 0, 0])
    return np.stack([right, up, np.cross(right, up)])


def facing(position: ArrayLike, forward: Doubles, up: ArrayLike) -> Doubles:
    """A view matrix. With no direction, or one along `up`, it is as seen from the front."""
    side, up, front = upright_axes(up)
    forward = unit(forward) if forward.any() else -front
    right = np.cross(forward, up)
    right = unit(right) if np.linalg.norm(right) > _PARALLEL else side
    viewmat = np.eye(4)
    viewmat[:3, :3] = right, np.cross(forward, right), forward
    viewmat[:3, 3] = -viewmat[:3, :3] @ np.asarray(position)
    return viewmat


def viewmat_of(camera: CameraSpec) -> Doubles:
    if camera.viewmat:
        return np.array(camera.viewmat)
    assert camera.position and camera.look_at
    return facing(camera.position, np.subtract(camera.look_at, camera.position), camera.up)


def axes_of(viewmat: Doubles) -> Doubles:
    """Rows for the camera's right, down and forward, in the scene."""
    return np.stack([unit(row) for row in viewmat[:3, :3]])


def aim_of(viewmat: Doubles, near: CameraSpec) -> dict[str, Doubles]:
    """The `position`, `look_at` and `up` that give a rigid view matrix and lie nearest to this block's."""
    assert near.position and near.look_at
    right, down, forward = viewmat[:3, :3]
    position = -viewmat[:3, 3] @ viewmat[:3, :3]
    ahead, before = (near.look_at - position) @ forward, math.dist(near.look_at, near.position)
    up = unit(near.up)
    up = unit(up - (up @ right) * right) if -up @ down > _SLIGHT else -down
    return {"position": position, "look_at": position + max(ahead, _SLIGHT * before) * forward, "up": up}


def intrinsics_of(camera: CameraSpec, size: tuple[int, int]) -> Doubles:
    if camera.K:
        return np.array(camera.K)
    width, height = size
    if camera.height:
        span = camera.height
    else:
        assert camera.fov
        angle = math.radians(camera.fov)
        span = angle if camera.model == "fisheye" else 2 * math.tan(angle / 2)
    return np.array([[height / span, 0, width / 2], [0, height / span, height / 2], [0, 0, 1]])


def circled(viewmat: Doubles, pivot: ArrayLike, up: ArrayLike, turns: float) -> Doubles:
    """The view matrix after the camera has gone about the axis, anticlockwise as seen from above."""
    world = Similarity.turn(unit(up), -360 * turns).matrix()
    world[:3, 3] = pivot - world[:3, :3] @ np.asarray(pivot)
    return viewmat @ world
