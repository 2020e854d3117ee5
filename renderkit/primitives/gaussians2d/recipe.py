"""How 2D Gaussians are fitted to a picture: the default count and steps, and the stages."""

import math

import torch
from torch import Tensor

from renderkit.primitives.base import Primitive
from renderkit.primitives.fields import ObjectSpec
from renderkit.primitives.gaussians2d.fused import FusedStepper
from renderkit.primitives.gaussians2d.model import Model
from renderkit.primitives.gaussians2d.schema import Spec
from renderkit.primitives.gaussians2d.seeder import Seeder
from renderkit.primitives.goal import Goal
from renderkit.primitives.growth import BaseRecipe, Rows
from renderkit.primitives.stepper import Stages, Stepper

_PIXELS_PER_GAUSSIAN = 5.6
_LEAST_COUNT = 2000
_MOST_GROWTHS = 7
_LEAST_STEPS_PER_GROWTH = 6

# By default the CPU takes the steps that visit this many pixels, within the range; a GPU takes the most.
_CPU_PIXEL_STEPS = 80_000_000
_STEPS = (100, 1000)


class Recipe(BaseRecipe):
    def __init__(self, spec: ObjectSpec, goal: Goal, *, count: int, steps: int | None, seed: int) -> None:
        assert isinstance(spec, Spec)
        self.spec = spec.model_copy(update={"size": goal.size, "opaque": not goal.has_alpha})
        growths = min(_MOST_GROWTHS, count - 1, steps // _LEAST_STEPS_PER_GROWTH if steps else _MOST_GROWTHS)
        self.stages = Stages(growths).aligned_to(steps)
        self.steps = steps
        self.seeder = Seeder(goal, count=count, growths=growths, min_sigma=spec.min_sigma, seed=seed)
        self.first = self.seeder.first()

    @staticmethod
    def default_count(goal: Goal) -> int:
        return math.ceil(max(goal.area / _PIXELS_PER_GAUSSIAN, min(goal.area, _LEAST_COUNT)))

    @staticmethod
    def default_steps(goal: Goal) -> int:
        least, most = _STEPS
        if goal.values.is_cuda:
            return most
        return min(max(round(_CPU_PIXEL_STEPS / math.prod(goal.size) / 50) * 50, least), most)

    def start(self) -> Primitive:
        model = Model(self.spec, self.seeder.plain_arrays(self.first))
        model.max_sigma = self.seeder.max_sigma
        return model

    def grow(self, model: Primitive, residual: Tensor, stage: int) -> Rows:
        newborn = self.seeder.more(
            (residual / self.seeder.units[:, None, None]).contiguous(), stage, model.count
        )
        return Rows(torch.arange(model.count, device=residual.device), self.seeder.plain_arrays(newborn))

    def fused_stepper(self, model: Primitive, weight: float) -> Stepper:
        assert isinstance(model, Model)
        return FusedStepper(model, self.first, self.seeder, self.stages, self.steps, weight)
