"""How a type in space is fitted to one picture: as a thin card that faces an orthographic camera.

One view says nothing of depth. So the items stay in the order in which they were born: each generation in
front of the last, where the error is.
"""

from functools import cached_property
from typing import Any, ClassVar

from torch import Tensor

from renderkit.primitives.placement import Placer
from renderkit.primitives.recipe import BaseRecipe

# In world units: the card's height, and the camera's distance.
HEIGHT, DISTANCE = 2.0, 2.0


class CardRecipe(BaseRecipe):
    OWN_KEYS: ClassVar[tuple[str, ...]] = ("up", "transform")

    @property
    def pixel(self) -> float:
        """In world units."""
        return HEIGHT / self.goal.size[1]

    def camera(self) -> dict[str, Any]:
        return {"model": "ortho", "position": [0, 0, DISTANCE], "look_at": [0, 0, 0], "height": HEIGHT}

    def pick(self, density: Tensor, count: int, stage: int) -> tuple[Tensor, Tensor]:
        """The flat indices of a generation's pixels, and the picks to a pixel at each."""
        return self._placer.pick_for(self.goal, density, count, self.seed, stage)

    @cached_property
    def _placer(self) -> Placer:
        return Placer(*self.goal.size, self.goal.values.device)
