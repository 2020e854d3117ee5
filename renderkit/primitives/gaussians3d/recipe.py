"""How 3D Gaussians are fitted to one picture."""

import math
from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

from renderkit.primitives.base import Tensors
from renderkit.primitives.blobs import Birth, BlobRecipe, evenly_spread

# Its multiples spread evenly, and independently of the depths.
_TURN_STRIDE = math.sqrt(2) - 1


class Recipe(BlobRecipe):
    # Sizes are sigmas. Wider ones would show their order more, seen at a slant.
    FIRST = Birth(opacity=0.9, overlap=0.45, widest=1.5)
    LATER = Birth(opacity=0.2, overlap=0.45, widest=0.25)
    SIZES = "scales"
    # So many small Gaussians bear faster changes of shape and opacity than a scene's do.
    RATES: ClassVar[Mapping[str, float]] = {"means": 0.1, "scales": 0.06, "opacities": 0.15, "colors": 0.007}

    def shapes(self, places: Tensor, sizes: Tensor) -> Tensors:
        """Discs, whose axes point every way so that each can stretch along some edge."""
        angles, zero = math.pi * evenly_spread(sizes, _TURN_STRIDE), torch.zeros_like(sizes)
        return {
            "means": places * self.pixel,
            "quats": torch.stack([angles.cos(), zero, zero, angles.sin()], 1),
            "scales": torch.stack([sizes, sizes, sizes.clamp(max=0.5)], 1) * self.pixel,
        }
