"""How spheres are trained on a capture: softly, so that those behind the nearest get a gradient too."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from renderkit import ops
from renderkit.primitives.base import Tensors
from renderkit.primitives.cloud.training import CloudTraining
from renderkit.primitives.training import MOST_OPAQUE, Pace, Seeds

# Only at the second are outlines soft enough for alpha to have a gradient.
_GAMMA, _SOFT_GAMMA = 0.02, 0.3
# How far a sphere may start from the nearest camera: well within the far plane, for the others too.
_MAX_START_DISTANCE = 6.0


class Training(CloudTraining):
    FAR = 10.0
    COUNT_SHARE = 0.5
    FIRST_RADIUS, FIRST_WIDEST = 2.5, 0.25
    FIRST_OPACITY, LEAST_OPACITY = 0.8, 0.3
    SHRINKING = 0.3
    PACES: ClassVar[Mapping[str, Pace]] = {
        "positions": Pace(8e-4, fall=0.02),
        "radii": Pace(1e-2, fall=0.3, limits=(1e-5, 10)),
        "colors": Pace(4e-3, fall=0.3, limits=(0, 1)),
        "opacities": Pace(2e-2, fall=0.3, limits=(1e-6, MOST_OPAQUE), penalty=0.01),
    }

    def settings(self) -> dict[str, Any]:
        return {"shading": "flat", "gamma": _SOFT_GAMMA if self.budget.has_alpha else _GAMMA}

    def first(self, seeds: Seeds, generator: torch.Generator) -> Tensors:
        """Moves distant points, such as the sky's, towards the nearest camera: none is drawn past `FAR`."""
        nearest, distances = ops.knn(self.budget.cameras, seeds.positions, 1)
        excess = (1 - _MAX_START_DISTANCE / distances).clamp(min=0)
        positions = seeds.positions.lerp(self.budget.cameras[nearest[:, 0]], excess)
        return super().first(Seeds(positions, seeds.colors), generator)
