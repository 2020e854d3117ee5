"""Where 2D Gaussians are born: a few at the start, denser along edges, and the rest where the error is.

Gaussians here are rows of (x, y, a, b, c, channels...), as `Gaussian` in csrc/gaussians2d/fit_math.h has
them. Channels are in units of the target's peak, so a fit does not depend on the picture's brightness.
"""

import math

import torch
from torch import Tensor

from renderkit.ops.native import kernels, launch_context, to_dlpack
from renderkit.primitives.goal import Goal
from renderkit.primitives.placement import Placer, edge_density, error_density

_SHAPE_COLUMNS = 5

_FIRST_SHARE = 0.056
_GROWTH_CURVE = 1.5
# Flat areas get this share of the mean density.
_EDGE_FLOOR = 0.03
# A Gaussian's sigma at birth over the local spacing of its generation. Its colour is such that the generation
# together draws the target, or takes away the error; one that stands alone takes away 0.6 of it.
_OVERLAP, _NEWBORN_OVERLAP = 0.46, 0.52
# The largest sigma, and a newborn's largest, in mean spacings of the finished fit.
_MAX_SIGMA, _NEWBORN_SIGMA = 4.0, 0.42


class Seeder:
    def __init__(self, goal: Goal, *, count: int, growths: int, min_sigma: float, seed: int) -> None:
        self.goal, self.count, self.growths, self.min_sigma, self.seed = goal, count, growths, min_sigma, seed
        self.placer = Placer(*goal.size, goal.values.device)
        spacing = math.sqrt(goal.area / count)
        self.max_sigma = max(_MAX_SIGMA * spacing, 2 * min_sigma)
        self.newborn_sigma = max(_NEWBORN_SIGMA * spacing, min_sigma)

    def count_in(self, stage: int) -> int:
        grown = (stage / self.growths) ** _GROWTH_CURVE if self.growths else 1
        return max(round(self.count * (_FIRST_SHARE + (1 - _FIRST_SHARE) * grown)), 1)

    def first(self) -> Tensor:
        density = edge_density(self.goal, _EDGE_FLOOR)
        return self._bear(density, self.goal.scaled, 0, self.count_in(0), _OVERLAP, self.max_sigma)

    def more(self, residual: Tensor, stage: int, present: int) -> Tensor:
        """The Gaussians to add on entering a stage, given render minus target in the peak's units."""
        density = error_density(residual, self.goal)
        count = max(self.count_in(stage) - present, 0)
        return self._bear(density, residual, stage, count, _NEWBORN_OVERLAP, self.newborn_sigma)

    def _bear(
        self, density: Tensor, values: Tensor, stage: int, count: int, overlap: float, max_sigma: float
    ) -> Tensor:
        """Gaussians that draw `values` at the start, and take them away in later stages."""
        gaussians = values.new_empty(count, _SHAPE_COLUMNS + len(values))
        if count:
            picks = self.placer.pick_for(self.goal, density, count, self.seed, stage)
            gain = (-1 if stage else 1) / (2 * math.pi * overlap**2)
            pixels, sample_density = map(to_dlpack, picks)
            arrays = pixels, sample_density, to_dlpack(values), to_dlpack(gaussians)
            kernels.gaussians2d.spawn(
                launch_context(values.device), *arrays, overlap, self.min_sigma, max_sigma, gain
            )
        return gaussians

    def plain_arrays(self, gaussians: Tensor) -> dict[str, Tensor]:
        """The model's arrays for these rows.

        The inverse covariance is [[a², ab], [ab, b² + c²]]. Its larger eigenvalue belongs to the shorter
        axis, and the product of the two is (ac)².
        """
        a, b, c = gaussians[:, 2:_SHAPE_COLUMNS].double().unbind(1)
        xx, xy, yy = a * a, a * b, b * b + c * c
        half_difference = (yy - xx) / 2
        larger = (xx + yy) / 2 + (half_difference * half_difference + xy * xy).sqrt()
        channels = gaussians[:, _SHAPE_COLUMNS:] * self.goal.units.flatten()
        arrays = {
            "means": gaussians[:, :2] + 0.5,
            "scales": torch.stack([larger.sqrt() / (a * c), 1 / larger.sqrt()], 1).float(),
            "angles": torch.rad2deg(torch.atan2(-xy, half_difference) / 2).float(),
            "colors": channels[:, : self.goal.color_channels],
        }
        return {**arrays, "alphas": channels[:, -1]} if self.goal.has_alpha else arrays
