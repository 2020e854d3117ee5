"""Room for tile lists that is chosen beforehand, so that 3D Gaussians are drawn without a wait."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from renderkit.errors import InputError
from renderkit.ops.native import kernels

# The lists have this many times the room that any picture has needed.
_HEADROOM, _LEAST_PAIRS = 1.3, 2**16

in_use: ContextVar["Room | None"] = ContextVar("room", default=None)


class Room:
    """A picture that needs more than `capacity` comes out empty. Its maker must look, and draw it again."""

    def __init__(self, device: torch.device) -> None:
        self.capacity = _LEAST_PAIRS
        self.most_pairs = torch.zeros(1, dtype=torch.int64, device=device)

    @contextmanager
    def used(self) -> Iterator[None]:
        token = in_use.set(self)
        try:
            yield
        finally:
            in_use.reset(token)

    def review(self) -> bool:
        """Waits for the device, and returns whether every picture fitted. It grows before it is full."""
        pairs = int(self.most_pairs)
        check_pairs(pairs)
        fitted = pairs <= self.capacity
        if pairs * math.sqrt(_HEADROOM) > self.capacity:
            self.capacity = min(math.ceil(pairs * _HEADROOM), kernels.most_pairs)
        return fitted


def check_pairs(pairs: int) -> None:
    if pairs > kernels.most_pairs:
        raise InputError(
            f"the Gaussians overlap {pairs:,} tiles of {kernels.tile_width}x{kernels.tile_height} pixels in "
            f"all, and one call takes at most {kernels.most_pairs:,}; draw fewer or smaller Gaussians, or "
            "fewer pixels"
        )
