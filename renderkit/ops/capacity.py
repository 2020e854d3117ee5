"""A preset capacity for Gaussian-tile intersections, so that 3D Gaussians render with no GPU sync."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from renderkit.errors import InputError
from renderkit.ops.checks import check_int
from renderkit.ops.native import kernels

# The capacity grows to this many times the most intersections that any image has had.
_HEADROOM, _MIN_CAPACITY = 1.3, 2**16
_ADVICE = "render fewer or smaller Gaussians, or fewer pixels"

active_capacity: ContextVar["IntersectionCapacity | None"] = ContextVar("active_capacity", default=None)


class IntersectionCapacity:
    """The size of the tile lists of 3D Gaussians, fixed beforehand, and the most that any call has needed.

    With one, `ops.gaussians3d` does not synchronise, so a CUDA graph can capture it. The images of a call
    with more than `capacity` intersections are NaN. `check_and_grow` tells of that, and makes room.
    """

    def __init__(self, device: torch.device | str, capacity: int = _MIN_CAPACITY) -> None:
        self.capacity = check_capacity(capacity)
        self.advice = _ADVICE
        """The end of the error for more intersections than any capacity can hold."""
        with torch.inference_mode(False):
            self.max_intersections = torch.zeros(1, dtype=torch.int64, device=device)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Makes the scenes rendered in this context use this capacity. An image that overflows is empty."""
        token = active_capacity.set(self)
        try:
            yield
        finally:
            active_capacity.reset(token)

    def check_and_grow(self) -> bool:
        """Returns whether every image fitted, and grows the capacity if it is nearly full. Synchronises."""
        intersections = int(self.max_intersections)
        check_intersection_count(intersections, self.advice)
        fits = intersections <= self.capacity
        if intersections * math.sqrt(_HEADROOM) > self.capacity:
            self.capacity = min(math.ceil(intersections * _HEADROOM), kernels.max_isects)
        return fits


def may_synchronize() -> bool:
    """Whether rendering may read a value back, which neither a CUDA graph nor a compiled one allows."""
    if torch.compiler.is_compiling() or active_capacity.get():
        return False
    return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def check_capacity(capacity: Any) -> int:
    return check_int("capacity", capacity, 0, kernels.max_isects, " intersections")


def check_not_capturing(tensor: Tensor) -> None:
    """Raises if reading a count back from the tensor's GPU would break a CUDA graph's capture."""
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("a CUDA graph can capture 3D Gaussians only with `capacity=` of ops.gaussians3d")


def check_intersection_count(intersections: int, advice: str = _ADVICE) -> None:
    """Raises if there are more Gaussian-tile intersections than the kernels can index."""
    if intersections > kernels.max_isects:
        raise InputError(
            f"the Gaussians overlap {intersections:,} tiles of {kernels.tile_width}x{kernels.tile_height} "
            f"pixels in all, and one call takes at most {kernels.max_isects:,}; {advice}"
        )
