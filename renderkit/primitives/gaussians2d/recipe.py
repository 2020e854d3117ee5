"""How 2D Gaussians are fitted to a picture: the stages, and the fused step."""

from typing import Any

from torch import Tensor

from renderkit.primitives.base import ClampRanges, Primitive, Tensors
from renderkit.primitives.fields import ObjectSpec
from renderkit.primitives.gaussians2d.fused import FusedStepper
from renderkit.primitives.gaussians2d.model import Gaussians2D
from renderkit.primitives.gaussians2d.schema import Gaussians2DSpec
from renderkit.primitives.gaussians2d.seeder import Seeder
from renderkit.primitives.goal import Goal
from renderkit.primitives.recipe import BaseRecipe
from renderkit.primitives.stepper import Stages, Stepper


class Recipe(BaseRecipe):
    OWN_KEYS = ("size", "opaque")
    STAGES = Stages(growths=7, least_steps=6, growth_share=0.5, warm_up=0.1, hold=0.6)

    def __init__(self, spec: ObjectSpec, goal: Goal, *, count: int, steps: int | None, seed: int) -> None:
        assert isinstance(spec, Gaussians2DSpec)
        super().__init__(spec, goal, count=count, steps=steps, seed=seed)
        self.seeder = Seeder(
            goal, count=count, growths=self.stages.growths, min_sigma=spec.min_sigma, seed=seed
        )
        self.gaussians = self.seeder.first()

    def settings(self) -> dict[str, Any]:
        return {"size": self.goal.size, "opaque": not self.goal.has_alpha}

    def first(self) -> Tensors:
        return self.seeder.plain_arrays(self.gaussians)

    def more(self, residual: Tensor, stage: int, present: int) -> Tensors:
        return self.seeder.plain_arrays(self.seeder.more(residual, stage, present))

    def limits(self) -> ClampRanges:
        """A few huge Gaussians would cost more than all the rest."""
        return {"scales": (self.seeder.min_sigma, self.seeder.max_sigma)}

    def fused_stepper(self, model: Primitive, weight: float) -> Stepper:
        assert isinstance(model, Gaussians2D)
        return FusedStepper(model, self.gaussians, self.seeder, self.stages, self.steps, weight)
