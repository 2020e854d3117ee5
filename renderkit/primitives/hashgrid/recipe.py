"""How a hash grid is fitted to a picture. It has all its rows from the start."""

import math

import numpy as np
import torch

from renderkit.errors import InputError
from renderkit.limits import MAX_COUNT
from renderkit.primitives.base import Tensors
from renderkit.primitives.fields import ObjectSpec
from renderkit.primitives.goal import Goal
from renderkit.primitives.hashgrid.layout import resolve_layout
from renderkit.primitives.hashgrid.model import FEATURES, random_decoder
from renderkit.primitives.hashgrid.schema import HashGridSpec
from renderkit.primitives.recipe import BaseRecipe

_ROWS_PER_PIXEL, _LEAST_ROWS = 0.7, 2000
# The table starts almost flat, as in Müller et al. (2022).
_FIRST_SPREAD = 1e-4


class Recipe(BaseRecipe):
    OWN_KEYS = ("size", "offsets")

    spec: HashGridSpec

    def __init__(self, spec: ObjectSpec, goal: Goal, *, count: int, steps: int | None, seed: int) -> None:
        assert isinstance(spec, HashGridSpec)
        try:
            spec = resolve_layout(
                spec.model_copy(update={"size": goal.size, "levels": min(spec.levels, count)}), count
            )
        except ValueError as error:
            raise InputError(str(error)) from error
        super().__init__(spec, goal, count=count, steps=steps, seed=seed)

    @classmethod
    def default_count(cls, goal: Goal) -> int:
        return min(max(math.ceil(goal.area * _ROWS_PER_PIXEL), _LEAST_ROWS), MAX_COUNT)

    def first(self) -> Tensors:
        goal, draw = self.goal, np.random.RandomState(self.seed)
        values = random_decoder(draw, self.spec.levels, len(goal.values))
        values["table"] = draw.uniform(-_FIRST_SPREAD, _FIRST_SPREAD, (self.count, FEATURES))
        arrays = {
            key: torch.from_numpy(array).float().to(goal.values.device) for key, array in values.items()
        }
        arrays["output_weights"] *= goal.units[:, 0]
        arrays["output_biases"] += goal.units[:, 0, 0] * (goal.level / 2)
        return arrays
