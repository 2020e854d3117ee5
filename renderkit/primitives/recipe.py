"""How a type is started from a picture and grown towards its count."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from renderkit.primitives.base import Primitive
from renderkit.primitives.fields import ObjectSpec
from renderkit.primitives.goal import Goal
from renderkit.primitives.stepper import Stages, Stepper

_PIXELS_PER_ITEM = 5.6
_LEAST_COUNT = 2000
# By default the CPU takes the steps that visit this many pixels, within the range; a GPU takes the most.
_CPU_PIXEL_STEPS = 80_000_000
_STEPS = (100, 1000)


@dataclass(frozen=True)
class Rows:
    """A change of items: the old rows that stay, in their new order, and then new ones."""

    kept: Tensor
    added: dict[str, Tensor]

    def apply(self, model: Primitive) -> None:
        old = model.arrays()
        model.set_arrays({name: torch.cat([old[name].detach()[self.kept], self.added[name]]) for name in old})


class BaseRecipe(ABC):
    OWN_KEYS: ClassVar[tuple[str, ...]] = ()
    """The keys of the block, besides its arrays, that the recipe chooses."""

    stages: Stages
    camera: dict[str, Any] | None = None
    """The scene's `camera` block, for a type in space."""

    @abstractmethod
    def __init__(self, spec: ObjectSpec, goal: Goal, *, count: int, steps: int | None, seed: int) -> None:
        """`steps` is None for a fit that only time limits."""

    @classmethod
    def default_count(cls, goal: Goal) -> int:
        return math.ceil(max(goal.area / _PIXELS_PER_ITEM, min(goal.area, _LEAST_COUNT)))

    @classmethod
    def default_steps(cls, goal: Goal) -> int:
        least, most = _STEPS
        if goal.values.is_cuda:
            return most
        return min(max(round(_CPU_PIXEL_STEPS / math.prod(goal.size) / 50) * 50, least), most)

    @abstractmethod
    def start(self) -> Primitive:
        """The object at the first step."""

    @abstractmethod
    def grow(self, model: Primitive, residual: Tensor, stage: int) -> Rows:
        """The change on entering a stage, given render minus target as `(C, H, W)`."""

    def fused_stepper(self, model: Primitive, weight: float) -> Stepper | None:
        """A native stepper for the l2 loss with that weight, if the type has one."""
        return None
