"""Sim(3) transforms in float64: a uniform scale, a rotation and a translation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from renderkit.geometry.axes import Axis, nearest_axis

Float64Array = NDArray[np.float64]

_X, _Y, _Z = np.eye(3)
# The axis and degrees of the rotation that takes each direction to +y.
_UPRIGHT = {"y": (_X, 0), "-y": (_X, 180), "z": (_X, -90), "-z": (_X, 90), "x": (_Z, 90), "-x": (_Z, -90)}
# A quaternion whose vector part is under this is the identity, up to rounding.
_ROTATION_EPS = 1e-12
# How far a matrix's entries may lie from a rotation's: float32, or five printed decimals, pass.
_MATRIX_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Similarity:
    """A Sim(3) transform, `x -> scale * rotation @ x + translation`. It is hashable, to key caches."""

    scale: float = 1.0
    quat: tuple[float, ...] = (1.0, 0.0, 0.0, 0.0)
    """The rotation, as w, x, y, z of unit length."""
    translation: tuple[float, ...] = (0.0, 0.0, 0.0)

    @classmethod
    def from_axis_angle(cls, axis: Float64Array, degrees: float) -> "Similarity":
        """The rotation about a unit vector."""
        half = math.radians(degrees % 360) / 2
        return cls(quat=(math.cos(half), *(math.sin(half) * axis).tolist()))

    @classmethod
    def from_matrix(cls, matrix: ArrayLike) -> "Similarity":
        """The transform of a 4x4 matrix. Raises `ValueError` unless it is a finite similarity."""
        try:
            values = np.asarray(matrix, np.float64)
        except (TypeError, ValueError, OverflowError):
            raise ValueError("expected a 4x4 matrix of numbers") from None
        if values.shape != (4, 4):
            raise ValueError(f"expected a 4x4 matrix, got shape {values.shape}")
        if not np.isfinite(values).all():
            raise ValueError("holds a NaN or infinite value")
        if np.abs(values[3] - (0, 0, 0, 1)).max() > _MATRIX_TOLERANCE:
            raise ValueError("expected the last row to be [0, 0, 0, 1]; is the matrix transposed?")
        if 0 < (scale := math.hypot(*values[:3, 0])) < math.inf:
            with np.errstate(all="ignore"):
                rotation = values[:3, :3] / scale
                (quat,) = rotmats_to_quats(rotation[None]).tolist()
                result = cls(scale, tuple(quat), tuple(values[:3, 3].tolist()))
                if np.abs(result.rotation_matrix() - rotation).max() <= _MATRIX_TOLERANCE:
                    return result
        raise ValueError("expected a rotation times one positive scale, with no shear and no mirroring")

    @classmethod
    def upright(cls, up: Axis | Sequence[float]) -> "Similarity":
        """The rotation that takes `up` to +y: by the shortest arc to the nearest axis, then from there."""
        axis_rotation = cls.from_axis_angle(*_UPRIGHT[nearest_axis(up)])
        if isinstance(up, str):
            return axis_rotation
        direction, axis = np.divide(up, math.hypot(*up)), axis_rotation.inverse().apply(_Y)
        halfway = np.array([1 + direction @ axis, *np.cross(direction, axis)])
        return axis_rotation.compose(cls(quat=tuple((halfway / np.linalg.norm(halfway)).tolist())))

    @classmethod
    def from_trs(
        cls,
        translate: Sequence[float],
        rotate: Sequence[float],
        scale: float,
        up: Axis | Sequence[float] = "y",
    ) -> "Similarity":
        """Takes `up` to +y, scales, rotates by Euler angles in degrees about x, y and z, and translates."""
        result = cls.upright(up)
        for axis, degrees in zip((_X, _Y, _Z), rotate, strict=True):
            result = cls.from_axis_angle(axis, degrees).compose(result)
        return cls(scale, result.quat, tuple(translate))

    @property
    def rotates(self) -> bool:
        return max(map(abs, self.quat[1:])) > _ROTATION_EPS

    @property
    def is_identity(self) -> bool:
        return self.scale == 1 and not self.rotates and not any(self.translation)

    def rigid(self) -> "Similarity":
        """The rotation and translation, without the scale."""
        return Similarity(1.0, self.quat, self.translation)

    def quat_left_matrix(self) -> Float64Array:
        """The matrix that multiplies a quaternion by this one from the left."""
        w, x, y, z = self.quat
        return np.array([[w, -x, -y, -z], [x, w, -z, y], [y, z, w, -x], [z, -y, x, w]])

    def rotation_matrix(self) -> Float64Array:
        w, x, y, z = self.quat
        cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
        rotation: Float64Array = np.eye(3) + 2 * w * cross + 2 * cross @ cross
        return rotation

    def euler_degrees(self, near: ArrayLike) -> Float64Array:
        """The rotation's Euler angles, as `from_trs` takes them: the solution nearest to `near`."""
        r = self.rotation_matrix()
        x, y = math.atan2(r[2, 1], r[2, 2]), math.atan2(-r[2, 0], math.hypot(r[2, 1], r[2, 2]))
        # Solve for z with x undone, which also holds in gimbal lock, where x is arbitrary.
        second = math.cos(x) * r[:, 1] - math.sin(x) * r[:, 2]
        z = math.atan2(-second[0], second[1])
        both = np.degrees([[x, y, z], [x + math.pi, math.pi - y, z + math.pi]])
        offsets = (both - np.asarray(near) + 180) % 360 - 180
        nearest: Float64Array = near + offsets[np.abs(offsets).sum(1).argmin()]
        return nearest

    def matrix(self) -> Float64Array:
        matrix = np.eye(4)
        matrix[:3, :3], matrix[:3, 3] = self.scale * self.rotation_matrix(), self.translation
        return matrix

    def apply(self, points: ArrayLike) -> Float64Array:
        transformed: Float64Array = (
            self.scale * np.asarray(points, np.float64) @ self.rotation_matrix().T + self.translation
        )
        return transformed

    def compose(self, first: "Similarity") -> "Similarity":
        """The transform that applies `first`, and then this one."""
        quat, translation = self.quat_left_matrix() @ first.quat, self.apply(first.translation)
        return Similarity(self.scale * first.scale, tuple(quat.tolist()), tuple(translation.tolist()))

    def inverse(self) -> "Similarity":
        w, x, y, z = self.quat
        back = Similarity(1 / self.scale, (w, -x, -y, -z))
        return Similarity(back.scale, back.quat, tuple((-back.apply(self.translation)).tolist()))


def rotmats_to_quats(rotations: Float64Array) -> Float64Array:
    """Unit quaternions `(N, 4)`, each the best-conditioned row of 4 q qᵀ (Shepperd's method)."""
    transposed, trace = rotations.swapaxes(1, 2), rotations.trace(axis1=1, axis2=2)
    outer = np.empty((len(rotations), 4, 4))
    outer[:, 0, 0] = 1 + trace
    outer[:, 0, 1:] = outer[:, 1:, 0] = (rotations - transposed)[:, [2, 0, 1], [1, 2, 0]]
    outer[:, 1:, 1:] = rotations + transposed + (1 - trace)[:, None, None] * np.eye(3)
    rows = outer[np.arange(len(outer)), outer.diagonal(axis1=1, axis2=2).argmax(1)]
    return np.asarray(rows / np.linalg.norm(rows, axis=1, keepdims=True))
