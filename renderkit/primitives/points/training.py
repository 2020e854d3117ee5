"""How points are trained on a capture: much as round Gaussians would be.

The cut at `points_per_pixel` has no gradient, so a pixel must be covered before it. Hence the price on radii,
heirs that cover no more than their donor, and no place for faint points.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

from renderkit.primitives.cloud.training import CloudTraining
from renderkit.primitives.training import MOST_OPAQUE, Pace


class Training(CloudTraining):
    COUNT_SHARE = 0.5
    FIRST_RADIUS, FIRST_WIDEST = 1.5, 0.1
    FIRST_OPACITY, LEAST_OPACITY = 0.6, 0.15
    SHRINKING = 0.5
    PACES: ClassVar[Mapping[str, Pace]] = {
        "positions": Pace(8e-4, fall=0.02),
        "radii": Pace(1e-2, fall=0.3, limits=(1e-5, 10), penalty=0.3),
        "colors": Pace(4e-3, fall=0.3, limits=(0, 1)),
        "opacities": Pace(5e-2, fall=0.3, limits=(1e-6, MOST_OPAQUE), penalty=0.002),
    }

    def settings(self) -> dict[str, Any]:
        return {"points_per_pixel": 32}
