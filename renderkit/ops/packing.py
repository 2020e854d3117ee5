"""Checks on the point ops' whole numbers: counts, indices, and the offsets that divide packed clouds."""

import contextlib
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from renderkit.ops.checks import MAX_ITEMS, whole
from renderkit.ops.native import maybe_view

# The running totals of the clouds' sizes, with no leading zero.
Offsets = Tensor | Sequence[int]

_WHOLE_TYPES = (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8)


class Layout(NamedTuple):
    """How rows are divided into clouds."""

    sizes: list[int]
    ends: Tensor | None
    """The offsets as the kernels read them, or None for a batch axis."""

    def native(self) -> tuple[Any, int, int, int]:
        return maybe_view(self.ends), len(self.sizes), sum(self.sizes), max(self.sizes)


def count_of(name: str, value: Any) -> int:
    return whole(name, value, 0, MAX_ITEMS)


def check_rows(name: str, shape: Sequence[int]) -> None:
    """For an op's body: while it is traced, a size may depend on data and be unknown."""
    if math.prod(shape) > MAX_ITEMS:
        raise ValueError(f"{name}: one call takes at most {MAX_ITEMS:,} rows, the batch included")


def whole_numbers(name: str, tensor: Any) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name}: expected a torch.Tensor, got {type(tensor).__name__}")
    if tensor.dtype not in _WHOLE_TYPES:
        raise TypeError(f"{name}: expected whole numbers, got {tensor.dtype}")
    return tensor


def take_offsets(name: str, offsets: Any, like: Tensor | None = None) -> Tensor:
    """Checks all but the values, which `layout_of` reads. `like` has as many clouds."""
    if not isinstance(offsets, Tensor):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            offsets = torch.tensor(offsets, dtype=None if len(offsets) else torch.int64)
    tensor = whole_numbers(name, offsets)
    if tensor.ndim != 1 or (like is not None and tensor.shape != like.shape):
        clouds = "clouds" if like is None else like.shape[0]
        raise ValueError(
            f"{name}: expected shape ({clouds},), an end for each cloud, got {tuple(tensor.shape)}"
        )
    return tensor


def layout_of(
    names: tuple[str, str], offsets: Tensor | None, shape: Sequence[int], device: torch.device
) -> Layout:
    """For rows of shape `([B,] N)`. `names` are the rows' and the offsets'. GPU offsets are read back."""
    rows_name, name = names
    check_rows(rows_name, shape)
    if offsets is None:
        return Layout([shape[-1]] * (shape[0] if len(shape) == 2 else 1), None)
    ends = offsets.tolist()
    sizes = list(map(operator.sub, ends, [0, *ends]))
    if min(sizes, default=0) < 0:
        cloud = sizes.index(min(sizes))
        raise ValueError(
            f"{name}: expected running totals, but cloud {cloud} ends at {ends[cloud]}, before it begins"
        )
    if sum(sizes) != shape[0]:
        raise ValueError(f"{name}: expected the last cloud to end at {shape[0]}, got {sum(sizes)}")
    return Layout(sizes, offsets.to(device, torch.int32))


def refuse_empty_clouds(name: str, points: Layout, wanted: Layout, what: str) -> None:
    if 0 in points.sizes:
        for cloud, (size, count) in enumerate(zip(points.sizes, wanted.sizes, strict=True)):
            if count and not size:
                raise ValueError(f"{name}: cloud {cloud} is empty, so it cannot serve {count} {what}")
