"""Putting objects' pictures together into one."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from renderkit.ops import Frame
from renderkit.primitives.base import View
from renderkit.primitives.spatial import Batch, SpatialPrimitive

_LEAST_ALPHA = 1e-10


def batches(models: Iterable[SpatialPrimitive]) -> list[Batch]:
    """One for each type and its settings."""
    alike: dict[str, list[SpatialPrimitive]] = {}
    for model in models:
        alike.setdefault(repr(model.draw_key()), []).append(model)
    return [Batch(members) for members in alike.values()]


def in_order(layers: Iterable[Frame]) -> Frame:
    """The first is at the bottom."""
    return functools.reduce(_under, layers)


def _under(bottom: Frame, top: Frame) -> Frame:
    through = 1 - top.alpha
    return Frame(top.color + through[..., None] * bottom.color, top.alpha + through * bottom.alpha, top.depth)


def in_space(batches: Sequence[Batch], view: View) -> Frame:
    """Surfaces are layers, ordered in each pixel by depth, and the volumes fill the gaps between them.

    Let F(d) be the volumes nearer than d. The slab between two surfaces adds F(d2) - F(d1), dimmed by the
    surfaces in front of it. Summed by parts, that is each surface seen through its own F(d), over the whole
    of the volumes.
    """
    volumes = [batch for batch in batches if batch.largest.IS_VOLUME]
    surfaces = [batch.render(view) for batch in batches if not batch.largest.IS_VOLUME]

    def nearer_than(limit: Tensor | None) -> Frame:
        return _by_depth([batch.render(replace(view, limit=limit)) for batch in volumes])

    if not volumes:
        return _by_depth(surfaces)
    whole = nearer_than(None)
    if not surfaces:
        return whole
    depths = [surface.depth.detach() for surface in surfaces]
    veiled = [_veiled(surface, nearer_than(depth)) for surface, depth in zip(surfaces, depths, strict=True)]
    return _stacked([*veiled, whole], [*depths, torch.full_like(whole.depth, torch.inf)])


def _veiled(surface: Frame, veil: Frame) -> Frame:
    """The part of each pixel that the surface covers, with the volumes that are in front of it."""
    through = 1 - veil.alpha
    color = surface.alpha[..., None] * veil.color + through[..., None] * surface.color
    return Frame(color, surface.alpha, veil.alpha * veil.depth + through * surface.depth)


def _by_depth(layers: Sequence[Frame]) -> Frame:
    return layers[0] if len(layers) == 1 else _stacked(layers, [layer.depth for layer in layers])


def _stacked(layers: Sequence[Frame], ranks: Sequence[Tensor]) -> Frame:
    """In each pixel, the layer with the least rank is on top; in a tie, the first."""
    color = alpha = depth = layers[0].alpha.new_zeros(())
    for index, (layer, rank) in enumerate(zip(layers, ranks, strict=True)):
        through = torch.ones_like(layer.alpha)
        for other_index, (other, other_rank) in enumerate(zip(layers, ranks, strict=True)):
            if other_index != index:
                in_front = other_rank <= rank if other_index < index else other_rank < rank
                through = through * (1 - other.alpha * in_front)
        color = color + through[..., None] * layer.color
        alpha = alpha + through * layer.alpha
        depth = depth + through * layer.alpha * layer.depth
    return Frame(color, alpha, depth / alpha.clamp(min=_LEAST_ALPHA))
