"""Small tensor products that keep full float32 precision, and constants cached on the device."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from renderkit.geometry.sim3 import Float64Array

_CACHED_CONSTANTS = 4096


@functools.lru_cache(_CACHED_CONSTANTS)
@torch.inference_mode(False)
def device_constant(
    make: Callable[[Any], Float64Array], key: Hashable, device: torch.device, dtype: torch.dtype
) -> Tensor:
    """`make(key)` as a tensor, cached on the device so that no frame waits for its upload."""
    return torch.tensor(make(key), dtype=dtype, device=device)


def matmul_exact(rows: Tensor, matrix: Tensor) -> Tensor:
    """`rows @ matrix` as a sum of products. Autocast and TF32 would round a matmul to three digits."""
    return (rows[..., None] * matrix).sum(-2)


def dot(first: Tensor, second: Tensor) -> Tensor:
    """The dot product along the last axis, which is kept. Autocast and TF32 do not round it."""
    return (first * second).sum(-1, keepdim=True)


def cofactor_matrix(matrices: Tensor) -> Tensor:
    """The cofactors of `(..., 3, 3)` matrices: each one's inverse transpose, times its determinant."""
    cofactors: Tensor = torch.linalg.cross(matrices.roll(-1, -2), matrices.roll(-2, -2))
    return cofactors
