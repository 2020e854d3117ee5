"""Searches by brute force, in NumPy. In float32 they round as the ops promise to, and agree exactly."""

import itertools

import numpy as np


def squared_distances(points, queries, dtype=np.float64, term=np.square):
    """The (M, N) squared distances, NaN where either point is not finite. `np.abs` gives L1 distances."""
    points, queries = (np.where(np.isfinite(a), a, np.nan).astype(dtype) for a in (points, queries))
    with np.errstate(over="ignore", under="ignore"):
        return sum(term(points[:, axis] - queries[:, axis, None]) for axis in range(points.shape[1]))


def neighbors(points, queries, k, norm=2, radius=None, dtype=np.float64):
    """The k nearest points, or the first k within a radius, and their L1 or squared L2 distances.

    Empty slots hold -1 and 0.
    """
    distances = squared_distances(points, queries, dtype, np.abs if norm == 1 else np.square)
    distances = np.pad(distances, ((0, 0), (0, k)), constant_values=np.nan)
    if radius is not None:
        distances[distances >= dtype(radius) ** 2] = np.nan
    index = np.argsort(distances if radius is None else np.isnan(distances), axis=1, kind="stable")[:, :k]
    found = np.take_along_axis(distances, index, axis=1)
    return np.where(np.isnan(found), -1, index), np.where(np.isnan(found), 0, found)


def knn(points, queries, k, dtype=np.float64):
    squares = np.pad(squared_distances(points, queries, dtype), ((0, 0), (0, k)), constant_values=np.nan)
    index = np.argsort(squares, axis=1, kind="stable")[:, :k]
    distance = np.sqrt(np.take_along_axis(squares, index, axis=1))
    return np.where(np.isnan(distance), -1, index), np.where(np.isnan(distance), np.inf, distance)


def farthest_points(points, count, dtype=np.float64):
    nearest = np.where(np.isfinite(points).all(1), np.inf, -1).astype(dtype)
    samples = []
    for _ in range(count):
        samples.append(nearest.argmax())
        nearest = np.fmin(nearest, squared_distances(points, points[samples[-1:]], dtype)[0])
    return np.array(samples, dtype=int)


def shortfalls(points, samples):
    """The fraction of the squared distance by which each later sample falls short of the farthest point."""
    nearest, found = np.full(len(points), np.inf), []
    for last, pick in itertools.pairwise(samples):
        nearest = np.minimum(nearest, squared_distances(points, points[[last]])[0])
        found.append(1 - nearest[pick] / nearest.max())
    return np.array(found)


def group(features, index):
    """Gathers rows of torch tensors, so that autograd gives the gradient."""
    return features[index.long()] * (index >= 0)[..., None]


def neighbor_distances(points, queries, index, norm):
    """The distances to a batch's neighbours, as torch tensors."""
    pairs = (points[:, None] - queries[:, :, None]).abs().pow(norm).sum(-1)
    return pairs.gather(2, index.long().clamp(min=0)) * (index >= 0)
