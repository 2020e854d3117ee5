"""A group of a scene's keys that a fit varies."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from renderkit.scene.module import RenderRequest

# By name, how far each knob is from where it began. The unit is a large change in the picture, such as a
# radian or the subject's size, so that one learning rate serves all.
Offsets = Mapping[str, Tensor]


class Knob(ABC):
    sizes: dict[str, int]
    """How many numbers each of its offsets has."""

    @abstractmethod
    def applied(self, shot: RenderRequest, offsets: Offsets) -> RenderRequest:
        """Differentiable in the offsets, which are float64. It does not wait for the device."""

    @abstractmethod
    def values(self, offsets: Offsets) -> dict[str, Any]:
        """The scene's keys that give the same, by dotted name."""
