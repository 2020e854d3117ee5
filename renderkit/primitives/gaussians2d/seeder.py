"""Where 2D Gaussians are born: a few at the start, denser along edges, and the rest where the error is.

Gaussians here are rows of (x, y, a, b, c, channels...), as `Gaussian` in csrc/gaussians2d/fit_math.h has
them. Channels are in units of the target's peak, so a fit does not depend on the picture's brightness.
"""

import math
import random

import torch
from torch import Tensor

from renderkit.primitives.goal import Goal
from renderkit.primitives.placement import Placer, edge_strength, mean_of, squared_length

SHAPE_COLUMNS = 5

_FIRST_SHARE = 0.056
_GROWTH_CURVE = 1.5
# Flat areas get this share of the mean density.
_EDGE_FLOOR = 0.03
# The first Gaussians' sigma, over their local spacing.
_OVERLAP = 0.46
# These two are in mean spacings of the finished fit.
_MAX_SIGMA = 4.0
_NEWBORN_SIGMA = 0.42
# The share of the error at its centre that a newborn takes away.
_NEWBORN_GAIN = 0.3
# Twins on one pixel are parted by up to this, along the R2 low-discrepancy sequence.
_JITTER = 0.2
_R2_STEPS = (0.7548776662466927, 0.5698402909980532)


class Seeder:
    def __init__(self, goal: Goal, *, count: int, growths: int, min_sigma: float, seed: int) -> None:
        self.goal, self.count, self.growths, self.min_sigma, self.seed = goal, count, growths, min_sigma, seed
        self.units = goal.values.new_tensor([goal.peak] * goal.color_channels + [1.0] * goal.has_alpha)
        self.target = goal.values if goal.peak == 1 else goal.values / self.units[:, None, None]
        self.placer = Placer(*goal.size, goal.values.device)
        self.r2_steps = torch.tensor(_R2_STEPS, dtype=torch.float64, device=goal.values.device)
        spacing = math.sqrt(goal.area / count)
        self.max_sigma = max(_MAX_SIGMA * spacing, 2 * min_sigma)
        self.newborn_sigma = max(_NEWBORN_SIGMA * spacing, min_sigma)

    def count_in(self, stage: int) -> int:
        grown = (stage / self.growths) ** _GROWTH_CURVE if self.growths else 1
        return max(round(self.count * (_FIRST_SHARE + (1 - _FIRST_SHARE) * grown)), 1)

    def first(self) -> Tensor:
        edges = edge_strength(self._relative(self.target))
        edges *= edges.sqrt().sqrt_()
        density = edges.div_(mean_of(edges).clamp(min=1e-30)).add_(_EDGE_FLOOR)
        pixels, crowding = self._pick(density, self.count_in(0), stage=0)
        sigma = (_OVERLAP / crowding.sqrt()).clamp_(self.min_sigma, self.max_sigma)
        cover = _cover(sigma, crowding).clamp_(min=2 * math.pi * _OVERLAP**2)
        return self._round(pixels, sigma, self.target.flatten(1)[:, pixels] / cover)

    def more(self, residual: Tensor, stage: int, present: int) -> Tensor:
        """The Gaussians to add on entering a stage, given render minus target in the peak's units."""
        count = self.count_in(stage) - present
        if count <= 0:
            return residual.new_empty(0, SHAPE_COLUMNS + len(residual))
        error = squared_length(self._relative(residual))
        root = error.sqrt().sqrt_()
        pixels, crowding = self._pick(error.mul_(root).mul_(root.sqrt_()), count, stage)  # error^(11/8)
        # In a crowd, newborns are narrower and then fainter, so that together they take away no more than the error.
        sigma = (2 * math.pi * _NEWBORN_GAIN * crowding).sqrt_().reciprocal_()
        sigma.clamp_(self.min_sigma, self.newborn_sigma)
        cover = _cover(sigma, crowding).clamp_(min=1 / _NEWBORN_GAIN)
        return self._round(pixels, sigma, -residual.flatten(1)[:, pixels] / cover)

    def _relative(self, planes: Tensor) -> Tensor:
        """Scales highlights far above the picture's level down, or they would draw every Gaussian."""
        if self.goal.level == 1:
            return planes
        return planes / self.target.abs().clamp_(min=self.goal.level)

    def _pick(self, density: Tensor, count: int, stage: int) -> tuple[Tensor, Tensor]:
        if self.goal.weights is not None:
            density *= self.goal.weights
        return self.placer.pick(density, count, phase=random.Random(f"{self.seed} {stage}").random())

    def _round(self, pixels: Tensor, sigma: Tensor, channels: Tensor) -> Tensor:
        width = self.goal.size[0]
        turns = torch.arange(self.seed, self.seed + len(pixels), dtype=torch.float64, device=pixels.device)
        jitter = (((turns * self.r2_steps[:, None] + 0.5).frac_() - 0.5) * (2 * _JITTER)).float()
        inverse = sigma.reciprocal()
        shape = (
            pixels % width + jitter[0],
            pixels // width + jitter[1],
            inverse,
            torch.zeros_like(sigma),
            inverse,
        )
        return torch.stack([*shape, *channels], 1)

    def plain_arrays(self, gaussians: Tensor) -> dict[str, Tensor]:
        """The model's arrays for these rows.

        The inverse covariance is [[a², ab], [ab, b² + c²]]. Its larger eigenvalue belongs to the shorter axis,
        and the product of the two is (ac)².
        """
        a, b, c = gaussians[:, 2:SHAPE_COLUMNS].double().unbind(1)
        xx, xy, yy = a * a, a * b, b * b + c * c
        half_difference = (yy - xx) / 2
        larger = (xx + yy) / 2 + (half_difference * half_difference + xy * xy).sqrt()
        channels = gaussians[:, SHAPE_COLUMNS:] * self.units
        arrays = {
            "means": gaussians[:, :2] + 0.5,
            "scales": torch.stack([larger.sqrt() / (a * c), 1 / larger.sqrt()], 1).float(),
            "angles": torch.rad2deg(torch.atan2(-xy, half_difference) / 2).float(),
            "colors": channels[:, : self.goal.color_channels],
        }
        return {**arrays, "alphas": channels[:, -1]} if self.goal.has_alpha else arrays


def _cover(sigma: Tensor, crowding: Tensor) -> Tensor:
    """The summed weight of round Gaussians that stand `crowding` to a pixel."""
    return 2 * math.pi * sigma * sigma * crowding
