"""Where an object stands in space: a scale, a rotation and a shift, in float64."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from renderkit.primitives.spatial_schema import Axis, Transform, nearest_axis

Doubles = NDArray[np.float64]

_X, _Y, _Z = np.eye(3)
# The axis and the degrees of the turn that brings each direction to +y.
_UPRIGHT = {"y": (_X, 0), "-y": (_X, 180), "z": (_X, -90), "-z": (_X, 90), "x": (_Z, 90), "-x": (_Z, -90)}
# A quaternion's vector part that is no more than rounding.
_NO_TURN = 1e-12


@dataclass(frozen=True)
class Similarity:
    """Takes x to `scale * rotation @ x + shift`. It is made of tuples so that it can be a cache's key."""

    scale: float = 1.0
    quat: tuple[float, ...] = (1.0, 0.0, 0.0, 0.0)
    """The rotation, as w, x, y, z of unit length."""
    shift: tuple[float, ...] = (0.0, 0.0, 0.0)

    @classmethod
    def turn(cls, axis: Doubles, degrees: float) -> "Similarity":
        """About a unit vector."""
        half = math.radians(degrees % 360) / 2
        return cls(quat=(math.cos(half), *(math.sin(half) * axis).tolist()))

    @classmethod
    def upright(cls, up: Axis | Sequence[float]) -> "Similarity":
        """The rotation that takes `up` to +y: by the shortest arc to the nearest axis, then as that is."""
        squared = cls.turn(*_UPRIGHT[nearest_axis(up)])
        if isinstance(up, str):
            return squared
        direction, axis = np.divide(up, math.hypot(*up)), squared.inverse().apply(_Y)
        halfway = np.array([1 + direction @ axis, *np.cross(direction, axis)])
        return squared.after(cls(quat=tuple((halfway / np.linalg.norm(halfway)).tolist())))

    @classmethod
    def of(cls, up: Axis | Sequence[float], transform: Transform) -> "Similarity":
        result = cls.upright(up)
        for axis, degrees in zip((_X, _Y, _Z), transform.rotate, strict=True):
            result = cls.turn(axis, degrees).after(result)
        return cls(transform.scale, result.quat, tuple(transform.translate))

    @property
    def turns(self) -> bool:
        return max(map(abs, self.quat[1:])) > _NO_TURN

    @property
    def is_identity(self) -> bool:
        return self.scale == 1 and not self.turns and not any(self.shift)

    def rigid(self) -> "Similarity":
        return Similarity(1.0, self.quat, self.shift)

    def quat_product(self) -> Doubles:
        """The matrix that multiplies a quaternion by this one from the left."""
        w, x, y, z = self.quat
        return np.array([[w, -x, -y, -z], [x, w, -z, y], [y, z, w, -x], [z, -y, x, w]])

    def rotation(self) -> Doubles:
        w, x, y, z = self.quat
        cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
        rotation: Doubles = np.eye(3) + 2 * w * cross + 2 * cross @ cross
        return rotation

    def degrees(self, near: ArrayLike) -> Doubles:
        """The rotation as a transform's `rotate`: of the angles that give it, the nearest to `near`."""
        r = self.rotation()
        x, y = math.atan2(r[2, 1], r[2, 2]), math.atan2(-r[2, 0], math.hypot(r[2, 1], r[2, 2]))
        # From what x leaves, which holds where y is a right angle and x could be anything.
        second = math.cos(x) * r[:, 1] - math.sin(x) * r[:, 2]
        z = math.atan2(-second[0], second[1])
        both = np.degrees([[x, y, z], [x + math.pi, math.pi - y, z + math.pi]])
        offsets = (both - np.asarray(near) + 180) % 360 - 180
        nearest: Doubles = near + offsets[np.abs(offsets).sum(1).argmin()]
        return nearest

    def matrix(self) -> Doubles:
        matrix = np.eye(4)
        matrix[:3, :3], matrix[:3, 3] = self.scale * self.rotation(), self.shift
        return matrix

    def apply(self, points: ArrayLike) -> Doubles:
        moved: Doubles = self.scale * np.asarray(points, np.float64) @ self.rotation().T + self.shift
        return moved

    def after(self, first: "Similarity") -> "Similarity":
        quat, shift = self.quat_product() @ first.quat, self.apply(first.shift)
        return Similarity(self.scale * first.scale, tuple(quat.tolist()), tuple(shift.tolist()))

    def inverse(self) -> "Similarity":
        w, x, y, z = self.quat
        back = Similarity(1 / self.scale, (w, -x, -y, -z))
        return Similarity(back.scale, back.quat, tuple((-back.apply(self.shift)).tolist()))
