"""`Backend`: what takes a trainer's steps, stage by stage. step.py has the general one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from renderkit.geometry.sim3 import Float64Array
from renderkit.ranks import Ranks
from renderkit.scene.module import Scene, primitive_count
from renderkit.scene.schema import FitSpec
from renderkit.train.data import Dataset
from renderkit.train.losses import WeightedLoss
from renderkit.train.param_groups import Groups
from renderkit.train.scene_params import SceneParams
from renderkit.train.strategies.base import Strategy, TrainState

COUNT_CHANGED = "an array changed its shape between two steps, which only a Strategy's `densify` may do"


@dataclass(frozen=True)
class Problem:
    """What is optimised, against what, and how."""

    scene: Scene
    data: Dataset
    config: FitSpec
    loss: WeightedLoss
    strategy: Strategy
    groups: Groups
    """By dotted name: the objects' arrays, then the scene parameters, then `poses` and `exposure`."""
    scene_params: SceneParams
    ranks: Ranks


class Backend(ABC):
    """Takes optimisation steps. How they are cut into calls never changes the result."""

    USES_GROUPS: ClassVar[bool] = True
    """Whether the learning rates are those of the problem's parameter groups."""

    is_consistent = True
    """False while the arrays are being replaced, so that an error there leaves no state to save."""

    def __init__(self, problem: Problem, views: int | None) -> None:
        """`views` is how many the fit is expected to see."""
        self.problem = problem
        self.scene, self.data, self.strategy = problem.scene, problem.data, problem.strategy
        self.step = self.stage = self.stage_step = 0
        self.deltas: dict[str, Tensor] = {}
        """The optimised values that are no arrays of an object."""
        self._plan(primitive_count(self.scene), views)

    def _plan(self, initial_count: int, views: int | None) -> None:
        self.initial_count, self.views = initial_count, views
        self.max_count = self.problem.config.count or initial_count
        self.schedule = self.strategy.schedule(views, self.max_count)

    def advance(self, progress: Float64Array, measured: Sequence[int] = ()) -> list[tuple[Tensor, int]]:
        """Takes a step at each progress, which must not decrease, and densifies between the stages.

        Returns the `metrics` after each of the `measured` numbers of these steps.
        """
        (stages, lr_scales), metrics = self.schedule.at(progress), []
        stage_starts = (np.flatnonzero(np.diff(stages)) + 1).tolist() if stages[0] < stages[-1] else []
        for begin, end in pairwise(sorted({0, *stage_starts, *measured, len(progress)})):
            if stages[begin] > self.stage:
                self._enter_stage(int(stages[begin]), float(progress[begin]))
            self.run_steps(lr_scales[begin:end], progress[begin:end])
            if end in measured:
                metrics.append(self.metrics())
        return metrics

    def _enter_stage(self, stage: int, progress: float) -> None:
        before, self.stage, self.stage_step = (self.stage, self.stage_step), stage, 0
        try:
            self.densify(
                self.strategy.count_at(self.schedule, stage, self.initial_count, self.max_count), progress
            )
        except BaseException:
            self.stage, self.stage_step = before
            raise

    def train_state(self, progress: float, grad_norms: Callable[[str], Tensor]) -> TrainState:
        return TrainState(
            self.data, self.step, progress, self.stage, len(self.schedule.starts), self.max_count,
            self.problem.config.seed, grad_norms, self.residual,
        )  # fmt: skip

    def state_dict(self) -> dict[str, Tensor]:
        """All that `load_state_dict` needs to go on bit for bit. It shares the live tensors."""
        return {
            "counters": torch.tensor([self.step, self.stage, self.stage_step]),
            "plan": torch.tensor([self.initial_count, self.views or 0]),
        }

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.step, self.stage, self.stage_step = state["counters"].tolist()
        if "plan" in state:
            initial_count, views = state["plan"].tolist()
            self._plan(initial_count, views or None)

    def end_schedule(self) -> None:  # noqa: B027
        """Makes any last change to the arrays, after the final step and before its callbacks."""

    def finish(self) -> None:
        """Leaves the scene with arrays of its own. It changes no later step."""
        self.sync_to_scene()

    def extra_summary(self) -> dict[str, Any]:
        """Further keys for a run's summary."""
        return {}

    @abstractmethod
    def ignores(self, key: str) -> bool:
        """Whether a key of the strategy is for another back end."""

    @abstractmethod
    def densify(self, count: int, progress: float) -> None:
        """Enters `self.stage`."""

    @abstractmethod
    def run_steps(self, lr_scales: NDArray[np.float32], progress: Float64Array) -> None:
        """Takes steps within one stage, and adds them to `step` and `stage_step`."""

    @abstractmethod
    def metrics(self) -> tuple[Tensor, int]:
        """The loss and the MSE, which stay on the device so that nothing waits for it; and the count."""

    @abstractmethod
    def residual(self) -> Tensor:
        """As `TrainState.residual`."""

    @abstractmethod
    def sync_to_scene(self) -> None:
        """Brings the scene's parameters up to date."""
