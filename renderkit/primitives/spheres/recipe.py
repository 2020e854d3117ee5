"""How spheres are fitted to one picture: so softly that each pixel is a weighted mean of all that it hits."""

from collections.abc import Mapping
from typing import Any, ClassVar

from renderkit.primitives.blobs import Birth
from renderkit.primitives.card import DISTANCE
from renderkit.primitives.cloud.recipe import CloudRecipe

# The camera stands at least this many of the widest radii away.
_CLEARANCE = 20


class Recipe(CloudRecipe):
    FIRST = Birth(opacity=0.7, overlap=1.2, widest=5)
    LATER = Birth(opacity=0.6, overlap=1.0, widest=0.7)
    RATES: ClassVar[Mapping[str, float]] = {
        "positions": 0.04,
        "radii": 0.03,
        "opacities": 0.05,
        "colors": 0.007,
    }

    def settings(self) -> dict[str, Any]:
        return {"shading": "flat", "gamma": 0.05}

    def camera(self) -> dict[str, Any]:
        """The card lies halfway between `near` and `far`."""
        distance = max(DISTANCE, _CLEARANCE * self.widest(self.FIRST) * self.pixel)
        return super().camera() | {"position": [0, 0, distance], "near": distance / 100, "far": 2 * distance}
