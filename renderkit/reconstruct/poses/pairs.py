"""Choosing the pairs of images to match: neighbours in a sequence, and look-alikes by image retrieval."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Pair = tuple[int, int]
"""Two images' indices, the lower first."""

# VLAD's vocabulary: its words, and the sample and the iterations of its k-means.
_WORDS, _SAMPLED_DESCRIPTORS, _ITERATIONS = 64, 50_000, 8


def sequential_pairs(count: int, offsets: Sequence[int]) -> set[Pair]:
    return {(first, first + offset) for offset in offsets for first in range(count - offset)}


def top_pairs(scores: NDArray[np.floating], per_image: int) -> set[Pair]:
    """Pairs each image with those that have the highest `(N, N)` scores. A score of -inf rules a pair out."""
    best = np.argsort(-scores, axis=1, kind="stable")[:, :per_image]
    return {
        (min(first, second), max(first, second))
        for first, row in enumerate(best.tolist())
        for second in row
        if first != second and scores[first, second] > -np.inf
    }


def image_similarities(descriptors: Sequence[NDArray[np.uint8]]) -> NDArray[np.float32]:
    """`(N, N)`, the cosines between the images' VLAD vectors, with -inf on the diagonal.

    VLAD (Jégou et al., 2010) sums the residuals of an image's descriptors at each word of a vocabulary, which
    is learned here from the images themselves. Each word's sum is normalised, as in Arandjelović and
    Zisserman (2013).
    """
    rng, share = np.random.default_rng(0), _SAMPLED_DESCRIPTORS // len(descriptors) + 1
    sample = np.concatenate([rng.permutation(rows)[:share] for rows in descriptors]).astype(np.float32)
    words = rng.permutation(sample)[:_WORDS]
    for _ in range(_ITERATIONS):
        sums, counts = _residuals(sample, words)
        words = words + sums / np.maximum(counts, 1)
    vectors = np.stack(
        [_normalize(_residuals(rows.astype(np.float32), words)[0]).ravel() for rows in descriptors]
    )
    vectors = _normalize(vectors - vectors.mean(0))
    similarities: NDArray[np.float32] = vectors @ vectors.T
    np.fill_diagonal(similarities, -np.inf)
    return similarities


def _residuals(
    descriptors: NDArray[np.float32], words: NDArray[np.float32]
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """For each word, the sum of the residuals of the descriptors nearest to it, and their count `(K, 1)`."""
    nearest = np.argmax(descriptors @ words.T - (words**2).sum(1) / 2, axis=1)
    members = (nearest == np.arange(len(words))[:, None]).astype(np.float32)
    counts = members.sum(1, keepdims=True)
    return members @ descriptors - counts * words, counts


def _normalize(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.asarray(rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-9), np.float32)
