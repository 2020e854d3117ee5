"""The base class of the 2D types, which lie in the image plane."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from renderkit.ops import Frame
from renderkit.primitives.base import Primitive, RenderSettings
from renderkit.primitives.schema2d import Object2DSpec


class _StraightThroughClamp(torch.autograd.Function):
    """Clamps to [0, 1]. A value outside keeps its gradient if a descent step would move it inwards.

    With a plain clamp, one step that overshoots can leave all of an object's alpha below 0, for good.
    """

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        ctx.save_for_backward(values)
        return values.clamp(0, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (values,) = ctx.saved_tensors
        return grad.masked_fill(torch.where(grad > 0, values < 0, values > 1), 0)


class Primitive2D(Primitive):
    """A 2D object, which is rendered with no camera and has a depth of zero."""

    spec: Object2DSpec

    @property
    def canvas(self) -> tuple[int, int]:
        """The canvas's (width, height): the spec's `size`, which a scene or a fit has filled in."""
        assert self.spec.size
        return self.spec.size

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, size={self.spec.size}"

    def render(self, settings: RenderSettings) -> Frame:
        image = self.render_image(settings)
        depth = image.new_zeros(image.shape[:2])
        if image.shape[2] in (1, 3):
            return Frame(image, torch.ones_like(depth), depth)
        alpha = image[..., -1]
        alpha = _StraightThroughClamp.apply(alpha) if settings.straight_through else alpha.clamp(0, 1)
        return Frame(image[..., :-1], alpha, depth)

    @abstractmethod
    def render_image(self, settings: RenderSettings) -> Tensor:
        """Renders `(H, W, C)`: grey or RGB, and then alpha unless the object is opaque."""
