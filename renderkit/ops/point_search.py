"""Exact searches in point clouds: k nearest neighbours (kNN), and farthest-point sampling (FPS)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from renderkit.ops.checks import TensorChecker
from renderkit.ops.native import kernels, launch_context, to_dlpack, workspace
from renderkit.ops.packing import Offsets, check_count, check_no_empty_clouds, check_offsets, cloud_layout
from renderkit.ops.registry import Tensors, define_nondifferentiable_op

_POINTOPS_NAMES = (("xyz", "offset"), ("new_xyz", "new_offset"))


def knn(
    points: Tensor,
    queries: Tensor | None,
    k: int,
    *,
    offsets: Offsets | None = None,
    query_offsets: Offsets | None = None,
) -> tuple[Tensor, Tensor]:
    """Finds each query's `k` nearest points, exactly: by rising distance, the lower index first in a tie.

    A point that is not finite is nobody's neighbour, and such a query has none. A slot that cannot be filled
    holds index -1 and distance inf. The results have no gradient, and the same bits on every device.

    Args:
        points: `([B,] N, 3)`.
        queries: `([B,] M, 3)`, or None for the points themselves. An array without the batch axis is
            broadcast.
        offsets: for clouds packed end to end in `(N, 3)`, the row at which each ends: `[2, 5]` is rows 0
            to 1 and 2 to 4. A list, or a tensor on any device.
        query_offsets: the same for the queries, if there are both `offsets` and `queries`.

    Returns:
        The index, int32, and the Euclidean distance, float32, both `([B,] M, k)`. With a batch axis an index
        is a row of its own cloud, and with `offsets` a row of the whole array.
    """
    checker = TensorChecker(batch=offsets is None)
    points = checker.check("points", points, ("N", 3))
    if (query_offsets is not None) != (offsets is not None and queries is not None):
        raise ValueError("query_offsets: give them when there are both offsets and queries, and only then")
    if queries is not None:
        queries = checker.expand_batch(checker.check("queries", queries, ("M", 3)), 2)
    ends = None if offsets is None else check_offsets("offsets", offsets)
    query_ends = None if query_offsets is None else check_offsets("query_offsets", query_offsets, ends)
    index, distance = knn_op((points, queries, ends, query_ends), (check_count("k", k), False))
    return index, distance


def farthest_points(
    points: Tensor, count: int, *, offsets: Offsets | None = None, sample_offsets: Offsets | None = None
) -> Tensor:
    """Samples a cloud's first point, and then repeatedly the point farthest from all earlier samples.

    The lowest index wins a tie, so a shorter run is a prefix of a longer one, and the result is the same on
    every device. Points that are not finite are skipped. Once no distinct point is left, the first sample
    repeats; a cloud with no finite point repeats its first row.

    Args:
        points: `([B,] N, 3)`. An empty cloud can give no samples.
        count: the length of the result. With `offsets`, that is the samples of all clouds together.
        offsets: for clouds packed end to end in `(N, 3)`, the row at which each ends, as for `knn`.
        sample_offsets: with `offsets`, where each cloud's samples end. The last is `count`.

    Returns:
        `([B,] count)` indices, int32, in sampling order. With a batch axis an index is a row of its own
        cloud, and with `offsets` a row of the whole array.
    """
    points = TensorChecker(batch=offsets is None).check("points", points, ("N", 3))
    count = check_count("count", count)
    if (sample_offsets is None) != (offsets is None):
        raise ValueError("sample_offsets: give them when there are offsets, and only then")
    ends = None if offsets is None else check_offsets("offsets", offsets)
    sample_ends = None if sample_offsets is None else check_offsets("sample_offsets", sample_offsets, ends)
    return farthest_points_op((points, ends, sample_ends), (count, False))[0]


def workspace_allocator(device: torch.device) -> Callable[[int], Any]:
    """The callback through which a search asks for its scratch memory."""
    return lambda size: to_dlpack(workspace(size, device))


def _allocate_neighbors(
    points: Tensor, queries: Tensor | None, _offsets: Any, _query_offsets: Any, k: int, *_: Any
) -> Tensors:
    shape = (*(points if queries is None else queries).shape[:-1], k)
    return points.new_empty(shape, dtype=torch.int32), points.new_empty(shape)


def _knn_forward(
    points: Tensor,
    queries: Tensor | None,
    offsets: Tensor | None,
    query_offsets: Tensor | None,
    k: int,
    as_pointops: bool,
) -> Tensors:
    names = _POINTOPS_NAMES if as_pointops else (("points", "offsets"), ("queries", "query_offsets"))
    device = points.device
    query_clouds = clouds = cloud_layout(names[0], offsets, points.shape[:-1], device)
    queries = points if queries is None else queries
    if queries is not points or (query_offsets is not None and query_offsets is not offsets):
        # One cloud answers a whole batch of queries with one tree.
        shape = queries.shape[:-1] if points.ndim == 3 else (queries.numel() // 3,)
        query_clouds = cloud_layout(names[1], query_offsets, shape, device)
    if as_pointops:
        check_no_empty_clouds(names[0][0], clouds, query_clouds, "queries")
    index, distance = _allocate_neighbors(points, queries, None, None, k)
    if index.numel():
        separate_queries = (
            None if queries is points and query_clouds.sizes == clouds.sizes else to_dlpack(queries)
        )
        arrays = to_dlpack(points), clouds.native(), separate_queries, query_clouds.native()
        kernels.pointops.knn(
            launch_context(device),
            *arrays,
            k,
            as_pointops,
            to_dlpack(index),
            to_dlpack(distance),
            workspace_allocator(device),
        )
    return index, distance


def _allocate_samples(points: Tensor, _offsets: Any, _sample_offsets: Any, count: int, *_: Any) -> Tensors:
    return (points.new_empty((*points.shape[:-2], count), dtype=torch.int32),)


def _farthest_points_forward(
    points: Tensor, offsets: Tensor | None, sample_offsets: Tensor | None, count: int, as_pointops: bool
) -> Tensors:
    names = _POINTOPS_NAMES if as_pointops else (("points", "offsets"), ("count", "sample_offsets"))
    device = points.device
    clouds = cloud_layout(names[0], offsets, points.shape[:-1], device)
    samples = cloud_layout(names[1], sample_offsets, (*points.shape[:-2], count), device)
    check_no_empty_clouds(names[0][0], clouds, samples, "samples")
    (index,) = _allocate_samples(points, None, None, count)
    if index.numel():
        arrays = to_dlpack(points), clouds.native(), samples.native(), to_dlpack(index)
        kernels.pointops.farthest_point_sample(launch_context(device), *arrays, workspace_allocator(device))
    return (index,)


# `as_pointops` names the arguments in errors as pointops does, and pads clouds smaller than k as it does.
knn_op = define_nondifferentiable_op(
    "knn",
    inputs=("points", "queries?", "offsets?", "query_offsets?"),
    options="SymInt k, bool as_pointops",
    outputs=2,
    allocate=_allocate_neighbors,
    forward=_knn_forward,
)
farthest_points_op = define_nondifferentiable_op(
    "farthest_points",
    inputs=("points", "offsets?", "sample_offsets?"),
    options="SymInt count, bool as_pointops",
    outputs=1,
    allocate=_allocate_samples,
    forward=_farthest_points_forward,
)
