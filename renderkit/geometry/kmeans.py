"""Weighted clustering in torch. It is seeded, and sums in integers, so a result repeats on a GPU too."""

import math

import numpy as np
import torch
from torch import Tensor

# Rows at a time: on the CPU so that their distances stay in the cache, and on a GPU to bound the memory.
_CPU_CHUNK_ROWS, _GPU_CHUNK_ROWS = 2**11, 2**17
# A cell's points are compared with at most this many times the mean number of centroids in a cell.
_MAX_CELL_IMBALANCE = 16
_CELL_ITERATIONS = 2
_MIN_RELATIVE_WEIGHT = 1e-6
_MAX_HISTOGRAM_BINS = 2048
_TINY = torch.finfo(torch.float32).tiny


def kmeans(points: Tensor, weights: Tensor, k: int, iterations: int, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Clusters finite float32 points `(N, D)` by Lloyd's algorithm, in O(N √k) time an iteration.

    Each iteration groups the centroids into √k cells, and compares a point with its present centroid and
    those of its nearest cell. The cells differ each time, so no boundary keeps a point from a centroid.

    Returns:
        At most `k` centroids `(K, D)`, each of which has a point, and each point's index among them `(N,)`.
        With no more than `k` distinct points, the centroids are those points.
    """
    generator = torch.Generator().manual_seed(seed)  # the CPU's, whose numbers are the same everywhere
    first, inverse = _distinct_rows(points, generator)
    points = points[first]
    if len(points) <= k:
        return points, inverse
    weights = _normalize(_sum_weights(weights, inverse, len(points)))
    scale = points.abs().max()
    points /= scale

    # As in k-means++, a seed's chance follows its weighted squared distance, here from the mean. They are
    # drawn without replacement (Efraimidis and Spirakis, 2006).
    labels = inverse.new_zeros(len(points))
    mean = _update(points, weights, labels, points[:1])
    noise = points.new_empty(len(points), device="cpu").exponential_(generator=generator).to(points.device)
    priority = weights * _distances(points, labels, mean) / noise.clamp_min(_TINY)
    centroids = points[priority.argsort(descending=True, stable=True)[:k]]

    for _ in range(iterations):
        candidates = _nearest_by_cell(points, centroids, generator)
        is_nearer = _distances(points, candidates, centroids) < _distances(points, labels, centroids)
        labels = torch.where(is_nearer, candidates, labels)
        centroids = _update(points, weights, labels, centroids)
    used, labels = labels.unique(return_inverse=True)
    return centroids[used] * scale, labels[inverse]


def scalar_codebook(values: Tensor, weights: Tensor, size: int, step: float) -> tuple[Tensor, Tensor]:
    """Quantises finite values `(N, C)`, with a weight for each row, to at most `size` ascending levels.

    The levels are the multiples of `step` that occur, since even steps compress best. Where those are too
    many, the neighbours whose merging adds the least weighted squared error are merged (Ward's method).

    Returns:
        The levels in float64, on the CPU, and each value's index among them `(N, C)`.
    """
    bins, inverse = (values.double() / step).round().unique(return_inverse=True)
    totals = _sum_weights(weights[:, None].expand_as(values).flatten(), inverse.flatten(), len(bins))
    levels, masses = bins.cpu().numpy() * step, totals.cpu().numpy()
    if len(levels) > _MAX_HISTOGRAM_BINS:  # merging takes quadratic time
        kept = np.linspace(0, len(levels) - 1, _MAX_HISTOGRAM_BINS).round().astype(np.intp)
        levels, masses = levels[kept], np.add.reduceat(masses, kept)
    while len(levels) > size:
        joint = masses[:-1] + masses[1:]
        left = (masses[:-1] * masses[1:] / joint * np.diff(levels) ** 2).argmin()
        levels[left] += (levels[left + 1] - levels[left]) * masses[left + 1] / joint[left]
        masses[left] = joint[left]
        levels, masses = np.delete(levels, left + 1), np.delete(masses, left + 1)
    boundaries = torch.from_numpy((levels[:-1] + levels[1:]) / 2).to(values.device)
    return torch.from_numpy(levels), torch.bucketize(values.double(), boundaries)


def _chunk_rows(points: Tensor) -> int:
    return _CPU_CHUNK_ROWS if points.is_cpu else _GPU_CHUNK_ROWS


def _normalize(weights: Tensor) -> Tensor:
    """Float32 weights of at most 1, with none so small that fixed point would round it to 0."""
    return (weights / weights.max().clamp_min(_TINY)).clamp_min(_MIN_RELATIVE_WEIGHT).float()


def _fixed_point(weights: Tensor) -> Tensor:
    """Normalised weights, scaled so that their sum just fits in an int64."""
    return weights * 2.0 ** (62 - len(weights).bit_length())


def _sum_weights(weights: Tensor, labels: Tensor, count: int) -> Tensor:
    """The total weight of each label in float64, up to a common factor."""
    return labels.new_zeros(count).index_add_(0, labels, _fixed_point(_normalize(weights)).long()).double()


def _distinct_rows(points: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """The index of each distinct row's first occurrence, and each row's index among those, by hashing."""
    factors = torch.randint(-(2**63), 2**63 - 1, points.shape[1:], generator=generator, device="cpu")
    factors = factors.to(points.device)
    # Adding 0 turns -0.0 into 0.0.
    chunks = ((chunk + 0.0).view(torch.int32) * factors for chunk in points.split(_chunk_rows(points)))
    hashes, inverse = torch.cat([chunk.sum(1) for chunk in chunks]).unique(return_inverse=True)
    rows = torch.arange(len(points), device=points.device)
    return torch.empty_like(hashes).scatter_reduce_(0, inverse, rows, "amin", include_self=False), inverse


def _nearest_by_cell(points: Tensor, centroids: Tensor, generator: torch.Generator) -> Tensor:
    """The index of each point's nearest centroid in its nearest cell, of √k new cells of centroids."""
    n_cells, ones = math.isqrt(len(centroids)), centroids.new_ones(len(centroids))
    chosen = torch.randperm(len(centroids), generator=generator, device="cpu")[:n_cells]
    centers = centroids[chosen.to(points.device)]
    for _ in range(_CELL_ITERATIONS):
        centers = _update(centroids, ones, _nearest(centroids, centers), centers)
    occupied, centroid_cells = _nearest(centroids, centers).unique(return_inverse=True)
    point_cells = _nearest(points, centers[occupied])
    order, rows_by_cell = _group(point_cells, len(occupied))
    _, members_by_cell = _group(centroid_cells, len(occupied))
    nearest = [
        members[_nearest(points[rows], centroids[members[: _MAX_CELL_IMBALANCE * n_cells]])]
        for rows, members in zip(rows_by_cell, members_by_cell, strict=True)
    ]
    return torch.empty_like(order).scatter_(0, order, torch.cat(nearest))


def _group(labels: Tensor, count: int) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The indices that sort the labels, whole and split by label."""
    order = labels.int().argsort(stable=True)
    return order, order.split_with_sizes(labels.bincount(minlength=count).tolist())


def _nearest(points: Tensor, centroids: Tensor) -> Tensor:
    """The index of each point's nearest centroid, by |c|² - 2 p·c."""
    norms = centroids.square().sum(1)
    chunks = points.split(_chunk_rows(points))
    return torch.cat([torch.addmm(norms, chunk, centroids.T, alpha=-2).min(1).indices for chunk in chunks])


def _distances(points: Tensor, labels: Tensor, centroids: Tensor) -> Tensor:
    """The squared distance from each point to its centroid."""
    chunks = zip(points.split(rows := _chunk_rows(points)), labels.split(rows), strict=True)
    return torch.cat([centroids.index_select(0, own).sub_(chunk).square_().sum(1) for chunk, own in chunks])


def _update(points: Tensor, weights: Tensor, labels: Tensor, centroids: Tensor) -> Tensor:
    """Each cluster's weighted mean; an empty one keeps its centroid. Points and weights are within ±1."""
    scaled = _fixed_point(weights)
    totals = labels.new_zeros(len(centroids)).index_add_(0, labels, scaled.long())[:, None]
    sums, rows = labels.new_zeros(centroids.shape), _chunk_rows(points)
    for chunk, weight, own in zip(points.split(rows), scaled.split(rows), labels.split(rows), strict=True):
        sums.index_add_(0, own, (chunk * weight[:, None]).long())
    return torch.where(totals > 0, sums.float() / totals, centroids)
