"""How 3D Gaussians are fitted to one picture: as a thin card that faces an orthographic camera.

One view says nothing of depth, and such a camera gives it no gradient. So the order in which the Gaussians
are blended stays as they were born: each generation in front of the last, where the error is.
"""

import math

import torch
from torch import Tensor

from renderkit.primitives.base import Primitive
from renderkit.primitives.fields import ObjectSpec
from renderkit.primitives.gaussians3d.model import Model
from renderkit.primitives.gaussians3d.schema import Spec
from renderkit.primitives.goal import Goal
from renderkit.primitives.growth import BaseRecipe, Rows
from renderkit.primitives.placement import Placer, edge_density, error_density
from renderkit.primitives.spatial import Tensors
from renderkit.primitives.stepper import Stages

# In world units: the card's height, and the camera's distance.
_HEIGHT, _DISTANCE = 2.0, 2.0
# Seen at a slant, the Gaussians change their order. That shows less the thicker the card is, the narrower
# they are, and the nearer their colours to the picture's. But in perspective a thick card's layers part.
# The first two are in mean spacings of the finished fit, and the third is over the picture's peak.
_THICKNESS, _WIDEST, _BRIGHTEST = 0.7, 1.5, 1.1

# So many small Gaussians bear faster changes of shape and opacity than a scene's do.
_RATES = {"means": 0.1, "scales": 0.06, "opacities": 0.15, "colors": 0.007}

_MOST_GROWTHS = 4
_LEAST_STEPS_PER_GROWTH = 15
# The share of the Gaussians that are there from the start, and of the steps during which the rest are born.
_FIRST_SHARE, _GROWTH_SHARE = 0.3, 0.45
# Flat areas get this share of the mean density.
_EDGE_FLOOR = 0.3
# A sigma at birth, over the local spacing of its generation. Those born later have at most `_NEWBORN_SIGMA`
# mean spacings of the finished fit.
_OVERLAP, _NEWBORN_SIGMA = 0.45, 0.25
_FIRST_OPACITY, _NEWBORN_OPACITY = 0.9, 0.2
# Where the target is clearer than this, a Gaussian is born as if it were not: a fainter one draws nothing.
_LEAST_ALPHA = 0.05
# The multiples of these spread evenly over 0 to 1, and independently.
_DEPTH_STRIDE, _TURN_STRIDE = (math.sqrt(5) - 1) / 2, math.sqrt(2) - 1


class Recipe(BaseRecipe):
    def __init__(self, spec: ObjectSpec, goal: Goal, *, count: int, steps: int | None, seed: int) -> None:
        assert isinstance(spec, Spec)
        self.spec, self.goal, self.count, self.seed = spec, goal, count, seed
        growths = min(_MOST_GROWTHS, count - 1, steps // _LEAST_STEPS_PER_GROWTH if steps else _MOST_GROWTHS)
        self.stages = Stages(growths, _GROWTH_SHARE).aligned_to(steps)
        self.camera = {
            "model": "ortho",
            "position": [0, 0, _DISTANCE],
            "look_at": [0, 0, 0],
            "height": _HEIGHT,
        }
        self.pixel, self.spacing = _HEIGHT / goal.size[1], math.sqrt(goal.area / count)
        self.placer = Placer(*goal.size, goal.values.device)

    def start(self) -> Primitive:
        density = edge_density(self.goal, _EDGE_FLOOR)
        if self.goal.has_alpha:
            density *= self.goal.values[-1].clamp(_LEAST_ALPHA, 1)
        widest = _WIDEST * self.spacing
        model = Model(self.spec, self._bear(density, 0, 0, _FIRST_OPACITY, widest))
        model.own_rates = _RATES
        model.own_limits = {"scales": (0, widest * self.pixel), "colors": (0, _BRIGHTEST * self.goal.peak)}
        return model

    def grow(self, model: Primitive, residual: Tensor, stage: int) -> Rows:
        density = error_density((residual / self.goal.units).contiguous(), self.goal)
        widest = _NEWBORN_SIGMA * self.spacing
        newborn = self._bear(density, stage, model.count, _NEWBORN_OPACITY, widest)
        return Rows(torch.arange(model.count, device=residual.device), newborn)

    def _bear(self, density: Tensor, stage: int, present: int, opacity: float, widest: float) -> Tensors:
        """New Gaussians, picked from the density, with the target's colours. `widest` is in pixels."""
        goal, growths = self.goal, self.stages.growths
        share = _FIRST_SHARE + (1 - _FIRST_SHARE) * stage / growths if growths else 1
        count = max(max(round(self.count * share), 1) - present, 0)
        pixels, crowding = self.placer.pick_for(goal, density, count, self.seed, stage)
        values = goal.values.flatten(1)[:, pixels].T
        alphas = values[:, -1].clamp(_LEAST_ALPHA, 1) if goal.has_alpha else torch.ones_like(crowding)
        return {
            **self._shapes(pixels, (_OVERLAP / crowding.sqrt()).clamp(max=widest), stage),
            "opacities": opacity * alphas,
            "colors": (values[:, : goal.color_channels] / alphas[:, None]).clamp(0, _BRIGHTEST * goal.peak),
        }

    def _shapes(self, pixels: Tensor, sigmas: Tensor, stage: int) -> Tensors:
        """Discs on those pixels. Their axes point every way, so that each can stretch along some edge."""
        (width, height), pixel = self.goal.size, self.pixel
        numbers = torch.arange(len(pixels), dtype=torch.float64, device=pixels.device)
        layer, turn = ((numbers * stride).frac().float() for stride in (_DEPTH_STRIDE, _TURN_STRIDE))
        x, y = pixels % width + 0.5 - width / 2, height / 2 - 0.5 - pixels // width
        z = _THICKNESS * self.spacing * ((stage + layer) / (self.stages.growths + 1) - 0.5)
        zero = torch.zeros_like(z)
        return {
            "means": torch.stack([x, y, z], 1) * pixel,
            "quats": torch.stack([(math.pi * turn).cos(), zero, zero, (math.pi * turn).sin()], 1),
            "scales": torch.stack([sigmas, sigmas, sigmas.clamp(max=0.5)], 1) * pixel,
        }
