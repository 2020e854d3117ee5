"""Validation of the point ops' integer arguments: counts, indices, and the offsets of packed clouds."""

import contextlib
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from renderkit.ops.checks import MAX_COUNT, check_int
from renderkit.ops.native import maybe_to_dlpack

# The cumulative sums of the clouds' sizes, with no leading zero.
Offsets = Tensor | Sequence[int]

_INTEGER_DTYPES = (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8)


class CloudLayout(NamedTuple):
    """The division of an array's rows into point clouds."""

    sizes: list[int]
    ends: Tensor | None
    """The offsets as the kernels read them, or None for a batch axis."""

    def native(self) -> tuple[Any, int, int, int]:
        """The kernels' form: offsets, cloud count, total rows and the largest cloud's rows."""
        return maybe_to_dlpack(self.ends), len(self.sizes), sum(self.sizes), max(self.sizes)


def check_count(name: str, value: Any) -> int:
    return check_int(name, value, 0, MAX_COUNT)


def check_rows(name: str, shape: Sequence[int]) -> None:
    """Checks the total row count. Call it inside the op: in a trace, a data-dependent size is unknown."""
    if math.prod(shape) > MAX_COUNT:
        raise ValueError(f"{name}: one call takes at most {MAX_COUNT:,} rows, the batch included")


def check_integer_tensor(name: str, tensor: Any) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name}: expected a torch.Tensor, got {type(tensor).__name__}")
    if tensor.dtype not in _INTEGER_DTYPES:
        raise TypeError(f"{name}: expected whole numbers, got {tensor.dtype}")
    return tensor


def check_offsets(name: str, offsets: Any, like: Tensor | None = None) -> Tensor:
    """Validates offsets, but for their values, which `cloud_layout` reads. `like` has as many clouds."""
    if not isinstance(offsets, Tensor):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            offsets = torch.tensor(offsets, dtype=None if len(offsets) else torch.int64)
    tensor = check_integer_tensor(name, offsets)
    if tensor.ndim != 1 or (like is not None and tensor.shape != like.shape):
        clouds = "clouds" if like is None else like.shape[0]
        raise ValueError(
            f"{name}: expected shape ({clouds},), an end for each cloud, got {tuple(tensor.shape)}"
        )
    return tensor


def cloud_layout(
    names: tuple[str, str], offsets: Tensor | None, shape: Sequence[int], device: torch.device
) -> CloudLayout:
    """Divides rows of shape `([B,] N)` into clouds, reading the offsets back if they are on a GPU.

    `names` are those of the rows and of the offsets, for error messages.
    """
    rows_name, name = names
    check_rows(rows_name, shape)
    if offsets is None:
        return CloudLayout([shape[-1]] * (shape[0] if len(shape) == 2 else 1), None)
    ends = offsets.tolist()
    sizes = list(map(operator.sub, ends, [0, *ends]))
    if min(sizes, default=0) < 0:
        cloud = sizes.index(min(sizes))
        raise ValueError(
            f"{name}: expected running totals, but cloud {cloud} ends at {ends[cloud]}, before it begins"
        )
    if sum(sizes) != shape[0]:
        raise ValueError(f"{name}: expected the last cloud to end at {shape[0]}, got {sum(sizes)}")
    return CloudLayout(sizes, offsets.to(device, torch.int32))


def check_no_empty_clouds(name: str, points: CloudLayout, requests: CloudLayout, what: str) -> None:
    """Raises if queries or samples are requested from an empty cloud."""
    if 0 in points.sizes:
        for cloud, (size, count) in enumerate(zip(points.sizes, requests.sizes, strict=True)):
            if count and not size:
                raise ValueError(f"{name}: cloud {cloud} is empty, so it cannot serve {count} {what}")
