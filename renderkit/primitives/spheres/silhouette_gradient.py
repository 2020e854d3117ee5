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
_PIXEL_PAIRS = (
    ((_ALL, _BEFORE), (_ALL, _AFTER), 0, 1),
    ((_ALL, _AFTER), (_ALL, _BEFORE), 0, -1),
    ((_BEFORE, _ALL), (_AFTER, _ALL), 1, 1),
    ((_AFTER, _ALL), (_BEFORE, _ALL), 1, -1),
)


def attach_silhouette_gradient(frame: Frame, offsets: Tensor, radii: Tensor, pixel_size: Tensor) -> Frame:
    """Returns the same frame, with silhouette gradients attached for the backward pass.

    `offsets` go from the centre of each pixel's sphere to its ray, and `pixel_size` is measured there.
    """
    distance = offsets.norm(dim=-1, keepdim=True)
    inside = ((radii - distance) / pixel_size.detach().clamp(min=_TINY))[..., 0]
    outward = offsets.detach()[..., :2] / distance.detach().clamp(min=_TINY)
    image = torch.cat([frame.color, frame.alpha[..., None]], -1)
    image = _SilhouetteGradient.apply(image, inside, outward, frame.depth.detach())
    return Frame(image[..., :-1], image[..., -1], frame.depth)


class _SilhouetteGradient(torch.autograd.Function):
    """The identity on the image, whose backward pass also gives a gradient to `inside`.

    `inside` is each pixel's signed distance within its sphere's silhouette, in pixels.
    """

    @staticmethod
    def forward(ctx: Any, image: Tensor, inside: Tensor, outward: Tensor, depth: Tensor) -> Tensor:
        ctx.save_for_backward(image, inside, outward, depth)
        return image.view_as(image)

    @staticmethod
    def backward(ctx: Any, grad_image: Tensor) -> tuple[Tensor, Tensor, None, None]:
        image, inside, outward, depth = ctx.saved_tensors
        depth = depth.where(image[..., -1] > 0, torch.inf)
        grad_inside = torch.zeros_like(inside)
        for inner, outer, axis, sign in _PIXEL_PAIRS:
            # A slanted edge is crossed along both axes, and these weights divide its length between them.
            normal_component = sign * outward[inner][..., axis]
            crossed = (inside[inner].clamp(min=0) < normal_component) & (depth[inner] < depth[outer])
            change = ((image[inner] - image[outer]) * (grad_image[inner] + grad_image[outer])).sum(-1) / 2
            grad_inside[inner] += torch.where(crossed, normal_component * change, 0)
        return grad_image, grad_inside, None, None
