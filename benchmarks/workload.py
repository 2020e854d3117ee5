"""What a family of ops gives the table for each of its workloads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.floors import Work
from benchmarks.meter import Call, Passes


@dataclass(frozen=True)
class Peer:
    name: str
    version: str
    ms: Sequence[float]
    mib: float | None = None


class Rival(NamedTuple):
    """A peer that is measured in the same run."""

    name: str
    version: str
    passes: Passes
    in_torch: bool = True
    """Only then can its memory be seen."""


class Epoch(NamedTuple):
    """A call that trains. Its times are for one step, and its memory is all that torch holds on a GPU."""

    steps: int
    reset: Call


@dataclass(frozen=True)
class Case:
    size: str
    passes: Passes
    works: Sequence[Work]
    """The least that each pass must do."""
    peers: Sequence[Peer] = ()
    """Recorded on one H100, by the method of `Meter`. The fairest to compare with is first."""
    pairs: float | None = None
    """The (item, pixel) pairs of one picture, or the samples that its rays take."""
    rival: Rival | None = None
    """Counts on the CPU, and on a GPU if there are no `peers`."""
    epoch: Epoch | None = None


Workloads = dict[str, Callable[[torch.device], Case]]


def tensors(device: torch.device, *arrays: Any) -> list[Tensor]:
    return [torch.tensor(array, dtype=torch.float32, device=device) for array in arrays]
