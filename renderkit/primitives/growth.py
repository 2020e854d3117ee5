"""How a type is started from a picture and grown towards its count."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from renderkit.primitives.base import Primitive
from renderkit.primitives.fields import ObjectSpec
from renderkit.primitives.goal import Goal
from renderkit.primitives.stepper import Stages, Stepper


@dataclass(frozen=True)
class Rows:
    """A change of items: the old rows that stay, in their new order, and then new ones."""

    kept: Tensor
    added: dict[str, Tensor]

    def apply(self, model: Primitive) -> None:
        old = model.arrays()
        model.set_arrays({name: torch.cat([old[name].detach()[self.kept], self.added[name]]) for name in old})


class BaseRecipe(ABC):
    stages: Stages

    @abstractmethod
    def __init__(self, spec: ObjectSpec, goal: Goal, *, count: int, steps: int | None, seed: int) -> None:
        """`steps` is None for a fit that only time limits."""

    @staticmethod
    @abstractmethod
    def default_count(goal: Goal) -> int: ...

    @staticmethod
    @abstractmethod
    def default_steps(goal: Goal) -> int: ...

    @abstractmethod
    def start(self) -> Primitive:
        """The object at the first step."""

    @abstractmethod
    def grow(self, model: Primitive, residual: Tensor, stage: int) -> Rows:
        """The change on entering a stage, given render minus target as `(C, H, W)`."""

    def fused_stepper(self, model: Primitive, weight: float) -> Stepper | None:
        """A native stepper for the l2 loss with that weight, if the type has one."""
        return None
