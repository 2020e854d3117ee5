"""How a type is started from a picture and grown towards its count."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from renderkit.primitives import model_class
from renderkit.primitives.base import ClampRanges, LearningRates, Primitive, Tensors
from renderkit.primitives.fields import ObjectSpec
from renderkit.primitives.goal import Goal
from renderkit.primitives.stepper import Stages, Stepper

_PIXELS_PER_ITEM = 5.6
_LEAST_COUNT = 2000
# By default the CPU takes the steps that visit this many pixels, within the range; a GPU takes the most.
_CPU_PIXEL_STEPS = 80_000_000
_STEPS = (100, 1000)


class BaseRecipe(ABC):
    OWN_KEYS: ClassVar[tuple[str, ...]] = ()
    """The keys of the block, besides its arrays, that the recipe chooses."""
    STAGES: ClassVar[Stages] = Stages()
    """With the most growths. A checkpoint stores its stage, so with fewer a resumed run would stop short."""
    RATES: ClassVar[Mapping[str, float]] = {}
    """In place of the arrays' own `ParamSpec.lr`."""

    def __init__(self, spec: ObjectSpec, goal: Goal, *, count: int, steps: int | None, seed: int) -> None:
        """`steps` is None for a fit that only time limits."""
        self.goal, self.count, self.steps, self.seed = goal, count, steps, seed
        self.spec, self.stages = spec.with_defaults(self.settings()), self.STAGES.within(count, steps)

    @classmethod
    def default_count(cls, goal: Goal) -> int:
        return math.ceil(max(goal.area / _PIXELS_PER_ITEM, min(goal.area, _LEAST_COUNT)))

    @classmethod
    def default_steps(cls, goal: Goal) -> int:
        least, most = _STEPS
        if goal.values.is_cuda:
            return most
        return min(max(round(_CPU_PIXEL_STEPS / math.prod(goal.size) / 50) * 50, least), most)

    def settings(self) -> dict[str, Any]:
        """The keys of the block that it sets otherwise than their defaults, unless the user has."""
        return {}

    def camera(self) -> dict[str, Any] | None:
        """The scene's `camera` block, for a type in space."""
        return None

    def start(self) -> Primitive:
        return model_class(self.spec.type)(self.spec, self.first())

    @abstractmethod
    def first(self) -> Tensors:
        """The arrays at the first step."""

    def more(self, residual: Tensor, stage: int, present: int) -> Tensors:
        """The rows to add on entering a stage. `residual` is render minus target, in the goal's units."""
        raise NotImplementedError

    def rates(self, model: Primitive) -> LearningRates:
        return model.learning_rates(self.goal, **self.RATES)

    def limits(self) -> ClampRanges:
        """In place of the model's own, for these arrays."""
        return {}

    def fused_stepper(self, model: Primitive, weight: float) -> Stepper | None:
        """A native stepper for the l2 loss with that weight, if the type has one."""
        return None
