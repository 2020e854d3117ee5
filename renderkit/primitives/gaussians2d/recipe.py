"""How 2D Gaussians are fitted to a picture: the stages, and the fused step."""

import torch
from torch import Tensor

from renderkit.primitives.base import Primitive
from renderkit.primitives.fields import ObjectSpec
from renderkit.primitives.gaussians2d.fused import FusedStepper
from renderkit.primitives.gaussians2d.model import Model
from renderkit.primitives.gaussians2d.schema import Spec
from renderkit.primitives.gaussians2d.seeder import Seeder
from renderkit.primitives.goal import Goal
from renderkit.primitives.recipe import BaseRecipe, Rows
from renderkit.primitives.stepper import Stages, Stepper

# A checkpoint stores its stage, so a run resumed with fewer growths would stop short of its count.
_MOST_GROWTHS = 7
_LEAST_STEPS_PER_GROWTH = 6


class Recipe(BaseRecipe):
    OWN_KEYS = ("size", "opaque")

    def __init__(self, spec: ObjectSpec, goal: Goal, *, count: int, steps: int | None, seed: int) -> None:
        assert isinstance(spec, Spec)
        self.spec = spec.model_copy(update={"size": goal.size, "opaque": not goal.has_alpha})
        growths = min(_MOST_GROWTHS, count - 1, steps // _LEAST_STEPS_PER_GROWTH if steps else _MOST_GROWTHS)
        self.stages = Stages(growths, growth_share=0.5, warm_up=0.1, hold=0.6).aligned_to(steps)
        self.steps = steps
        self.seeder = Seeder(goal, count=count, growths=growths, min_sigma=spec.min_sigma, seed=seed)
        self.first = self.seeder.first()

    def start(self) -> Primitive:
        model = Model(self.spec, self.seeder.plain_arrays(self.first))
        model.max_sigma = self.seeder.max_sigma
        return model

    def grow(self, model: Primitive, residual: Tensor, stage: int) -> Rows:
        newborn = self.seeder.more((residual / self.seeder.goal.units).contiguous(), stage, model.count)
        return Rows(torch.arange(model.count, device=residual.device), self.seeder.plain_arrays(newborn))

    def fused_stepper(self, model: Primitive, weight: float) -> Stepper:
        assert isinstance(model, Model)
        return FusedStepper(model, self.first, self.seeder, self.stages, self.steps, weight)
