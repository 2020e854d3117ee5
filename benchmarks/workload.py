"""The description of a workload: what to time, the least work that it takes, and its peers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.measure import Call, Passes
from benchmarks.roofline import Work


@dataclass(frozen=True)
class Peer:
    """Another library's time for each pass, and its peak memory if that is known."""

    name: str
    version: str
    ms: Sequence[float]
    mib: float | None = None


class LivePeer(NamedTuple):
    """A peer that is measured in the same run."""

    name: str
    version: str
    passes: Passes
    in_torch: bool = True
    """Whether torch allocates its memory, which can be measured only then."""


class Epoch(NamedTuple):
    """Marks a call as several training steps.

    Its times are per step, and its memory is all that torch has allocated for it on a GPU.
    """

    steps: int
    reset: Call
    """Restores the parameters before each timed call."""


@dataclass(frozen=True)
class Workload:
    """One benchmark of an op, with its inputs on the device."""

    size: str
    passes: Passes
    work: Sequence[Work]
    """The least work that each pass must do."""
    peers: Sequence[Peer] = ()
    """Figures recorded on one H100, by the method of `Benchmarker`."""
    pairs: float | None = None
    """The (primitive, pixel) pairs of one image, the samples that its rays take, or a hash grid's lookups."""
    live_peer: LivePeer | None = None
    """The peer on a CPU, and on a GPU if there are no `peers`."""
    epoch: Epoch | None = None


# By the workload's name.
Builders = dict[str, Callable[[torch.device], Workload]]


def to_tensors(device: torch.device, *arrays: Any) -> list[Tensor]:
    return [torch.tensor(array, dtype=torch.float32, device=device) for array in arrays]
