"""The base class of the 2D types, which lie in the image plane."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from renderkit.ops import Frame
from renderkit.primitives.base import Primitive, View
from renderkit.primitives.plane_schema import PlaneSpec


class _StraightThroughClamp(torch.autograd.Function):
    """Clamps to [0, 1]. A value outside keeps its gradient if a descent step would move it inwards.

    With a plain clamp, one step that overshoots can leave all of an object's alpha below 0, for good.
    """

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        ctx.save_for_backward(values)
        return values.clamp(0, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (values,) = ctx.saved_tensors
        return gradient.masked_fill(torch.where(gradient > 0, values < 0, values > 1), 0)


class PlanePrimitive(Primitive):
    """A 2D object, which is rendered with no camera and has a depth of zero."""

    spec: PlaneSpec

    @property
    def canvas(self) -> tuple[int, int]:
        """The canvas's (width, height): the spec's `size`, which a scene or a recipe has filled in."""
        assert self.spec.size
        return self.spec.size

    def render(self, view: View) -> Frame:
        picture = self.draw(view)
        depth = picture.new_zeros(picture.shape[:2])
        if picture.shape[2] in (1, 3):
            return Frame(picture, torch.ones_like(depth), depth)
        alpha = picture[..., -1]
        alpha = _StraightThroughClamp.apply(alpha) if view.straight_through else alpha.clamp(0, 1)
        return Frame(picture[..., :-1], alpha, depth)

    @abstractmethod
    def draw(self, view: View) -> Tensor:
        """Renders `(H, W, C)`: grey or RGB, and then alpha unless the object is opaque."""
