"""Applies a Sim(3) transform to tensors: a fixed `Similarity`, or a `DifferentiableSim3`."""

from dataclasses import dataclass

from torch import Tensor

from renderkit.geometry.rotations import quat_multiply, quat_to_rotmat
from renderkit.geometry.sim3 import Similarity
from renderkit.geometry.tensor_math import device_constant, matmul_exact


@dataclass(frozen=True)
class DifferentiableSim3:
    """A Sim(3) transform that is being optimised, as float64 tensors on the device."""

    scale: Tensor
    quat: Tensor
    translation: Tensor

    def rotation_matrix(self) -> Tensor:
        return quat_to_rotmat(self.quat[None])[0]

    def then(self, rigid: Similarity) -> "DifferentiableSim3":
        """This transform followed by a rigid one."""
        return DifferentiableSim3(
            self.scale, rotate_quats(self.quat, rigid), transform_points(self.translation, rigid)
        )


Sim3 = Similarity | DifferentiableSim3


def transform_points(points: Tensor, transform: Sim3) -> Tensor:
    if isinstance(transform, DifferentiableSim3):
        return matmul_exact(
            points, (transform.scale * transform.rotation_matrix()).T.to(points)
        ) + transform.translation.to(points)
    if not transform.rotates and not any(transform.translation):
        return scale_lengths(points, transform)
    matrix = device_constant(Similarity.matrix, transform, points.device, points.dtype)
    return matmul_exact(points, matrix[:3, :3].T) + matrix[:3, 3]


def scale_lengths(lengths: Tensor, transform: Sim3) -> Tensor:
    if isinstance(transform, DifferentiableSim3):
        return lengths * transform.scale.to(lengths)
    return lengths if transform.scale == 1 else lengths * transform.scale


def rotate_directions(directions: Tensor, transform: Sim3) -> Tensor:
    if isinstance(transform, DifferentiableSim3):
        return matmul_exact(directions, transform.rotation_matrix().T.to(directions))
    return transform_points(directions, Similarity(quat=transform.quat)) if transform.rotates else directions


def rotate_quats(quats: Tensor, transform: Sim3) -> Tensor:
    if isinstance(transform, DifferentiableSim3):
        return quat_multiply(transform.quat.to(quats), quats)
    if not transform.rotates:
        return quats
    return matmul_exact(
        quats, device_constant(Similarity.quat_left_matrix, transform, quats.device, quats.dtype).T
    )
