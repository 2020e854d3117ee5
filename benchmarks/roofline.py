"""The roofline model: a job's floor is the larger of its bytes over bandwidth and its FLOPs over peak rate.

Each input that matters is read once and each output is written once, forward + backward as one job. A
multiply-add is two FLOPs; a square root, a division or an exponential is one; comparisons, indexing,
sorting and recomputation are free. Data that stays in a cache from call to call can beat the memory bound.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.measure import Benchmarker

# The bytes of a float32 or an int32.
WORD_BYTES = 4


class Work(NamedTuple):
    """The bytes that a pass must move, and the floating-point operations that it must do."""

    bytes: float
    operations: float


class Flops(NamedTuple):
    """The floating-point operations per pair or sample. `backward` does not include `forward`."""

    forward: int
    backward: int


def minimum_work(words: float, grad_words: float, count: float, flops: Flops) -> list[Work]:
    """The work of forward, and of forward + backward, over `count` pairs or samples.

    The forward pass moves `words`. The backward pass reads and writes `grad_words` more.
    """
    return [
        Work(WORD_BYTES * words, count * flops.forward),
        Work(WORD_BYTES * (words + grad_words), count * sum(flops)),
    ]


def count_words(*tensors: Tensor) -> int:
    return sum(tensor.numel() for tensor in tensors)


def count_touched_words(result: Tensor, inputs: Sequence[Tensor]) -> int:
    """Counts the input elements that the result depends on: those with a non-zero gradient."""
    gradients = torch.autograd.grad(result, inputs, torch.ones_like(result))
    return sum(int(gradient.count_nonzero()) for gradient in gradients)


@dataclass(frozen=True)
class Floor:
    """The lower bound on a pass's time, with the work that it comes from."""

    bytes: float
    operations: float
    ms: float
    bound: str
    """`m` for memory, or `a` for arithmetic."""


@dataclass(frozen=True)
class Ceilings:
    """A device's measured memory bandwidth and float32 rate."""

    bytes_a_second: float
    operations_a_second: float

    def floor(self, work: Work) -> Floor:
        seconds, bound = max(
            (work.bytes / self.bytes_a_second, "m"), (work.operations / self.operations_a_second, "a")
        )
        return Floor(*work, 1000 * seconds, bound)


def measure_ceilings(device: torch.device) -> Ceilings:
    """Measures the ceilings with a large copy (reads plus writes) and a large matrix product without TF32."""
    words, side = (2**28, 8192) if device.type == "cuda" else (2**26, 2048)
    torch.set_float32_matmul_precision("highest")
    source, target = torch.rand(2, words, device=device)
    a, b, product = torch.randn(3, side, side, device=device)
    [copy_ms], [product_ms] = (
        Benchmarker(device).time_ms([[call]])
        for call in (partial(target.copy_, source), partial(torch.mm, a, b, out=product))
    )
    return Ceilings(1000 * 2 * WORD_BYTES * words / copy_ms, 1000 * 2 * side**3 / product_ms)
