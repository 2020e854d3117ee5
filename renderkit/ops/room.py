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
_ADVICE = "draw fewer or smaller Gaussians, or fewer pixels"

in_use: ContextVar["Room | None"] = ContextVar("room", default=None)


class Room:
    """A picture that needs more than `capacity` comes out empty. Its maker must look, and draw it again."""

    def __init__(self, device: torch.device, advice: str = _ADVICE) -> None:
        """`advice` is for when no room would do."""
        self.capacity, self._advice = _LEAST_PAIRS, advice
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
        check_pairs(pairs, self._advice)
        fitted = pairs <= self.capacity
        if pairs * math.sqrt(_HEADROOM) > self.capacity:
            self.capacity = min(math.ceil(pairs * _HEADROOM), kernels.most_pairs)
        return fitted


def may_synchronize() -> bool:
    """Whether rendering may read a value back, which neither a CUDA graph nor a compiled one allows."""
    if torch.compiler.is_compiling() or in_use.get():
        return False
    return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def check_pairs(pairs: int, advice: str = _ADVICE) -> None:
    if pairs > kernels.most_pairs:
        raise InputError(
            f"the Gaussians overlap {pairs:,} tiles of {kernels.tile_width}x{kernels.tile_height} pixels in "
            f"all, and one call takes at most {kernels.most_pairs:,}; {advice}"
        )
