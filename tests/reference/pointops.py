"""Searches by brute force, in NumPy. In float32 they round as the ops promise to, and agree exactly."""

import itertools

import numpy as np


def squared_distances(points, queries, dtype=np.float64):
    """The (M, N) squared distances, NaN where either point is not finite."""
    points, queries = (np.where(np.isfinite(a), a, np.nan).astype(dtype) for a in (points, queries))
    with np.errstate(over="ignore", under="ignore"):
        x, y, z = (np.square(points[:, axis] - queries[:, axis, None]) for axis in range(3))
        return x + y + z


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
