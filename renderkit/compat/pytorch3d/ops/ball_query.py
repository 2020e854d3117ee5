"""The ball query of PointNet++ (Qi et al., 2017), in padded batches of clouds."""

from torch import Tensor

from renderkit.compat.pytorch3d.ops.knn import KNN
from renderkit.compat.pytorch3d.ops.utils import centered_float32, check_lengths, masked_gather, pad_with_nan
from renderkit.ops import neighbors
from renderkit.ops.packing import check_count


def ball_query(
    p1: Tensor,
    p2: Tensor,
    lengths1: Tensor | None = None,
    lengths2: Tensor | None = None,
    K: int = 500,
    radius: float = 0.2,
    return_nn: bool = True,
    skip_points_outside_cube: bool = False,
) -> KNN:
    """Finds the first `K` points of `p2` `(N, P2, D)` within `radius` of each point of `p1` `(N, P1, D)`.

    They are in the order of their indices, and need not be the nearest. An empty slot has the index -1, and
    zeros in `dists` and `knn`. `skip_points_outside_cube` changes no result, and is ignored.
    """
    neighbors.check_clouds(p1=p1, p2=p2)
    lengths1, lengths2 = check_lengths("lengths1", lengths1, p1), check_lengths("lengths2", lengths2, p2)
    queries, points = centered_float32(p1, p2, lengths=lengths2)
    index = neighbors.ball_query(
        pad_with_nan(points, lengths2), pad_with_nan(queries, lengths1), check_count("K", K), radius
    )
    dists = neighbors.neighbor_distances(points, queries, index)
    return KNN(dists, index.long(), masked_gather(p2, index) if return_nn else None)
