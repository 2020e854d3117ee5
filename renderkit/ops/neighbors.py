"""Neighbours in a batch of clouds of any dimension: kNN, ball query, their distances, and FPS.

Clouds are contiguous float32 `(B, N, D)`, as `check_clouds` returns them. A point that is not finite is
nobody's neighbour and has none, so NaN pads a cloud. Up to three dimensions the searches use a k-d tree, and
beyond that brute force. Neither stores a distance matrix.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from renderkit.ops.checks import TensorChecker, check_float
from renderkit.ops.grouping import group_vjp
from renderkit.ops.native import kernels, launch_context, maybe_to_dlpack, to_dlpack
from renderkit.ops.packing import check_count
from renderkit.ops.point_search import farthest_points, workspace_allocator
from renderkit.ops.registry import MaybeTensors, Tensors, define_nondifferentiable_op, define_op

_TREE_DIMS = 3


def check_clouds(**clouds: Any) -> list[Tensor]:
    """Validates batches of clouds that share a batch size, a dimension and a device."""
    checker = TensorChecker(batch=False)
    for name, cloud in clouds.items():
        checker.check(name, cloud, ("B", f"{name}'s points", "D"))
        if cloud.shape[2] == 0:
            raise ValueError(f"{name}: expected at least one coordinate, got shape {tuple(cloud.shape)}")
    return checker.tensors


def nearest_neighbors(points: Tensor, queries: Tensor, k: int, norm: int = 2) -> Tensor:
    """Finds each query's `k` nearest points by the L1 or L2 norm, the lower index first in a tie.

    Returns int32 indices `(B, M, k)` by rising distance, padded with -1.
    """
    return _search_op((points, queries), (check_count("k", k), _check_norm(norm), None))[0]


def ball_query(points: Tensor, queries: Tensor, k: int, radius: float) -> Tensor:
    """Finds the first `k` points that are less than `radius` from each query, as PointNet++ does.

    Returns rising int32 indices `(B, M, k)`, padded with -1.
    """
    return _search_op((points, queries), (check_count("k", k), 2, check_float("radius", radius, 0)))[0]


def neighbor_distances(points: Tensor, queries: Tensor, index: Tensor, norm: int = 2) -> Tensor:
    """The L1 or squared L2 distances `(B, M, k)` to the neighbours that a search found, and zero for -1.

    Gradients reach both clouds. Those of the points are summed as in `group`.
    """
    return _distances_op((points, queries, index), (_check_norm(norm),))[0]


def farthest_points_nd(points: Tensor, count: int) -> Tensor:
    """`farthest_points` in any dimension. Returns int32 indices `(B, count)`."""
    if points.shape[2] <= _TREE_DIMS:
        return farthest_points(_to_tree_dims(points), count)
    return _brute_force_fps_op((points,), (check_count("count", count),))[0]


def _check_norm(norm: Any) -> int:
    if norm not in (1, 2):
        raise ValueError(f"norm: expected 1 or 2, got {norm!r}")
    return int(norm)


def _to_tree_dims(points: Tensor) -> Tensor:
    """Pads a line or a plane with zeros to three dimensions, which changes no distance."""
    return pad(points, (0, _TREE_DIMS - points.shape[2])) if points.shape[2] < _TREE_DIMS else points


def _allocate_index(points: Tensor, queries: Tensor, k: int, *_: Any) -> Tensors:
    return (points.new_empty((*queries.shape[:2], k), dtype=torch.int32),)


def _search(points: Tensor, queries: Tensor, k: int, norm: int, radius: float | None) -> Tensors:
    (index,) = _allocate_index(points, queries, k)
    if not (index.numel() and points.numel()):
        return (index.fill_(-1),)
    device, padded = points.device, _to_tree_dims(points)
    clouds = to_dlpack(padded), to_dlpack(padded if queries is points else _to_tree_dims(queries))
    kernels.pointops.find_neighbors(
        launch_context(device), *clouds, k, norm, radius, to_dlpack(index), workspace_allocator(device)
    )
    return (index,)


def _allocate_distances(points: Tensor, _queries: Tensor, index: Tensor, *_: Any) -> Tensors:
    return (points.new_empty(index.shape),)


def _distances_forward(points: Tensor, queries: Tensor, index: Tensor, norm: int) -> Tensors:
    (distance,) = _allocate_distances(points, queries, index)
    if not (index.numel() and points.numel()):
        return (distance.zero_(),)
    arrays = to_dlpack(points), to_dlpack(queries), to_dlpack(index)
    kernels.pointops.neighbor_distances(
        launch_context(points.device), *arrays, index.shape[2], norm, to_dlpack(distance)
    )
    return (distance,)


def _distances_backward(
    needs_input_grad: Sequence[bool], grad: Tensor, points: Tensor, queries: Tensor, index: Tensor, norm: int
) -> MaybeTensors:
    if not (index.numel() and points.numel()):
        return torch.zeros_like(points), torch.zeros_like(queries), None
    grad_neighbors = points.new_empty((*index.shape, points.shape[2])) if needs_input_grad[0] else None
    grad_queries = torch.empty_like(queries) if needs_input_grad[1] else None
    arrays = to_dlpack(points), to_dlpack(queries), to_dlpack(index)
    grads = to_dlpack(grad), maybe_to_dlpack(grad_queries), maybe_to_dlpack(grad_neighbors)
    kernels.pointops.neighbor_distances_backward(
        launch_context(points.device), *arrays, index.shape[2], norm, *grads
    )
    return None if grad_neighbors is None else group_vjp(points, index, grad_neighbors), grad_queries, None


def _allocate_samples(points: Tensor, count: int) -> Tensors:
    return (points.new_empty((points.shape[0], count), dtype=torch.int32),)


def _brute_force_fps(points: Tensor, count: int) -> Tensors:
    (index,), device = _allocate_samples(points, count), points.device
    if index.numel():
        kernels.pointops.brute_force_fps(
            launch_context(device), to_dlpack(points), count, to_dlpack(index), workspace_allocator(device)
        )
    return (index,)


_search_op = define_nondifferentiable_op(
    "find_neighbors",
    inputs=("points", "queries"),
    options="SymInt k, int norm, float? radius",
    outputs=1,
    allocate=_allocate_index,
    forward=_search,
)
_distances_op = define_op(
    "neighbor_distances",
    inputs=("points", "queries", "index"),
    options="int norm",
    outputs=("distance",),
    saved=(),
    allocate=_allocate_distances,
    forward=_distances_forward,
    backward=_distances_backward,
)
_brute_force_fps_op = define_nondifferentiable_op(
    "brute_force_fps",
    inputs=("points",),
    options="SymInt count",
    outputs=1,
    allocate=_allocate_samples,
    forward=_brute_force_fps,
)
