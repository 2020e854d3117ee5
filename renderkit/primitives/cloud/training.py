"""What the training of spheres and of points shares: faint items go, and strained ones split."""

from typing import ClassVar

import torch
from torch import Tensor

from renderkit import ops
from renderkit.primitives.base import Tensors
from renderkit.primitives.cloud.model import CloudPrimitive
from renderkit.primitives.cloud.recipe import CloudRecipe
from renderkit.primitives.training import BaseTraining, Rows, Seeds, draw_donors

# Heirs are strewn about their donor with this standard deviation, in its radii.
_SCATTER = 0.2


class CloudTraining(BaseTraining):
    OWN_KEYS = CloudRecipe.OWN_KEYS
    STEPS_SHARE = 0.5
    FIRST_SHARE = 0.2
    FIRST_OPACITY: ClassVar[float]
    FIRST_RADIUS: ClassVar[float]
    """Over the seeds' spacing."""
    FIRST_WIDEST: ClassVar[float]
    """Over the distance to the nearest camera. A stray seed would otherwise veil that photo for good."""
    LEAST_OPACITY: ClassVar[float]
    """Of an item that stays."""
    SHRINKING: ClassVar[float]
    """Heirs' radii fall by this power of their number."""

    model: CloudPrimitive

    def first(self, seeds: Seeds, generator: torch.Generator) -> Tensors:
        clearances = ops.knn(self.budget.cameras, seeds.positions, 1)[1][:, 0]
        radii = torch.minimum(self.FIRST_RADIUS * seeds.spacings(), self.FIRST_WIDEST * clearances)
        return {
            "positions": seeds.positions,
            "radii": radii,
            "colors": seeds.colors,
            "opacities": torch.full_like(radii, self.FIRST_OPACITY),
        }

    def grow(self, count: int, strains: Tensor, generator: torch.Generator) -> Rows:
        model = self.model
        weights = strains * model.radii * model.opacities
        kept, split, heirs = draw_donors(weights, model.opacities > self.LEAST_OPACITY, count, generator)
        added = {name: array[split] for name, array in model.arrays().items()}
        offsets = torch.empty_like(added["positions"]).normal_(std=_SCATTER, generator=generator)
        added["positions"] += offsets * added["radii"][:, None]
        added["radii"] *= heirs**-self.SHRINKING
        return Rows(kept, added)
