"""How boxes are trained on a capture: one lies on each seed, and starts as a thin haze of its colour."""

import math
from collections.abc import Mapping
from typing import ClassVar

import torch

from renderkit.limits import check_voxels
from renderkit.primitives.base import Tensors
from renderkit.primitives.fields import ObjectSpec
from renderkit.primitives.mvp.schema import VolumetricPrimitivesSpec
from renderkit.primitives.training import BaseTraining, Budget, Pace, Seeds

_SIDE = 6
# A box's half-size, over the seeds' spacing.
_OVERLAP = 1.0
# A ray takes this many across a box of the median size.
_SAMPLES, _LEAST_STEP = 4, 0.005
# The template's densities are by half-size: `densities` holds each box's reciprocal of that.
_FIRST_DENSITY = 0.1


class Training(BaseTraining):
    OWN_KEYS = (*BaseTraining.OWN_KEYS, "resolution", "seed", "shadow")
    COUNT_SHARE, STEPS_SHARE = 0.05, 0.3
    FIRST_SHARE = 1.0
    PACES: ClassVar[Mapping[str, Pace]] = {
        "positions": Pace(4e-4, fall=0.02),
        "quats": Pace(2e-3, fall=0.1),
        "scales": Pace(3e-3, fall=0.1, limits=(1e-4, 1)),
        "template": Pace((0.01, 0.01, 0.01, 0.02), fall=0.1, limits=(0, math.inf)),
    }

    spec: VolumetricPrimitivesSpec

    def __init__(self, spec: ObjectSpec, budget: Budget) -> None:
        check_voxels(budget.count * _SIDE**3, f"count, at {_SIDE**3} voxels a box")
        super().__init__(spec, budget)

    def first(self, seeds: Seeds, generator: torch.Generator) -> Tensors:
        halves = _OVERLAP * seeds.spacings()
        step = self.spec.step or max(2 * halves.median().item() / _SAMPLES, _LEAST_STEP)
        self.spec = self.spec.model_copy(update={"step": step})
        voxels = torch.nn.functional.pad(seeds.colors, (0, 1), value=_FIRST_DENSITY)
        return {
            "positions": seeds.positions,
            "quats": halves.new_tensor([1, 0, 0, 0]).expand(len(halves), -1),
            "scales": halves[:, None].expand(-1, 3),
            "densities": 1 / halves,
            "template": voxels[:, None, None, None].expand(-1, _SIDE, _SIDE, _SIDE, -1),
        }
