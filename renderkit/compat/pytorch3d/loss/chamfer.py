"""The Chamfer distance between two batches of clouds."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from renderkit.compat.pytorch3d.ops.knn import search_padded
from renderkit.compat.pytorch3d.ops.utils import centered_float32, check_lengths, masked_gather, padding_mask
from renderkit.compat.pytorch3d.structures import Pointclouds
from renderkit.ops.neighbors import check_clouds

_COSINE_EPSILON = 1e-6


class _Clouds(NamedTuple):
    points: Tensor
    lengths: Tensor | None
    normals: Tensor | None


def chamfer_distance(
    x: Tensor | Pointclouds,
    y: Tensor | Pointclouds,
    x_lengths: Tensor | None = None,
    y_lengths: Tensor | None = None,
    x_normals: Tensor | None = None,
    y_normals: Tensor | None = None,
    weights: Tensor | None = None,
    batch_reduction: str | None = "mean",
    point_reduction: str | None = "mean",
    norm: int = 2,
    single_directional: bool = False,
    abs_cosine: bool = True,
) -> tuple[Any, Any]:
    """The distances from each point to the nearest of the other cloud, reduced over both directions.

    Args:
        x, y: `(N, P1, D)` and `(N, P2, D)`, or `Pointclouds`, which bring their own lengths and normals.
        weights: `(N,)`, a factor on each pair of clouds. The batch's mean divides by their sum.
        batch_reduction: `mean`, `sum` or None.
        point_reduction: `mean`, `sum`, `max` or None. `max` is the Hausdorff distance: it takes the larger
            direction, and no normals. None gives a value for each point, and a pair for the two directions.
        norm: 2 for squared distances, or 1 for L1.
        single_directional: only from `x` to `y`.
        abs_cosine: whether opposite normals count as equal.

    Returns:
        The loss, and that of the normals, 1 - cos, which is None unless both clouds have them.
    """
    _check_reductions(batch_reduction, point_reduction)
    first, second = _unpack(x, x_lengths, x_normals), _unpack(y, y_lengths, y_normals)
    check_clouds(x=first.points, y=second.points)
    first, second = _validate("x", first), _validate("y", second)
    x, y = centered_float32(first.points, second.points, lengths=second.lengths)
    first, second = first._replace(points=x), second._replace(points=y)
    if point_reduction == "max" and first.normals is not None and second.normals is not None:
        raise ValueError('point_reduction: "max" takes no normals')
    if weights is not None:
        weights = torch.as_tensor(weights)
        if weights.shape != x.shape[:1]:
            raise ValueError(f"weights: expected shape ({len(x)},), got {tuple(weights.shape)}")
        if not (weights >= 0).all():
            raise ValueError("weights: expected numbers of at least 0")
        weights = weights.to(x)

    directions = [(first, second)] if single_directional else [(first, second), (second, first)]
    terms = [
        [
            _reduce_points(term, source.lengths, weights, point_reduction)
            for term in _point_losses(source, target, norm, abs_cosine)
        ]
        for source, target in directions
    ]
    loss, *normals_loss = (
        _reduce_batch(_join_directions(each, point_reduction), weights, batch_reduction)
        for each in zip(*terms, strict=True)
    )
    return loss, normals_loss[0] if normals_loss else None


def _check_reductions(batch_reduction: str | None, point_reduction: str | None) -> None:
    if batch_reduction not in ("mean", "sum", None):
        raise ValueError(f'batch_reduction: expected "mean", "sum" or None, got {batch_reduction!r}')
    if point_reduction not in ("mean", "sum", "max", None):
        raise ValueError(f'point_reduction: expected "mean", "sum", "max" or None, got {point_reduction!r}')
    if point_reduction is None and batch_reduction is not None:
        raise ValueError("batch_reduction: must be None when point_reduction is None")


def _unpack(clouds: Any, lengths: Tensor | None, normals: Tensor | None) -> _Clouds:
    if hasattr(clouds, "points_padded"):
        lengths = None if clouds.equisized else clouds.num_points_per_cloud()
        return _Clouds(clouds.points_padded(), lengths, clouds.normals_padded())
    return _Clouds(clouds, lengths, normals)


def _validate(name: str, clouds: _Clouds) -> _Clouds:
    """Validates the lengths and the normals, and zeroes the normals' padding."""
    points, lengths, normals = clouds
    lengths = check_lengths(f"{name}_lengths", lengths, points)
    if normals is not None:
        if normals.ndim != 3 or normals.shape[:2] != points.shape[:2]:
            raise ValueError(
                f"{name}_normals: expected shape ({len(points)}, {points.shape[1]}, D), "
                f"got {tuple(normals.shape)}"
            )
        normals = normals.float()
        if lengths is not None:
            normals = normals.masked_fill(padding_mask(lengths, points.shape[1])[..., None], 0)
    return _Clouds(points, lengths, normals)


def _point_losses(source: _Clouds, target: _Clouds, norm: int, abs_cosine: bool) -> list[Tensor]:
    """Each source point's distance, and then its normal's loss if there is one: `(N, P)`, padded with 0."""
    distances, index = search_padded(source.points, target.points, source.lengths, target.lengths, 1, norm)
    if source.normals is None or target.normals is None:
        return [distances.squeeze(2)]
    if (dims := source.normals.shape[2]) != target.normals.shape[2]:
        raise ValueError(f"y_normals: expected {dims} coordinates, as x has, got {target.normals.shape[2]}")
    nearest = masked_gather(target.normals, index.squeeze(2))
    cosines = torch.cosine_similarity(source.normals, nearest, 2, _COSINE_EPSILON)
    losses = 1 - (cosines.abs() if abs_cosine else cosines)
    if source.lengths is not None:
        losses = losses.masked_fill(padding_mask(source.lengths, losses.shape[1]), 0)
    return [distances.squeeze(2), losses]


def _reduce_points(
    losses: Tensor, lengths: Tensor | None, weights: Tensor | None, reduction: str | None
) -> Tensor:
    if weights is not None:
        losses = losses * weights[:, None]
    if reduction is None:
        return losses
    if reduction == "max" and losses.shape[1]:
        return losses.max(1).values
    if reduction == "mean":
        return losses.sum(1) / (max(losses.shape[1], 1) if lengths is None else lengths.clamp(min=1))
    return losses.sum(1)


def _join_directions(losses: tuple[Tensor, ...], point_reduction: str | None) -> Any:
    if len(losses) == 1:
        return losses[0]
    if point_reduction is None:
        return losses
    return torch.maximum(*losses) if point_reduction == "max" else losses[0] + losses[1]


def _reduce_batch(losses: Any, weights: Tensor | None, reduction: str | None) -> Any:
    if reduction is None:
        return losses
    if reduction == "sum":
        return losses.sum()
    if weights is None:
        return losses.sum() / max(len(losses), 1)
    total = weights.sum()
    return losses.sum() / total.where(total > 0, 1)
