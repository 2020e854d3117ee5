"""Searches by brute force, in NumPy. In float32 they round as the ops promise to, and agree exactly."""

import itertools

import numpy as np


def squared_distances(points, queries, dtype=np.float64):
    """(M, N), and NaN where either is not finite."""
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
    picks = []
    for _ in range(count):
        picks.append(nearest.argmax())
        nearest = np.fmin(nearest, squared_distances(points, points[picks[-1:]], dtype)[0])
    return np.array(picks, dtype=int)


def shortfalls(points, picks):
    """For each pick after the first, by what share of the squared distance it is short of the farthest."""
    nearest, found = np.full(len(points), np.inf), []
    for last, pick in itertools.pairwise(picks):
        nearest = np.minimum(nearest, squared_distances(points, points[[last]])[0])
        found.append(1 - nearest[pick] / nearest.max())
    return np.array(found)


def group(features, index):
    """On torch tensors, for autograd."""
    return features[index.long()] * (index >= 0)[..., None]
