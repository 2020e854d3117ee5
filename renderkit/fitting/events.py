"""What a fit reports as it goes. The progress line, the log and the viewer only read these."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    step: int
    seconds: float
    loss: float
    psnr: float
    """Of the float render, neither clipped nor rounded."""
    count: int
    position: float
    """How much of the schedule is done, from 0 to 1."""
    logged: bool
    """Whether the log has a line for it. Without a time limit, that depends only on the step."""


Listener = Callable[[Progress], None]
