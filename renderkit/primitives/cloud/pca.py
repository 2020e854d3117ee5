"""Closed-form PCA of small groups of points. Matrices are `(3, 3, N)`, so each entry is a row of N."""

import numpy as np
from numpy.typing import NDArray

from renderkit.geometry.sim3 import Float64Array

_IDENTITY = np.eye(3)[..., None]
_TINY = 1e-100


def covariances(groups: NDArray[np.float32]) -> Float64Array:
    """The covariances of N groups of K points, `(K, N, 3)`, each scaled to a trace of 1."""
    offsets = np.ascontiguousarray(np.moveaxis(groups, 2, 0), np.float64)
    offsets -= offsets.mean(1, keepdims=True)
    products: Float64Array = np.einsum("ikn,jkn->ijn", offsets, offsets)
    products /= np.trace(products) + _TINY
    return products


def sphericity(matrices: Float64Array) -> Float64Array:
    """`(N,)`: the product of the eigenvalues over their mean cubed: 0 for a plane, 1 if isotropic."""
    return 27 * _determinants(matrices)


def pca_normal(matrices: Float64Array) -> Float64Array:
    """`(3, N)`: the unit eigenvector of the smallest eigenvalue, or zero where that is not unique.

    The eigenvalue is the trigonometric solution of the characteristic cubic. With it subtracted, the matrix
    has rank 2, and each row of its adjugate lies along the eigenvector.
    """
    centered = matrices - _IDENTITY / 3
    width = np.sqrt(np.square(centered).sum((0, 1)) / 6) + _TINY
    angle = np.arccos((_determinants(centered / width) / 2).clip(-1, 1))
    singular = centered - _IDENTITY * 2 * width * np.cos((angle + 2 * np.pi) / 3)
    rows = np.stack([np.cross(singular[i - 2], singular[i - 1], axis=0) for i in range(3)])
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    normals: Float64Array = np.take_along_axis(rows / (lengths + _TINY), lengths.argmax(0)[None], 0)[0]
    return normals


def _determinants(matrices: Float64Array) -> Float64Array:
    volumes: Float64Array = (matrices[0] * np.cross(matrices[1], matrices[2], axis=0)).sum(0)
    return volumes
