"""`SceneParam`: keys of a scene that are optimised, other than its objects' arrays."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from renderkit.scene.module import RenderRequest

# By name, how far each is from where it began, in float64. The unit is a large change in the image, such as a
# radian or the subject's size, so that one learning rate serves all.
Deltas = Mapping[str, Tensor]


class SceneParam(ABC):
    """Some of a scene's keys, as a function of deltas that start at zero."""

    sizes: dict[str, int]
    """How many numbers each of its deltas has."""

    @abstractmethod
    def apply(self, request: RenderRequest, deltas: Deltas) -> RenderRequest:
        """The request with these keys changed. It is differentiable, and does not wait for the device."""

    @abstractmethod
    def values(self, deltas: Deltas) -> dict[str, Any]:
        """The scene's keys that give the same image, by dotted name."""
