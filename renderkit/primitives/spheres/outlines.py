"""Silhouette (edge) gradients for solid spheres, where the image is discontinuous and so has none.

Between two neighbouring pixels, a silhouette that advances by a fraction of a pixel changes that fraction
from the outer colour to the inner one. The loss's gradient there is taken as the mean of the two pixels'.
"""

from typing import Any

import torch
from torch import Tensor

from renderkit.ops import Frame

_TINY = 1e-30
_BEFORE, _AFTER, _ALL = slice(None, -1), slice(1, None), slice(None)
# The inner pixel, the outer one, and the image axis and the sign of the step between them.
_PAIRS = (
    ((_ALL, _BEFORE), (_ALL, _AFTER), 0, 1),
    ((_ALL, _AFTER), (_ALL, _BEFORE), 0, -1),
    ((_BEFORE, _ALL), (_AFTER, _ALL), 1, 1),
    ((_AFTER, _ALL), (_BEFORE, _ALL), 1, -1),
)


def with_outline_gradient(frame: Frame, across: Tensor, radii: Tensor, pixel: Tensor) -> Frame:
    """Returns the same frame, with silhouette gradients attached for the backward pass.

    `offsets` go from the centre of each pixel's sphere to its ray, and `pixel_size` is measured there.
    """
    distance = across.norm(dim=-1, keepdim=True)
    inside = ((radii - distance) / pixel.detach().clamp(min=_TINY))[..., 0]
    outward = across.detach()[..., :2] / distance.detach().clamp(min=_TINY)
    layer = torch.cat([frame.color, frame.alpha[..., None]], -1)
    layer = _Outlines.apply(layer, inside, outward, frame.depth.detach())
    return Frame(layer[..., :-1], layer[..., -1], frame.depth)


class _Outlines(torch.autograd.Function):
    """The identity on the image, whose backward pass also gives a gradient to `inside`.

    `inside` is each pixel's signed distance within its sphere's silhouette, in pixels.
    """

    @staticmethod
    def forward(ctx: Any, layer: Tensor, inside: Tensor, outward: Tensor, depth: Tensor) -> Tensor:
        ctx.save_for_backward(layer, inside, outward, depth)
        return layer.view_as(layer)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        layer, inside, outward, depth = ctx.saved_tensors
        depth = depth.where(layer[..., -1] > 0, torch.inf)
        pull = torch.zeros_like(inside)
        for inner, outer, axis, sign in _PAIRS:
            # A slanted edge is crossed along both axes, and these weights divide its length between them.
            slant = sign * outward[inner][..., axis]
            crossed = (inside[inner].clamp(min=0) < slant) & (depth[inner] < depth[outer])
            change = ((layer[inner] - layer[outer]) * (gradient[inner] + gradient[outer])).sum(-1) / 2
            pull[inner] += torch.where(crossed, slant * change, 0)
        return gradient, pull, None, None
