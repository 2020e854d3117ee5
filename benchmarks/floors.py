"""The least time that a job can take: the larger of its bytes over bandwidth and its operations over rate.

Each input that matters is read once and each output is written once, forward + backward as one job. A
multiply-add is two operations; a root, a quotient or an exponential is one; comparisons, indices, sorting and
doing anything twice are free. Data that stays in a cache from call to call can beat the memory's bound.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.meter import Meter

# The bytes of a float32 or an int32.
WORD = 4


class Work(NamedTuple):
    bytes: float
    operations: float


class Cost(NamedTuple):
    """The operations for one pair or sample. The backward pass's are besides the forward's."""

    forward: int
    backward: int


def both_works(words: float, gradient_words: float, units: float, cost: Cost) -> list[Work]:
    """The forward pass moves `words`. The backward pass reads and writes `gradient_words` more."""
    return [
        Work(WORD * words, units * cost.forward),
        Work(WORD * (words + gradient_words), units * sum(cost)),
    ]


def words_in(*tensors: Tensor) -> int:
    return sum(tensor.numel() for tensor in tensors)


def words_touched(result: Tensor, inputs: Sequence[Tensor]) -> int:
    """The values that the result depends on: those with a gradient."""
    gradients = torch.autograd.grad(result, inputs, torch.ones_like(result))
    return sum(int(gradient.count_nonzero()) for gradient in gradients)


@dataclass(frozen=True)
class Floor:
    bytes: float
    operations: float
    ms: float
    bound: str
    """`m` for memory, or `a` for arithmetic."""


@dataclass(frozen=True)
class Ceilings:
    bytes_a_second: float
    operations_a_second: float

    def floor(self, work: Work) -> Floor:
        seconds, bound = max(
            (work.bytes / self.bytes_a_second, "m"), (work.operations / self.operations_a_second, "a")
        )
        return Floor(*work, 1000 * seconds, bound)


def measure_ceilings(device: torch.device) -> Ceilings:
    """From a large copy, counting what it reads and writes, and a large matrix product without TF32."""
    words, side = (2**28, 8192) if device.type == "cuda" else (2**26, 2048)
    torch.set_float32_matmul_precision("highest")
    source, target = torch.rand(2, words, device=device)
    a, b, product = torch.randn(3, side, side, device=device)
    [copy_ms], [product_ms] = (
        Meter(device).milliseconds([[call]])
        for call in (partial(target.copy_, source), partial(torch.mm, a, b, out=product))
    )
    return Ceilings(1000 * 2 * WORD * words / copy_ms, 1000 * 2 * side**3 / product_ms)
