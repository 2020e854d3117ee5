"""How boxes are fitted to one picture: as a card of flat tiles, with finer ones in front where the error is.

A tile's border has no density, and neighbours overlap by one cell. So the first tiles add up to an even
sheet, and later ones blend into it. The sheet stays in place, so that it has no holes between the pixels.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from renderkit.limits import check_voxels
from renderkit.primitives.base import LearningRates, Primitive, Tensors
from renderkit.primitives.card import DISTANCE, CardRecipe
from renderkit.primitives.fields import ObjectSpec
from renderkit.primitives.goal import Goal
from renderkit.primitives.mvp.model import VolumetricPrimitives
from renderkit.primitives.placement import error_density
from renderkit.primitives.stepper import Stages

# A tile's voxels along x and y, those within its border, and its samples along z.
_SIDE, _CORE, _SAMPLES = 10, 8, 2
_PIXELS_PER_BOX, _LEAST_COUNT = 96, 64
# The tiles start from the picture, so they settle soon.
_MOST_STEPS = 400
# The share of the boxes that are there from the start.
_FIRST_SHARE = 0.5
# A later tile's half-size, over its generation's local spacing.
_OVERLAP = 0.3
# What a ray would gather in a tile of an opaque picture. With alpha, a later tile starts empty, as it adds.
_OPAQUE = 2.0
_LEAST_ALPHA = 1e-3
# A first grid that has too many tiles along the edge of a mask is tried again with this share of its cells.
_COARSER = 0.9
_COLOR_RATE, _OPACITY_RATE, _POSE_RATE = 0.003, 0.01, 0.005
# The pixels hardly weigh a border's colours, so at the full rate those would run wild between them.
_BORDER_SHARE = 0.1


class Recipe(CardRecipe):
    OWN_KEYS = (*CardRecipe.OWN_KEYS, "step", "fade_scale", "resolution", "seed", "shadow")
    STAGES = Stages(growths=4, least_steps=10, growth_share=0.45)

    def __init__(self, spec: ObjectSpec, goal: Goal, *, count: int, steps: int | None, seed: int) -> None:
        check_voxels(count * _SIDE**2, f"count, at {_SIDE**2} voxels a box")
        super().__init__(spec, goal, count=count, steps=steps, seed=seed)
        self.tiled = _tiling(goal, max(round(count * _FIRST_SHARE), 1) if self.stages.growths else count)
        self.sheet_count = int(self.tiled.sum())
        self._rates = self._flat_rates()

    @property
    def step(self) -> float:
        """A power of two, so that the samples lie at exact depths."""
        return 2.0 ** math.floor(math.log2(min(self.pixel, DISTANCE / 64)))

    @classmethod
    def default_count(cls, goal: Goal) -> int:
        return math.ceil(max(math.prod(goal.size) / _PIXELS_PER_BOX, min(goal.area / _CORE**2, _LEAST_COUNT)))

    @classmethod
    def default_steps(cls, goal: Goal) -> int:
        return min(super().default_steps(goal), _MOST_STEPS)

    def settings(self) -> dict[str, Any]:
        return {"step": self.step, "fade_scale": 0.0}

    def first(self) -> Tensors:
        goal, new = self.goal, self.goal.values.new_tensor
        rows, columns = self.tiled.shape
        tile, centres = new(goal.size) / new([columns, rows]), self.tiled.nonzero().flip(1) + 0.5
        halves = (tile * (_SIDE - 1) / (2 * _CORE)).expand_as(centres)
        smoothed = functional.adaptive_avg_pool2d(goal.values, (rows * _CORE, columns * _CORE))
        return self._tiles(smoothed, centres * tile, halves, 0)

    def more(self, residual: Tensor, stage: int, present: int) -> Tensors:
        goal, first, (width, _) = self.goal, self.sheet_count, self.goal.size
        count = first + round((self.count - first) * stage / self.stages.growths) - present
        pixels, crowding = self.pick(error_density(residual, goal), count, stage)
        # At the least size, the voxels lie on the pixels' centres.
        least = (_SIDE - 1) / 2
        halves = (_OVERLAP / crowding.sqrt()).clamp(max=width / self.tiled.shape[1] / 3).clamp(min=least)
        centres = torch.stack([pixels % width, pixels // width], 1).float()
        return self._tiles(goal.values, centres, halves[:, None].expand(-1, 2), stage)

    def rates(self, model: Primitive) -> LearningRates:
        assert isinstance(model, VolumetricPrimitives)
        rates: LearningRates = {
            **self._rates,
            "positions": self._rates["positions"] * model.position_lr_scale(self.goal),
        }
        free = torch.arange(model.count, device=model.scales.device)[:, None] >= self.sheet_count
        return rates | {key: rates[key] * free for key in ("positions", "quats", "scales")}

    def _flat_rates(self) -> Tensors:
        """Those of any one tile, which keep it flat."""
        goal, new = self.goal, self.goal.values.new_tensor
        inside = functional.pad(goal.values.new_ones(_CORE, _CORE), [1] * 4)
        of_colors = inside.clamp(min=_BORDER_SHARE) * (_COLOR_RATE * goal.peak * goal.level)
        layers = max(self.count * _CORE**2 / goal.area, 1)  # all those over a pixel add to its alpha at once
        of_density = inside * (goal.has_alpha * _OPACITY_RATE / (layers * _SAMPLES * self.step))
        return {
            "positions": new([1, 1, 0]) * _POSE_RATE,
            "quats": new([1, 0, 0, 1]) * _POSE_RATE,
            "scales": new([1, 1, 0]) * _POSE_RATE,
            "template": torch.stack([of_colors] * goal.color_channels + [of_density], -1),
        }

    def _tiles(self, picture: Tensor, centres: Tensor, halves: Tensor, stage: int) -> Tensors:
        """From places and half-sizes in pixels, with the picture's values."""
        goal, new = self.goal, picture.new_tensor
        size, axis = new(goal.size), torch.linspace(-1, 1, _SIDE, device=picture.device)
        lattice = torch.stack(torch.meshgrid(axis, -axis, indexing="xy"), -1).flatten(0, 1)  # a box has y up
        places = (centres[:, None] + lattice * halves[:, None]) * (2 / size) - 1
        values = functional.grid_sample(
            picture[None], places[None], padding_mode="border", align_corners=False
        )
        values = values[0].movedim(0, -1).unflatten(1, (1, _SIDE, _SIDE))
        if goal.has_alpha:
            colors = values[..., :-1] / values[..., -1:].clamp(min=_LEAST_ALPHA)
            opacities = values[..., -1] * (stage == 0)
        else:
            colors, opacities = values, torch.full_like(values[..., 0], _OPAQUE)
        filled = (lattice.abs() < 1) | ((places.abs() > 1) & (stage == 0))  # the sheet runs past the picture
        densities = opacities * filled.all(-1).view(-1, 1, _SIDE, _SIDE) / (_SAMPLES * self.step)
        return {
            "positions": functional.pad(
                (centres - size / 2) * new([self.pixel, -self.pixel]),
                (0, 1),
                value=(_SAMPLES * stage + 0.5) * self.step,
            ),
            "quats": new([1, 0, 0, 0]).repeat(len(centres), 1),
            "scales": functional.pad(halves * self.pixel, (0, 1), value=_SAMPLES / 2 * self.step),
            "template": torch.cat([colors, densities[..., None]], -1),
        }


def _tiling(goal: Goal, most: int) -> Tensor:
    """Which cells of a grid have a first tile: those with a pixel that counts, and at most that many.

    The cells are about square, and their voxels are no finer than the pixels.
    """
    (width, height), seen = goal.size, goal.values.new_ones(1, 1) if goal.weights is None else goal.weights
    cells = most * width * height // goal.area
    while True:
        columns = min(max(round(math.sqrt(cells * width / height)), 1), cells, math.ceil(width / _CORE))
        rows = min(cells // columns, math.ceil(height / _CORE))
        tiled = functional.adaptive_max_pool2d(seen[None], (rows, columns))[0] > 0
        if tiled.sum() <= most:
            return tiled
        cells = int(rows * columns * _COARSER)
