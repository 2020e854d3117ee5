"""Weighted k-means in torch. It is seeded, and sums in integers, so a result repeats on a GPU too."""

import math
from itertools import pairwise

import torch
from torch import Tensor

# Rows at a time: on the CPU so that their distances stay in the cache, and on a GPU to bound the memory.
_CPU_CHUNK_ROWS, _GPU_CHUNK_ROWS = 2**11, 2**18
_COARSE_SAMPLES_PER_CELL = 256
_MIN_RELATIVE_WEIGHT = 1e-6  # so that no row's weight is rounded to 0


def kmeans(points: Tensor, weights: Tensor, k: int, iterations: int, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Clusters `(N, D)` points by Lloyd's algorithm on two levels, in O(N √k) time an iteration.

    The points are first split into about √k cells. Each cell gets a share of the `k` centroids, and its
    points are compared with those alone.

    Returns:
        At most `k` centroids `(K, D)`, each of which has a point, and each point's index among them `(N,)`.
    """
    if len(points) <= k:
        return points, torch.arange(len(points), device=points.device)
    scale = points.abs().max().clamp_min(torch.finfo(points.dtype).tiny)
    points = points / scale
    weights = (weights / weights.max().clamp_min(torch.finfo(weights.dtype).tiny)).clamp_min(
        _MIN_RELATIVE_WEIGHT
    )
    # Drawn on the CPU, whose generator gives the same numbers everywhere.
    noise = torch.empty(len(points)).exponential_(generator=torch.Generator().manual_seed(seed))
    noise = noise.to(points.device)

    n_cells = math.isqrt(k)
    sample = slice(None, None, max(len(points) // (n_cells * _COARSE_SAMPLES_PER_CELL), 1))
    rows, row_weights = points[sample].contiguous(), weights[sample]
    coarse = rows[(noise[sample] / row_weights).argsort(stable=True)[:n_cells]]
    for _ in range(iterations):
        coarse = _update(rows, row_weights, _nearest(rows, coarse), coarse)
    cells = _nearest(points, coarse)

    # The k seeds are sampled without replacement (Efraimidis and Spirakis), in proportion to their share
    # of the error, as in k-means++. Every cell has at least one.
    error = weights * (points - coarse[cells]).square_().sum(1)
    priority = noise / error.clamp_min(torch.finfo(error.dtype).tiny ** 0.5)
    order = priority.argsort(stable=True)
    sorted_cells, by_cell = cells[order].sort(stable=True)
    is_seed = by_cell < k - n_cells
    is_seed[0] = True
    is_seed[1:] |= sorted_cells[1:] != sorted_cells[:-1]
    order = order[by_cell]
    points, weights = points[order], weights[order]
    centroids = points[is_seed]
    edges = torch.arange(n_cells + 1, device=points.device)
    row_edges = torch.searchsorted(sorted_cells, edges).tolist()
    seed_edges = torch.searchsorted(sorted_cells[is_seed], edges).tolist()
    spans = [
        (slice(*rows), slice(*seeds))
        for rows, seeds in zip(pairwise(row_edges), pairwise(seed_edges), strict=True)
        if rows[0] < rows[1]
    ]
    for _ in range(iterations):
        labels = torch.cat([_nearest(points[rows], centroids[seeds]) + seeds.start for rows, seeds in spans])
        centroids = _update(points, weights, labels, centroids)
    used, labels = labels.unique(return_inverse=True)
    return centroids[used] * scale, torch.empty_like(labels).scatter_(0, order, labels)


def _chunk_rows(points: Tensor) -> int:
    return _CPU_CHUNK_ROWS if points.is_cpu else _GPU_CHUNK_ROWS


def _nearest(points: Tensor, centroids: Tensor) -> Tensor:
    """The index of each point's nearest centroid, by |c|² - 2 p·c."""
    norms = centroids.square().sum(1)
    chunks = points.split(_chunk_rows(points))
    return torch.cat([torch.addmm(norms, chunk, centroids.T, alpha=-2).min(1).indices for chunk in chunks])


def _update(points: Tensor, weights: Tensor, labels: Tensor, centroids: Tensor) -> Tensor:
    """Each cluster's weighted mean; an empty one keeps its centroid. Points and weights are within ±1."""
    fixed_point = 2.0 ** (62 - len(points).bit_length())
    scaled = weights * fixed_point
    totals = labels.new_zeros(len(centroids)).index_add_(0, labels, scaled.long())[:, None]
    sums, rows = labels.new_zeros(centroids.shape), _chunk_rows(points)
    for chunk, weight, label in zip(points.split(rows), scaled.split(rows), labels.split(rows), strict=True):
        sums.index_add_(0, label, (chunk * weight[:, None]).long())
    return torch.where(totals > 0, sums / totals, centroids)
