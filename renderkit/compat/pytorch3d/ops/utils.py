"""Padded batches of clouds: their lengths, and gathering rows of them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from renderkit.ops import group
from renderkit.ops.packing import check_integer_tensor


def check_per_cloud(name: str, values: Any, clouds: Tensor) -> Tensor:
    """Validates a whole number for each cloud of `(N, P, D)`, and returns them on its device."""
    is_listed = isinstance(values, list | tuple | np.ndarray)
    tensor = check_integer_tensor(name, torch.tensor(values) if is_listed else values)
    if tensor.shape != clouds.shape[:1]:
        raise ValueError(
            f"{name}: expected shape ({len(clouds)},), one for each cloud, got {tuple(tensor.shape)}"
        )
    return tensor.to(clouds.device, torch.int64)


def check_lengths(name: str, lengths: Any, clouds: Tensor) -> Tensor | None:
    """Validates the lengths of `(N, P, D)` clouds, reading them back. Returns None if no cloud is padded."""
    if lengths is None:
        return None
    tensor, size = check_per_cloud(name, lengths, clouds), clouds.shape[1]
    values = tensor.tolist()
    if invalid := [value for value in values if not 0 <= value <= size]:
        raise ValueError(f"{name}: expected 0 to {size:,} points, got {invalid[0]}")
    return tensor if min(values, default=size) < size else None


def padding_mask(lengths: Tensor, size: int) -> Tensor:
    """Whether each of `(N, size)` places is past its cloud's length."""
    return torch.arange(size, device=lengths.device) >= lengths[:, None]


def pad_with_nan(clouds: Tensor, lengths: Tensor | None) -> Tensor:
    """Replaces the padding with NaN, which the searches skip."""
    if lengths is None:
        return clouds
    return clouds.detach().masked_fill(padding_mask(lengths, clouds.shape[1])[..., None], torch.nan)


def centered_float32(*clouds: Tensor, lengths: Tensor | None) -> list[Tensor]:
    """Validated clouds as contiguous float32, in which their distances are kept.

    If one is float64, all are first moved to the median of the last, whose `lengths` these are. Map
    coordinates would otherwise be rounded to half a metre.
    """
    if any(cloud.dtype == torch.float64 for cloud in clouds) and clouds[-1].shape[1]:
        # NaN sorts last. torch.nanmedian is refused on CUDA in deterministic mode.
        ordered = pad_with_nan(clouds[-1].detach().double(), lengths).sort(1).values
        middle = (~ordered.isnan()).sum(1, keepdim=True) // 2
        median = ordered.gather(1, middle).nan_to_num(0, 0, 0)
        clouds = tuple(cloud - median for cloud in clouds)
    return [cloud.float().contiguous() for cloud in clouds]


def masked_gather(points: Tensor, idx: Tensor) -> Tensor:
    """Gathers rows of `(N, P, D)` by indices `(N, K)` or `(N, P', K)`, with zeros for -1. Keeps the dtype."""
    check_integer_tensor("idx", idx)
    if not isinstance(points, Tensor):
        raise TypeError(f"points: expected a torch.Tensor, got {type(points).__name__}")
    if points.ndim != 3 or idx.ndim not in (2, 3) or len(idx) != len(points):
        raise ValueError(
            "expected points of shape (N, P, D) and idx of (N, K) or (N, P', K), "
            f"got {tuple(points.shape)} and {tuple(idx.shape)}"
        )
    if points.dtype == torch.float32:
        return group(points, idx)
    with_zeros = torch.nn.functional.pad(points, (0, 0, 0, 1))  # the last row, for -1
    if idx.numel() and (outside := idx[(idx < -1) | (idx >= points.shape[1])]).numel():
        raise ValueError(f"index: {int(outside[0])} is out of range for {points.shape[1]} rows")
    clouds = torch.arange(len(points), device=points.device).view(-1, *[1] * (idx.ndim - 1))
    return with_zeros[clouds, idx.long()]
