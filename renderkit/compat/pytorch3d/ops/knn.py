"""K nearest neighbours in padded batches of clouds."""

from typing import NamedTuple

import torch
from torch import Tensor

from renderkit.compat.pytorch3d.ops.utils import (
    centered_float32,
    check_lengths,
    masked_gather,
    pad_with_nan,
    padding_mask,
)
from renderkit.ops.neighbors import check_clouds, nearest_neighbors, neighbor_distances
from renderkit.ops.packing import check_count, check_integer_tensor


class KNN(NamedTuple):
    """The neighbours in `p2` of each point of `p1`."""

    dists: Tensor
    """`(N, P1, K)`: squared distances, or L1 distances with `norm=1`. Gradients reach both clouds."""
    idx: Tensor
    """`(N, P1, K)`, int64."""
    knn: Tensor | None
    """`(N, P1, K, D)`: the neighbours themselves, with `return_nn`."""


_KNN = KNN


def knn_points(
    p1: Tensor,
    p2: Tensor,
    lengths1: Tensor | None = None,
    lengths2: Tensor | None = None,
    norm: int = 2,
    K: int = 1,
    version: int = -1,
    return_nn: bool = False,
    return_sorted: bool = True,
) -> KNN:
    """Finds the `K` nearest points of `p2` `(N, P2, D)` to each point of `p1` `(N, P1, D)`.

    `dists` and `idx` are zero for the rows past `lengths1` and the slots past `lengths2`. The results are
    always sorted, and `version` is ignored.
    """
    check_clouds(p1=p1, p2=p2)
    lengths1, lengths2 = check_lengths("lengths1", lengths1, p1), check_lengths("lengths2", lengths2, p2)
    queries, points = centered_float32(p1, p2, lengths=lengths2)
    dists, index = search_padded(queries, points, lengths1, lengths2, check_count("K", K), norm)
    idx = index.clamp(min=0).long()
    return KNN(dists, idx, knn_gather(p2, idx, lengths2) if return_nn else None)


def search_padded(
    queries: Tensor, points: Tensor, query_lengths: Tensor | None, lengths: Tensor | None, k: int, norm: int
) -> tuple[Tensor, Tensor]:
    """The kNN of validated clouds: the distances, and int32 indices with -1 in the empty slots.

    A slot that is empty because of a point that is not finite has the distance NaN, so that a loss shows it.
    """
    index = nearest_neighbors(pad_with_nan(points, lengths), pad_with_nan(queries, query_lengths), k, norm)
    lost = index < 0
    if query_lengths is not None:
        lost &= ~padding_mask(query_lengths, queries.shape[1])[..., None]
    if lengths is not None:
        lost &= ~padding_mask(lengths, k)[:, None]
    elif k > points.shape[1]:
        lost[..., points.shape[1] :] = False
    return neighbor_distances(points, queries, index, norm).masked_fill(lost, torch.nan), index


def knn_gather(x: Tensor, idx: Tensor, lengths: Tensor | None = None) -> Tensor:
    """Gathers `x` `(N, M, U)` by `knn_points`'s `idx` `(N, L, K)`, into `(N, L, K, U)`.

    The slots past a cloud's length are zero.
    """
    if x.ndim != 3 or check_integer_tensor("idx", idx).ndim != 3 or len(x) != len(idx):
        raise ValueError(
            f"expected x of shape (N, M, U) and idx of (N, L, K), got {tuple(x.shape)} and {tuple(idx.shape)}"
        )
    lengths, k = check_lengths("lengths", lengths, x), idx.shape[2]
    if lengths is None and k > x.shape[1]:
        lengths = torch.full((len(x),), x.shape[1], device=x.device)
    return masked_gather(
        x, idx if lengths is None else idx.masked_fill(padding_mask(lengths, k)[:, None], -1)
    )
