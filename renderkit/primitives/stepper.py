"""What the fit loop drives, and the stages through which it goes."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Positions = NDArray[np.float64]
Gains = NDArray[np.float32]


class Schedule(Protocol):
    def at(self, positions: Positions) -> tuple[NDArray[np.intp], Gains]:
        """Each position's stage, and its factor on the learning rates."""


@dataclass(frozen=True)
class Stages:
    """Cuts a fit into stages. Items are added between them, and each one starts Adam from rest.

    A position runs from 0 at the start of the fit to 1 at its end.
    """

    growths: int = 0
    least_steps: int = 1
    """That a fit has for each growth."""
    growth_share: float = 0.5
    """Of the fit, taken by the stages before the last."""
    warm_up: float = 0.07
    """Of a stage, during which the learning rates rise."""
    hold: float = 0.43
    """Of a stage, after which they fall: to nothing in the last stage, and to `stage_end` in the others."""
    stage_end: float = 0.5

    def within(self, count: int, steps: int | None) -> "Stages":
        """With the growths that so many items and steps have room for.

        Each stage has a whole number of steps: a ragged warm-up costs a short fit 0.3 dB.
        """
        growths = min(self.growths, count - 1, steps // self.least_steps if steps else self.growths)
        if not (steps and growths):
            return replace(self, growths=growths)
        each = max(round(steps * self.growth_share / growths), 1)
        return replace(self, growths=growths, growth_share=each * growths / steps)

    def at(self, positions: Positions) -> tuple[NDArray[np.intp], Gains]:
        edges = np.append(np.arange(self.growths + 1) * self.growth_share / max(self.growths, 1), 1.0)
        stages = np.searchsorted(edges[1:-1], positions, side="right")
        t = (positions - edges[stages]) / (edges[stages + 1] - edges[stages])
        end = np.where(stages < self.growths, self.stage_end, 0.0)
        gains = np.minimum(t / self.warm_up, 1) * (end + (1 - end) * np.minimum((1 - t) / (1 - self.hold), 1))
        return stages, gains.astype(np.float32)


@dataclass(frozen=True)
class Measurement:
    errors: Tensor
    """The loss and the mean squared error. They stay on the device, so that measuring need not wait."""
    count: int


class Stepper(ABC):
    """Takes optimisation steps. How they are cut into calls never changes the result."""

    def __init__(self, stages: Schedule) -> None:
        self.stages = stages
        self.stage = 0
        self.stage_step = 0

    def advance(self, positions: Positions) -> None:
        """Takes a step at each position. They must not decrease, within a call or between calls."""
        stages, gains = self.stages.at(positions)
        for stage in range(stages[0], stages[-1] + 1):
            if len(stage_gains := gains[stages == stage]):
                if stage > self.stage:
                    self.stage, self.stage_step = stage, 0
                    self.grow()
                self.descend(stage_gains)
                self.stage_step += len(stage_gains)

    def state_dict(self) -> dict[str, Tensor]:
        return {"progress": torch.tensor([self.stage, self.stage_step]), **self.tensors()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.stage, self.stage_step = state["progress"].tolist()
        self.restore(state)

    def notes(self) -> dict[str, Any]:
        """Further keys for the run's summary. Asked for once, at the end, after `publish`."""
        return {}

    @abstractmethod
    def grow(self) -> None:
        """Enters `self.stage`."""

    @abstractmethod
    def descend(self, gains: Gains) -> None:
        """Takes a step for each gain, the first being `self.stage_step`."""

    @abstractmethod
    def measure(self) -> Measurement:
        """How the fit stands."""

    @abstractmethod
    def publish(self) -> None:
        """Brings the scene's parameters up to date."""

    @abstractmethod
    def tensors(self) -> dict[str, Tensor]:
        """All that `restore` needs to go on bit for bit."""

    @abstractmethod
    def restore(self, tensors: dict[str, Tensor]) -> None: ...
