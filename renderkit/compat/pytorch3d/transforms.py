"""The projective transforms that the cameras return."""

import torch
from torch import Tensor

from renderkit.compat.pytorch3d.batching import Device, batch_size


class Transform3d:
    """A batch of 4x4 matrices that act on row vectors, so that the translation is the last row."""

    def __init__(
        self, dtype: torch.dtype = torch.float32, device: Device = "cpu", matrix: Tensor | None = None
    ) -> None:
        matrix = torch.eye(4, dtype=dtype, device=device) if matrix is None else matrix
        if matrix.ndim not in (2, 3) or matrix.shape[-2:] != (4, 4):
            raise ValueError(f"matrix: expected shape (4, 4) or (N, 4, 4), got {tuple(matrix.shape)}")
        self._matrix, self.dtype, self.device = matrix.reshape(-1, 4, 4), matrix.dtype, matrix.device

    def __len__(self) -> int:
        return len(self._matrix)

    def get_matrix(self) -> Tensor:
        return self._matrix

    def to(self, device: Device, copy: bool = False, dtype: torch.dtype | None = None) -> "Transform3d":
        return Transform3d(matrix=self._matrix.to(device, dtype, copy=copy))

    def compose(self, *others: "Transform3d") -> "Transform3d":
        """This transform, and then each of the others."""
        matrix = self._matrix
        for other in others:
            matrix = _multiply(matrix, other.get_matrix())
        return Transform3d(matrix=matrix)

    def inverse(self, invert_composed: bool = False) -> "Transform3d":
        return Transform3d(matrix=torch.linalg.inv(self._matrix))

    def transform_points(self, points: Tensor, eps: float | None = None) -> Tensor:
        """Transforms `([N,] P, 3)`. With `eps`, the homogeneous divisor is kept that far from zero."""
        homogeneous = _apply(points, self._matrix[:, :3], self._matrix[:, 3:])
        w = homogeneous[..., 3:]
        if eps is not None:
            w = w.abs().clamp(min=eps).copysign(w.detach())
        return homogeneous[..., :3] / w

    def transform_normals(self, normals: Tensor) -> Tensor:
        """Transforms `([N,] P, 3)` by the inverse transpose, and does not normalise them."""
        return _apply(normals, torch.linalg.inv(self._matrix[:, :3, :3]).mT)


def _multiply(rows: Tensor, matrix: Tensor) -> Tensor:
    """`rows @ matrix` for batches, in full precision even under autocast or TF32."""
    batch_size(points=rows, transforms=matrix)
    matrix = matrix.to(rows.device)
    product = rows[..., :1] * matrix[:, :1]
    for k in range(1, matrix.shape[1]):
        product = product.addcmul(rows[..., k : k + 1], matrix[:, k : k + 1])
    return product


def _apply(vectors: Tensor, matrix: Tensor, offset: Tensor | None = None) -> Tensor:
    """`vectors @ matrix + offset`. The result has no batch axis if `vectors` has none and `matrix` is one."""
    if vectors.ndim not in (2, 3) or vectors.shape[-1] != 3:
        raise ValueError(f"points: expected shape (P, 3) or (N, P, 3), got {tuple(vectors.shape)}")
    result = _multiply(vectors if vectors.ndim == 3 else vectors[None], matrix)
    if offset is not None:
        result = result + offset.to(result.device)
    return result[0] if vectors.ndim == 2 and len(result) == 1 else result
