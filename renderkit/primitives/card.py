"""How a type in space is fitted to one picture: as a thin card that faces an orthographic camera.

One view says nothing of depth. So the items stay in the order in which they were born: each generation in
front of the last, where the error is.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from renderkit.primitives import model_class
from renderkit.primitives.base import Primitive, Tensors
from renderkit.primitives.fields import ObjectSpec
from renderkit.primitives.goal import Goal
from renderkit.primitives.placement import Placer, edge_density, error_density
from renderkit.primitives.recipe import BaseRecipe, Rows
from renderkit.primitives.spatial import SpatialPrimitive
from renderkit.primitives.stepper import Stages

# In world units: the card's height, and the camera's distance.
HEIGHT, DISTANCE = 2.0, 2.0
# Seen at a slant, the items change their order. That shows less the thicker the card is, and the nearer their
# colours to the picture's. But in perspective a thick card's layers part. The first is in mean spacings of
# the finished fit, and the second is over the picture's peak.
_THICKNESS, _BRIGHTEST = 0.7, 1.1

_MOST_GROWTHS = 4
_LEAST_STEPS_PER_GROWTH = 15
# The share of the items that are there from the start, and of the steps during which the rest are born.
_FIRST_SHARE, _GROWTH_SHARE = 0.3, 0.45
# Flat areas get this share of the mean density.
_EDGE_FLOOR = 0.3
# Where the target is clearer than this, an item is born as if it were not: a fainter one draws nothing.
_LEAST_ALPHA = 0.05
# The multiples of this spread evenly over 0 to 1.
_DEPTH_STRIDE = (math.sqrt(5) - 1) / 2


@dataclass(frozen=True)
class Birth:
    """How the items of a generation start."""

    opacity: float
    overlap: float
    """The size, over the generation's local spacing."""
    widest: float
    """The most that it is, in mean spacings of the finished fit."""


class CardRecipe(BaseRecipe):
    OWN_KEYS: ClassVar[tuple[str, ...]] = ("up", "transform")
    FIRST: ClassVar[Birth]
    LATER: ClassVar[Birth]
    RATES: ClassVar[Mapping[str, float]]
    SIZES: ClassVar[str]
    """The array of the items' sizes, which stay within `FIRST.widest`."""
    LEAST_SIZE: ClassVar[float] = 0.0
    """In pixels."""
    SETTINGS: ClassVar[Mapping[str, Any]] = {}
    """Those of the block that a fit sets otherwise, unless the user has."""

    def __init__(self, spec: ObjectSpec, goal: Goal, *, count: int, steps: int | None, seed: int) -> None:
        self.spec, self.goal, self.count, self.seed = spec.with_defaults(self.SETTINGS), goal, count, seed
        growths = min(_MOST_GROWTHS, count - 1, steps // _LEAST_STEPS_PER_GROWTH if steps else _MOST_GROWTHS)
        self.stages = Stages(growths, _GROWTH_SHARE).aligned_to(steps)
        self.pixel, self.spacing = HEIGHT / goal.size[1], math.sqrt(goal.area / count)
        self.placer = Placer(*goal.size, goal.values.device)
        self.camera = {"model": "ortho", "look_at": [0, 0, 0], "height": HEIGHT, **self.station()}

    def station(self) -> dict[str, Any]:
        """The camera's `position`, and its `near` and `far` if they matter."""
        return {"position": [0, 0, DISTANCE]}

    def widest(self, birth: Birth) -> float:
        """In pixels."""
        return max(birth.widest * self.spacing, self.LEAST_SIZE)

    @abstractmethod
    def shapes(self, places: Tensor, sizes: Tensor) -> Tensors:
        """The arrays but for colours and opacities, from places and sizes in pixels."""

    def start(self) -> Primitive:
        density = edge_density(self.goal, _EDGE_FLOOR)
        if self.goal.has_alpha:
            density *= self.goal.values[-1].clamp(_LEAST_ALPHA, 1)
        model = model_class(self.spec.type)(self.spec, self._bear(density, 0, 0, self.FIRST))
        assert isinstance(model, SpatialPrimitive)
        model.own_rates = self.RATES
        model.own_limits = {
            self.SIZES: (self.LEAST_SIZE * self.pixel, self.widest(self.FIRST) * self.pixel),
            "colors": (0, _BRIGHTEST * self.goal.peak),
        }
        return model

    def grow(self, model: Primitive, residual: Tensor, stage: int) -> Rows:
        density = error_density((residual / self.goal.units).contiguous(), self.goal)
        newborn = self._bear(density, stage, model.count, self.LATER)
        return Rows(torch.arange(model.count, device=residual.device), newborn)

    def _bear(self, density: Tensor, stage: int, present: int, birth: Birth) -> Tensors:
        """New items, picked from the density, with the target's colours."""
        goal, growths = self.goal, self.stages.growths
        share = _FIRST_SHARE + (1 - _FIRST_SHARE) * stage / growths if growths else 1
        count = max(max(round(self.count * share), 1) - present, 0)
        pixels, crowding = self.placer.pick_for(goal, density, count, self.seed, stage)
        values = goal.values.flatten(1)[:, pixels].T
        alphas = values[:, -1].clamp(_LEAST_ALPHA, 1) if goal.has_alpha else torch.ones_like(crowding)
        sizes = (birth.overlap / crowding.sqrt()).clamp(self.LEAST_SIZE, self.widest(birth))
        return {
            **self.shapes(self._places(pixels, stage), sizes),
            "opacities": birth.opacity * alphas,
            "colors": (values[:, : goal.color_channels] / alphas[:, None]).clamp(0, _BRIGHTEST * goal.peak),
        }

    def _places(self, pixels: Tensor, stage: int) -> Tensor:
        width, height = self.goal.size
        x, y = pixels % width + 0.5 - width / 2, height / 2 - 0.5 - pixels // width
        layers = (stage + evenly_spread(pixels, _DEPTH_STRIDE)) / (self.stages.growths + 1)
        return torch.stack([x, y, _THICKNESS * self.spacing * (layers - 0.5)], 1)


def evenly_spread(rows: Tensor, stride: float) -> Tensor:
    """A number from 0 to 1 for each row, given an irrational stride."""
    return (torch.arange(len(rows), dtype=torch.float64, device=rows.device) * stride).frac().float()
