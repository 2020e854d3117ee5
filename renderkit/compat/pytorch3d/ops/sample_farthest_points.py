"""Farthest point sampling in padded batches of clouds."""

from collections.abc import Sequence

import torch
from torch import Tensor

from renderkit.compat.pytorch3d.ops.utils import (
    centered_float32,
    check_lengths,
    check_per_cloud,
    masked_gather,
    pad_with_nan,
    padding_mask,
)
from renderkit.ops.neighbors import check_clouds, farthest_points_nd
from renderkit.ops.packing import check_count


def sample_farthest_points(
    points: Tensor,
    lengths: Tensor | None = None,
    K: int | Sequence[int] | Tensor = 50,
    random_start_point: bool = False,
) -> tuple[Tensor, Tensor]:
    """Samples `K` points of each cloud of `(N, P, D)`, each the farthest from those before it.

    `K` is one number, or one for each cloud. The first sample is the first point, or a random one.

    Returns:
        The samples `(N, max K, D)`, whose gradients reach `points`, and their int64 indices `(N, max K)`.
        Past a cloud's own `K` or its length they are zero and -1.
    """
    check_clouds(points=points)
    lengths = limits = check_lengths("lengths", lengths, points)
    if isinstance(K, list | tuple) or getattr(K, "ndim", 0) > 0:
        counts = check_per_cloud("K", K, points)
        width = max((check_count("K", count) for count in counts.tolist()), default=0)
        limits = counts if lengths is None else counts.minimum(lengths)
    else:
        width = check_count("K", K)
    idx = points.new_full((len(points), width), -1, dtype=torch.int64)
    if (count := min(width, points.shape[1])) and len(points):
        clouds = pad_with_nan(centered_float32(points.detach(), lengths=lengths)[0], lengths)
        idx[:, :count] = (
            _sample_from_random_start(clouds, lengths, count)
            if random_start_point
            else farthest_points_nd(clouds, count)
        )
    if limits is not None:
        idx.masked_fill_(padding_mask(limits, width), -1)
    return masked_gather(points, idx), idx


def _sample_from_random_start(clouds: Tensor, lengths: Tensor | None, count: int) -> Tensor:
    """Samples each cloud with a copy of a random point put before it. The original is then never picked."""
    sizes = clouds.shape[1] if lengths is None else lengths.clamp(min=1)
    starts = torch.randint(2**62, (len(clouds),), device=clouds.device) % sizes
    copies = clouds[torch.arange(len(clouds), device=clouds.device), starts]
    index = farthest_points_nd(torch.cat([copies[:, None], clouds], 1), count).long()
    return torch.where(index == 0, starts[:, None], index - 1)
