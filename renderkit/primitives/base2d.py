"""The base class of the 2D types, which lie in the image plane."""

import math
from abc import abstractmethod
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from renderkit.geometry.sim3 import Float64Array
from renderkit.geometry.tensor_math import device_constant, matmul_exact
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


def _constant(values: ArrayLike, like: Tensor) -> Tensor:
    """The values as a flat tensor that is cached on the device, as a CUDA graph cannot upload one."""
    return device_constant(np.array, tuple(np.ravel(values).tolist()), like.device, like.dtype)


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

    @property
    def ends_at_canvas(self) -> bool:
        """Whether it fills its canvas, and so is cut off at the edges once it has moved."""
        return True

    def transform_points(self, points: Tensor, *, inverse: bool = False) -> Tensor:
        """Points `(..., 2)` in the canvas's pixels under the object's transform, or under its inverse."""
        matrix = _constant(np.linalg.inv(self._matrix()) if inverse else self._matrix(), points).view(3, 3)
        return matmul_exact(points, matrix[:2, :2].T) + matrix[:2, 2]

    def _matrix(self) -> Float64Array:
        transform, center, matrix = self.spec.transform, np.divide(self.canvas, 2), np.eye(3)
        cos, sin = (function(math.radians(transform.rotate % 360)) for function in (math.cos, math.sin))
        matrix[:2, :2] = transform.scale * np.array([[cos, -sin], [sin, cos]])
        matrix[:2, 2] = center + transform.translate - matrix[:2, :2] @ center
        return matrix

    def _canvas_coverage(self, image: Tensor) -> Tensor:
        """`(H, W, 1)`: the fraction of each pixel that the transformed canvas covers."""
        pixel_size = np.divide(self.canvas, image.shape[1::-1])
        x, y = (
            (torch.arange(count, dtype=image.dtype, device=image.device) + 0.5) * size
            for count, size in zip(image.shape[1::-1], pixel_size.tolist(), strict=True)
        )
        centers = self.transform_points(torch.stack(torch.meshgrid(x, y, indexing="xy"), -1), inverse=True)
        to_canvas = np.linalg.inv(self._matrix())[:2, :2] * pixel_size
        footprint = _constant(np.linalg.norm(to_canvas, axis=1), image)
        past_start, past_end = (
            ((centers - edge) / footprint + 0.5).clamp(0, 1) for edge in (0, _constant(self.canvas, image))
        )
        coverage: Tensor = (past_start - past_end).prod(-1, keepdim=True)
        return coverage

    def render(self, settings: RenderSettings) -> Frame:
        frame = self._to_frame(image := self.render_image(settings), settings)
        if self.spec.transform.is_identity or not self.ends_at_canvas:
            return frame
        coverage = self._canvas_coverage(image)
        return Frame(frame.color * coverage, frame.alpha * coverage[..., 0], frame.depth)

    def _to_frame(self, image: Tensor, settings: RenderSettings) -> Frame:
        depth = image.new_zeros(image.shape[:2])
        if image.shape[2] in (1, 3):
            return Frame(image, torch.ones_like(depth), depth)
        alpha = image[..., -1]
        alpha = _StraightThroughClamp.apply(alpha) if settings.straight_through else alpha.clamp(0, 1)
        return Frame(image[..., :-1], alpha, depth)

    @abstractmethod
    def render_image(self, settings: RenderSettings) -> Tensor:
        """Renders `(H, W, C)`: grey or RGB, and then alpha unless the object is opaque."""
