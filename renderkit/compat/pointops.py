"""The calls of pointops2, the point library of Point Transformer and Stratified Transformer.

Clouds are packed in `xyz`, `(n, 3)`. `offset` holds the row at which each ends, and `new_offset` does the
same for the queries or samples. Every index is int32, and a row of the whole array.
"""

from typing import Any

import torch
from torch import Tensor

from renderkit.ops.checks import TensorChecker
from renderkit.ops.grouping import check_index, group_op
from renderkit.ops.packing import check_count, check_offsets
from renderkit.ops.point_search import farthest_points_op, knn_op

__all__ = ["furthestsampling", "grouping", "interpolation", "knnquery", "queryandgroup"]


def knnquery(
    nsample: int, xyz: Tensor, new_xyz: Tensor | None, offset: Tensor, new_offset: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the indices and distances, `(m, nsample)`, of the nearest points to `new_xyz`, or to `xyz`.

    A slot that the cloud cannot fill holds its first index and the distance 1e5.
    """
    xyz, new_xyz, _ = _check_points(xyz, new_xyz)
    return _knn(check_count("nsample", nsample), xyz, new_xyz, offset, new_offset)


def furthestsampling(xyz: Tensor, offset: Tensor, new_offset: Tensor) -> Tensor:
    """Returns `new_offset[-1]` indices: each cloud's first point, and then its farthest ones in turn."""
    xyz, _, _ = _check_points(xyz, None)
    offset, new_offset = _check_offsets(offset, new_offset)
    count = new_offset[-1].item() if len(new_offset) else 0
    return farthest_points_op((xyz, offset, new_offset), (count, True))[0]


def grouping(input: Tensor, idx: Tensor) -> Tensor:
    """Returns `input[idx]`, `(m, k, c)`, for `input` `(n, c)` and `idx` `(m, k)` from 0 to n - 1."""
    input = TensorChecker(batch=False).check("input", input, ("N", "c"))
    return _group(input, _check_idx(idx, input.device))


def queryandgroup(
    nsample: int,
    xyz: Tensor,
    new_xyz: Tensor | None,
    feat: Tensor,
    idx: Tensor | None,
    offset: Tensor,
    new_offset: Tensor,
    use_xyz: bool = True,
    return_indx: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Returns the neighbours' features, `(m, nsample, c)`, with `use_xyz` after their relative positions.

    The neighbours are `idx`, or else those of `knnquery`. Gradients reach `feat`, `xyz` and `new_xyz`.
    """
    xyz, new_xyz, checker = _check_points(xyz, new_xyz)
    feat = checker.check("feat", feat, ("N", "c"))
    if idx is None:
        idx, _ = _knn(check_count("nsample", nsample), xyz, new_xyz, offset, new_offset)
    idx = _check_idx(idx, xyz.device)
    if idx.shape[0] != new_xyz.shape[0]:
        raise ValueError(f"idx: expected {len(new_xyz)} rows, one for each query, got {len(idx)}")
    grouped = _group(feat, idx)
    if use_xyz:
        grouped = torch.cat([_group(xyz, idx) - new_xyz[:, None], grouped], dim=2)
    return (grouped, idx) if return_indx else grouped


def interpolation(
    xyz: Tensor, new_xyz: Tensor, feat: Tensor, offset: Tensor, new_offset: Tensor, k: int = 3
) -> Tensor:
    """Returns `(m, c)`: the mean of each query's neighbours' `feat`, weighted by 1 / (distance + 1e-8)."""
    xyz, new_xyz, checker = _check_points(xyz, new_xyz)
    feat = checker.check("feat", feat, ("N", "c"))
    idx, distance = _knn(check_count("k", k), xyz, new_xyz, offset, new_offset)
    weights = 1 / (distance + 1e-8)
    return (_group(feat, idx) * (weights / weights.sum(1, keepdim=True))[..., None]).sum(1)


def _check_points(xyz: Any, new_xyz: Any) -> tuple[Tensor, Tensor, TensorChecker]:
    checker = TensorChecker(batch=False)
    points = checker.check("xyz", xyz, ("N", 3))
    queries = points if new_xyz is None else checker.check("new_xyz", new_xyz, ("m", 3))
    return points, queries, checker


def _check_offsets(offset: Any, new_offset: Any) -> tuple[Tensor, Tensor]:
    ends = check_offsets("offset", offset)
    return ends, check_offsets("new_offset", new_offset, ends)


def _check_idx(idx: Any, device: torch.device) -> Tensor:
    index = check_index("idx", idx, device)
    if index.ndim != 2:
        raise ValueError(f"idx: expected shape (m, k), got {tuple(index.shape)}")
    return index


def _knn(k: int, xyz: Tensor, new_xyz: Tensor, offset: Any, new_offset: Any) -> tuple[Tensor, Tensor]:
    idx, distance = knn_op((xyz, new_xyz, *_check_offsets(offset, new_offset)), (k, True))
    return idx, distance


def _group(features: Tensor, idx: Tensor) -> Tensor:
    return group_op((features, idx), (True,))[0]
