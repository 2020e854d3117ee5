"""The trained arrays in one buffer, with Adam's moments and the gradient, so that one kernel steps them."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from renderkit.ops.native import kernels, launch_context, to_dlpack
from renderkit.primitives.parameter import Activation, ExpActivation, SigmoidActivation
from renderkit.primitives.training import Pace

# The gain that a step is given at the end of the fit. It starts at 1.
LAST_GAIN = 0.01

_BETAS = 0.9, 0.999
_ALIGNMENT: int = kernels.adam.alignment
_RATE_PERIOD: int = kernels.adam.lr_period
# As in csrc/adam/math.h. Any other is linear.
_SPACES: dict[type[Activation], int] = {ExpActivation: 1, SigmoidActivation: 2}


@dataclass(frozen=True)
class Column:
    space: Activation
    pace: Pace


class Table:
    """Starts with all zeros."""

    def __init__(
        self,
        columns: Mapping[str, Column],
        shapes: Mapping[str, tuple[int, ...]],
        device: torch.device,
        views: int = 1,
        haste: float = 1.0,
    ) -> None:
        """`haste` is a factor on the rates, but for logits. The gradient will be a sum over `views`.

        Rates then go with the root of that number, and the moments forget as much for each view (Zhao et al.,
        2024), which takes about the path that a step for each view would.
        """
        sizes = [-(-math.prod(shapes[name]) // _ALIGNMENT) * _ALIGNMENT for name in columns]
        edges = [0, *itertools.accumulate(sizes)]
        self.state = torch.zeros(3, edges[-1], dtype=torch.float32, device=device)
        """The values, and then Adam's means and squares."""
        self.gradient = self.state.new_zeros(edges[-1] + 1)
        """With `skip` at its end, so that ranks learn of each other's."""
        self.skip = self.gradient[-1:]
        self._taken = torch.zeros(1, dtype=torch.int32, device=device)
        self._adam = kernels.adam.Adam(
            launch_context(device), to_dlpack(self.state), to_dlpack(self.gradient), to_dlpack(self._taken),
            1 / views, *(beta**views for beta in _BETAS),
        )  # fmt: skip
        self.states, self.gradients = {}, {}
        for (name, column), (begin, end) in zip(columns.items(), itertools.pairwise(edges), strict=True):
            shape, size, pace = shapes[name], math.prod(shapes[name]), column.pace
            self.states[name] = self.state[:, begin : begin + size].view(3, *shape)
            self.gradients[name] = self.gradient[begin : begin + size].view(shape)
            rates = pace.rate if isinstance(pace.rate, tuple) else (pace.rate,) * _RATE_PERIOD
            factor = math.sqrt(views) * (1 if isinstance(column.space, SigmoidActivation) else haste)
            self._adam.add_param_group(
                end, _SPACES.get(type(column.space), 0), [rate * factor for rate in rates],
                math.log(pace.fall, LAST_GAIN), *pace.limits, pace.penalty / max(size, 1),
            )  # fmt: skip

    def plan(self, number: int, gain: float) -> Any:
        """A step, to `take` once the gradient is there. Steps are numbered from 1."""
        return self._adam.prepare_step(number, gain)

    def steps_taken(self) -> int:
        """Since the last call, for which it waits. Later steps are no longer skipped."""
        taken = int(self._taken)
        self._taken.zero_()
        self.skip.zero_()
        return taken

    def strains(self, name: str) -> Tensor:
        """For each row, the root mean square of its recent gradients' lengths."""
        return self.states[name][2].sum(1).sqrt()
