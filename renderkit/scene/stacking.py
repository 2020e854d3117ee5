"""Putting objects' pictures together into one."""

import functools
from collections.abc import Iterable, Sequence

import torch

from renderkit.ops import Frame
from renderkit.primitives.spatial import Batch, SpatialPrimitive

_LEAST_ALPHA = 1e-10


def batches(models: Iterable[SpatialPrimitive]) -> list[Batch]:
    """One for each type and its settings."""
    alike: dict[str, list[SpatialPrimitive]] = {}
    for model in models:
        alike.setdefault(repr(model.spec.draw_settings()), []).append(model)
    return [Batch(members) for members in alike.values()]


def in_order(layers: Iterable[Frame]) -> Frame:
    """The first is at the bottom."""
    return functools.reduce(_under, layers)


def _under(bottom: Frame, top: Frame) -> Frame:
    through = 1 - top.alpha
    return Frame(top.color + through[..., None] * bottom.color, top.alpha + through * bottom.alpha, top.depth)


def by_depth(layers: Sequence[Frame]) -> Frame:
    """In each pixel, the layer with the least expected depth is on top; in a tie, the first."""
    if len(layers) == 1:
        return layers[0]
    color = alpha = depth = layers[0].alpha.new_zeros(())
    for index, layer in enumerate(layers):
        through = torch.ones_like(layer.alpha)
        for other_index, other in enumerate(layers):
            if other_index != index:
                in_front = other.depth <= layer.depth if other_index < index else other.depth < layer.depth
                through = through * (1 - other.alpha * in_front)
        color = color + through[..., None] * layer.color
        alpha = alpha + through * layer.alpha
        depth = depth + through * layer.alpha * layer.depth
    return Frame(color, alpha, depth / alpha.clamp(min=_LEAST_ALPHA))
