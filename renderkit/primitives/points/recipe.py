"""How points are fitted to one picture."""

from collections.abc import Mapping
from typing import Any, ClassVar

from renderkit.primitives.blobs import Birth
from renderkit.primitives.cloud.recipe import CloudRecipe


class Recipe(CloudRecipe):
    FIRST = Birth(opacity=0.9, overlap=1.2, widest=5)
    LATER = Birth(opacity=0.2, overlap=1.0, widest=0.7)
    RATES: ClassVar[Mapping[str, float]] = {
        "positions": 0.04,
        "radii": 0.03,
        "opacities": 0.15,
        "colors": 0.007,
    }

    def settings(self) -> dict[str, Any]:
        """The cut has no gradient, and would drop the first generation wherever later ones crowd."""
        return {"points_per_pixel": 16}
