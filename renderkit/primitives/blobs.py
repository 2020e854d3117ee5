"""A card of blobs: items that each have one size, one colour and one opacity."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from renderkit.primitives.base import ClampRanges, Tensors
from renderkit.primitives.card import CardRecipe
from renderkit.primitives.placement import edge_density, error_density
from renderkit.primitives.stepper import Stages

# Seen at a slant, the items change their order. That shows less the thicker the card is, and the nearer their
# colours to the picture's. But in perspective a thick card's layers part. The first is in mean spacings of
# the finished fit, and the second is over the picture's brightest colour.
_THICKNESS, _BRIGHTEST = 0.7, 1.1

# The share of the items that are there from the start.
_FIRST_SHARE = 0.3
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


class BlobRecipe(CardRecipe):
    STAGES = Stages(growths=4, least_steps=15, growth_share=0.45)
    FIRST: ClassVar[Birth]
    LATER: ClassVar[Birth]
    SIZES: ClassVar[str]
    """The array of the items' sizes, which stay within `FIRST.widest`."""
    LEAST_SIZE: ClassVar[float] = 0.0
    """In pixels."""

    @property
    def spacing(self) -> float:
        """The mean in the finished fit, in pixels."""
        return math.sqrt(self.goal.area / self.count)

    @cached_property
    def max_color(self) -> float:
        """Where the target has light with no alpha, faint items need colours far above 1 to draw it."""
        return _BRIGHTEST * self.goal.straight_peak(_LEAST_ALPHA)

    def widest(self, birth: Birth) -> float:
        """In pixels."""
        return max(birth.widest * self.spacing, self.LEAST_SIZE)

    @abstractmethod
    def shapes(self, places: Tensor, sizes: Tensor) -> Tensors:
        """The arrays but for colours and opacities, from places and sizes in pixels."""

    def first(self) -> Tensors:
        density = edge_density(self.goal, _EDGE_FLOOR)
        if self.goal.has_alpha:
            density *= self.goal.values[-1].clamp(_LEAST_ALPHA, 1)
        return self._bear(density, 0, 0, self.FIRST)

    def more(self, residual: Tensor, stage: int, present: int) -> Tensors:
        return self._bear(error_density(residual, self.goal), stage, present, self.LATER)

    def limits(self) -> ClampRanges:
        return {
            self.SIZES: (self.LEAST_SIZE * self.pixel, self.widest(self.FIRST) * self.pixel),
            "colors": (0, self.max_color),
        }

    def _bear(self, density: Tensor, stage: int, present: int, birth: Birth) -> Tensors:
        """New items, picked from the density, with the target's colours."""
        goal, growths = self.goal, self.stages.growths
        share = _FIRST_SHARE + (1 - _FIRST_SHARE) * stage / growths if growths else 1
        count = max(max(round(self.count * share), 1) - present, 0)
        pixels, crowding = self.pick(density, count, stage)
        values = goal.values.flatten(1)[:, pixels].T
        alphas = values[:, -1].clamp(_LEAST_ALPHA, 1) if goal.has_alpha else torch.ones_like(crowding)
        sizes = (birth.overlap / crowding.sqrt()).clamp(self.LEAST_SIZE, self.widest(birth))
        return {
            **self.shapes(self._places(pixels, stage), sizes),
            "opacities": birth.opacity * alphas,
            "colors": (values[:, : goal.color_channels] / alphas[:, None]).clamp(0, self.max_color),
        }

    def _places(self, pixels: Tensor, stage: int) -> Tensor:
        width, height = self.goal.size
        x, y = pixels % width + 0.5 - width / 2, height / 2 - 0.5 - pixels // width
        layers = (stage + evenly_spread(pixels, _DEPTH_STRIDE)) / (self.stages.growths + 1)
        return torch.stack([x, y, _THICKNESS * self.spacing * (layers - 0.5)], 1)


def evenly_spread(rows: Tensor, stride: float) -> Tensor:
    """A number from 0 to 1 for each row, given an irrational stride."""
    return (torch.arange(len(rows), dtype=torch.float64, device=rows.device) * stride).frac().float()
