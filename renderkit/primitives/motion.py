"""Moving arrays: by a `Similarity`, which is fixed, or by a `Motion`, through which gradients pass."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from renderkit.primitives.similarity import Doubles, Similarity

_CACHED_CONSTANTS = 4096


@dataclass(frozen=True)
class Motion:
    """A similarity that is being fitted, as float64 tensors on the device."""

    factor: Tensor
    quat: Tensor
    shift: Tensor

    def rotation(self) -> Tensor:
        return rotation_matrices(self.quat[None])[0]

    def then(self, rigid: Similarity) -> "Motion":
        return Motion(self.factor, turned_quats(self.quat, rigid), moved_points(self.shift, rigid))


Move = Similarity | Motion


@functools.lru_cache(_CACHED_CONSTANTS)
@torch.inference_mode(False)
def constant(
    make: Callable[[Any], Doubles], of: Hashable, device: torch.device, dtype: torch.dtype
) -> Tensor:
    """`make(of)`, kept on the device so that no frame waits for its upload."""
    return torch.tensor(make(of), dtype=dtype, device=device)


def moved_points(points: Tensor, by: Move) -> Tensor:
    if isinstance(by, Motion):
        return product(points, (by.factor * by.rotation()).T.to(points)) + by.shift.to(points)
    if not by.turns and not any(by.shift):
        return scaled(points, by)
    matrix = constant(Similarity.matrix, by, points.device, points.dtype)
    return product(points, matrix[:3, :3].T) + matrix[:3, 3]


def scaled(lengths: Tensor, by: Move) -> Tensor:
    if isinstance(by, Motion):
        return lengths * by.factor.to(lengths)
    return lengths if by.scale == 1 else lengths * by.scale


def turned_directions(directions: Tensor, by: Move) -> Tensor:
    if isinstance(by, Motion):
        return product(directions, by.rotation().T.to(directions))
    return moved_points(directions, Similarity(quat=by.quat)) if by.turns else directions


def turned_quats(quats: Tensor, by: Move) -> Tensor:
    if isinstance(by, Motion):
        return quat_product(by.quat.to(quats), quats)
    if not by.turns:
        return quats
    return product(quats, constant(Similarity.quat_product, by, quats.device, quats.dtype).T)


def quat_product(first: Tensor, quats: Tensor) -> Tensor:
    """One quaternion times each of several."""
    terms = constant(_product_terms, None, quats.device, quats.dtype)
    return product(quats, product(first, terms).reshape(4, 4).T)


def _product_terms(_: None) -> Doubles:
    return np.stack([Similarity(quat=tuple(part)).quat_product().flatten() for part in np.eye(4)])


def small_turn(angles: Tensor) -> Tensor:
    """The quaternion of a turn by about so many radians round each axis. It is smooth at none."""
    return torch.nn.functional.normalize(torch.nn.functional.pad(angles / 2, (1, 0), value=1.0), dim=0)


def rotation_matrices(quats: Tensor) -> Tensor:
    """`(N, 3, 3)`, from quaternions of any length. A rotation is linear in the products of their parts."""
    unit = torch.nn.functional.normalize(quats, dim=1)
    terms = constant(_rotation_terms, None, quats.device, quats.dtype)
    return product((unit[:, :, None] * unit[:, None]).flatten(1), terms).reshape(-1, 3, 3)


def _rotation_terms(_: None) -> Doubles:
    """R = (w² - v·v) I + 2 v vᵀ + 2 w [v]ₓ, as the factor of each product of two parts."""
    eye, terms = np.eye(3), np.zeros((4, 4, 3, 3))
    terms[0, 0] = eye
    terms[0, 1:] = 2 * np.cross(eye[None], eye[:, None])
    terms[1:, 1:] = 2 * np.einsum("im,jn->ijmn", eye, eye) - np.einsum("ij,mn->ijmn", eye, eye)
    return terms.reshape(16, 9)


def product(rows: Tensor, matrix: Tensor) -> Tensor:
    """`rows @ matrix`, which autocast and TF32 would round to three digits."""
    return (rows[..., None] * matrix).sum(-2)
