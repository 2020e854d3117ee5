"""`image.background`."""

from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor

from renderkit.fitting.knobs.base import Knob, Offsets
from renderkit.primitives.goal import Goal
from renderkit.scene.module import RenderRequest

# In the target's peaks. The background then moves as fast as an object's colours.
_UNIT = 2.0


class Background(Knob):
    NAME: ClassVar[str] = "image.background"

    def __init__(self, start: list[float], goal: Goal) -> None:
        """A grey one takes on colour if the target has any."""
        self.start, self.unit = goal.values.new_tensor(start), _UNIT * goal.peak
        self.sizes = {self.NAME: goal.color_channels}

    def _color(self, offsets: Offsets) -> Tensor:
        return (self.start + self.unit * offsets[self.NAME]).float()

    def applied(self, shot: RenderRequest, offsets: Offsets) -> RenderRequest:
        return replace(shot, background=self._color(offsets))

    def values(self, offsets: Offsets) -> dict[str, Any]:
        return {self.NAME: self._color(offsets).tolist()}
