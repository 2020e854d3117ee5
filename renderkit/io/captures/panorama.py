"""Splitting a panorama into perspective views: the six faces of a cube map."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from renderkit.io.captures.data import PosedImage
from renderkit.io.captures.intrinsics import EQUAL_AREA, Intrinsics

CUBE_FACES = {
    "front": ((1, 0, 0), (0, 1, 0), (0, 0, 1)),
    "right": ((0, 0, -1), (0, 1, 0), (1, 0, 0)),
    "back": ((-1, 0, 0), (0, 1, 0), (0, 0, -1)),
    "left": ((0, 0, 1), (0, 1, 0), (-1, 0, 0)),
    "up": ((1, 0, 0), (0, 0, 1), (0, -1, 0)),
    "down": ((1, 0, 0), (0, 0, -1), (0, 1, 0)),
}
"""Each face's right, down and forward, in the axes of the panorama's camera."""


def split_panorama(posed_image: PosedImage) -> list[PosedImage]:
    """A posed image for each cube face of a panorama, or a list of only the input if it is not one."""
    if not posed_image.intrinsics.is_panorama or posed_image.face:
        return [posed_image]
    return [
        replace(
            posed_image,
            face=face,
            viewmat=np.vstack([np.array(axes) @ posed_image.viewmat[:3], posed_image.viewmat[3]]),
        )
        for face, axes in CUBE_FACES.items()
    ]


def cube_face_size(intrinsics: Intrinsics) -> int:
    """The side in pixels of a cube face whose centre has the resolution of the panorama's equator."""
    return min(max(round(2 * intrinsics.fx), 1), intrinsics.size[0])


def cube_face_intrinsics(intrinsics: Intrinsics) -> Intrinsics:
    """The 90° pinhole of each face of a panorama."""
    side = cube_face_size(intrinsics)
    return Intrinsics((side, side), side / 2, side / 2, side / 2, side / 2)


def cube_face_remap(intrinsics: Intrinsics, face: str) -> tuple[Intrinsics, NDArray[np.float32]]:
    """A face's pinhole, and an `(H, W, 2)` map from its pixels to x and y in the panorama, or NaN."""
    side = cube_face_size(intrinsics)
    offsets = (2 * np.arange(side, dtype=np.float32) + 1) / side - 1
    right, down, forward = np.array(CUBE_FACES[face], np.float32)[..., None, None]
    x, y, z = offsets * right + offsets[:, None] * down + forward
    latitude = np.arctan2(y, np.hypot(x, z))
    height = np.sin(latitude) if intrinsics.model == EQUAL_AREA else latitude
    remap = np.stack(
        [np.arctan2(x, z) * intrinsics.fx + intrinsics.cx, height * intrinsics.fy + intrinsics.cy],
        2,
        dtype=np.float32,
    )
    remap[((remap < -0.5) | (remap > np.add(intrinsics.size, 0.5))).any(2)] = np.nan
    return cube_face_intrinsics(intrinsics), remap
