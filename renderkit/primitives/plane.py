"""What the models of all types in the picture's plane share."""

from abc import abstractmethod

import torch
from torch import Tensor

from renderkit.ops import Frame
from renderkit.primitives.base import Primitive, View
from renderkit.primitives.plane_schema import PlaneSpec


class PlanePrimitive(Primitive):
    spec: PlaneSpec

    @property
    def canvas(self) -> tuple[int, int]:
        """The block's `size`, which a scene or a recipe has filled in."""
        assert self.spec.size
        return self.spec.size

    def render(self, view: View) -> Frame:
        picture = self.draw(view)
        depth = picture.new_zeros(picture.shape[:2])
        if picture.shape[2] in (1, 3):
            return Frame(picture, torch.ones_like(depth), depth)
        return Frame(picture[..., :-1], picture[..., -1].clamp(0, 1), depth)

    @abstractmethod
    def draw(self, view: View) -> Tensor:
        """`(H, W, C)`: grey or RGB, and then alpha unless it is opaque."""
