"""Compositing of several objects' frames: in order for 2D objects, and by depth for 3D ones."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from renderkit.ops import Frame, GeometryFrame
from renderkit.ops.capacity import may_synchronize
from renderkit.ops.frame import masked_mul
from renderkit.ops.gaussians3d import ProjectedGaussians
from renderkit.ops.medium import Medium
from renderkit.ops.planes import normalize
from renderkit.primitives.base import RenderSettings
from renderkit.primitives.base3d import InstanceBatch, PixelIndex, Primitive3D, Surface

_MIN_ALPHA = 1e-10
# A quarter of an 8-bit level.
_NEGLIGIBLE_ALPHA = 1e-3

# Renders all the volumes, in each pixel up to the given depth if there is one.
RenderVolumes = Callable[[Tensor | None], Frame]


def batch_objects(models: Iterable[Primitive3D]) -> list[InstanceBatch]:
    """Groups the objects by render call: one for each volume type, and each surface type and settings."""
    groups: dict[str, list[Primitive3D]] = {}
    for model in models:
        groups.setdefault(repr(model.batch_key()), []).append(model)
    return [InstanceBatch(members) for members in groups.values()]


def composite_over(layers: Iterable[Frame]) -> Frame:
    """Composites premultiplied layers with the over operator. The first is at the bottom."""
    return functools.reduce(_add_layer, layers)


def _add_layer(bottom: Frame, top: Frame) -> Frame:
    transmittance = 1 - top.alpha
    color = top.color + transmittance[..., None] * bottom.color
    return Frame(color, top.alpha + transmittance * bottom.alpha, top.depth)


def composite_by_depth(batches: Sequence[InstanceBatch], settings: RenderSettings) -> Frame:
    """Renders the batches and composites them by depth.

    A surface is first taken whole, at its expected depth. The pixels in which something else lies between its
    fragments are then composited again, fragment by fragment.
    """
    if len(batches) == 1:
        return batches[0].render(settings)
    volumes = [
        batch.largest.as_volume(*batch.to_local(settings)) for batch in batches if batch.largest.IS_VOLUME
    ]
    surfaces = [
        batch.largest.render_surface(*batch.to_local(settings))
        for batch in batches
        if not batch.largest.IS_VOLUME
    ]
    render_volumes = _volume_renderer(volumes) if volumes else None
    volume_frame = render_volumes(None) if render_volumes else None
    if volume_frame and not surfaces:
        return volume_frame
    if not may_synchronize():
        return _composite_layers([surface.layers(()) for surface in surfaces], render_volumes, volume_frame)

    frame = _composite_layers([[surface.frame] for surface in surfaces], render_volumes, volume_frame)
    pixels = _interleaved_pixels(surfaces, render_volumes)
    if not (pixels and len(pixels[0])):
        return frame

    def render_pixels(max_depth: Tensor | None) -> Frame:
        assert render_volumes and max_depth is not None
        depth_image = torch.zeros_like(frame.depth).index_put_(pixels, max_depth)
        return _select_pixels(render_volumes(depth_image), pixels)

    layers = [surface.layers(pixels) for surface in surfaces]
    exact = _composite_layers(
        layers,
        render_pixels if volume_frame else None,
        _select_pixels(volume_frame, pixels) if volume_frame else None,
    )
    return Frame(*(plane.index_put(pixels, values) for plane, values in zip(frame, exact, strict=True)))


def composite_geometry(batches: Sequence[InstanceBatch], settings: RenderSettings) -> GeometryFrame:
    """`composite_by_depth` with the surface, for which each batch is one layer at its own surface depth."""
    frames = [batch.render_geometry(settings) for batch in batches]
    if len(frames) == 1:
        return frames[0]
    layers = [
        [Frame(frame.alpha[..., None] * frame.normal, frame.alpha, frame.surface_depth)] for frame in frames
    ]
    normal, _, surface_depth = _composite_layers(layers, None, None)
    return GeometryFrame(*composite_by_depth(batches, settings), normalize(normal), surface_depth)


def _select_pixels(frame: Frame, pixels: PixelIndex) -> Frame:
    return Frame(*(plane[pixels] for plane in frame))


@torch.no_grad()
def _interleaved_pixels(
    surfaces: Sequence[Surface], render_volumes: RenderVolumes | None
) -> PixelIndex | None:
    """The pixels where something lies between a surface's first and last fragment.

    None if no surface can have several fragments in a pixel.
    """
    ranges = [surface.depth_range() for surface in surfaces]
    masks = []
    for surface, own_range in zip(surfaces, ranges, strict=True):
        if own_range is None:
            continue
        near, far = own_range
        if render_volumes:
            masks.append((render_volumes(far).alpha - render_volumes(near).alpha).abs() > _NEGLIGIBLE_ALPHA)
        for other, other_range in zip(surfaces, ranges, strict=True):
            if other is not surface:
                other_near, other_far = other_range or (other.frame.depth, other.frame.depth)
                masks.append((other_near <= far) & (near <= other_far) & (near < far))
    return functools.reduce(torch.logical_or, masks).nonzero(as_tuple=True) if masks else None


def _composite_layers(
    surfaces: Sequence[Sequence[Frame]], render_volumes: RenderVolumes | None, volume_frame: Frame | None
) -> Frame:
    """Composites the surfaces' layers by depth in each pixel, with the volumes in the gaps between them.

    Let F(d) be the volumes nearer than d. The slab between two layers adds F(d2) - F(d1), attenuated by the
    layers in front of it. Summed by parts, that is each layer seen through its own F(d), over the whole of
    the volumes, which is `volume_frame`.
    """
    total, transmittance = _FrameSum(), torch.ones_like(surfaces[0][0].alpha)
    for index, layers in enumerate(surfaces):
        own_transmittance = torch.ones_like(transmittance)
        attenuated = _attenuate_layers(layers, render_volumes) if render_volumes else layers
        for layer, attenuated_layer in zip(layers, attenuated, strict=True):
            weight = own_transmittance * _transmittance_to(layer, surfaces[:index], surfaces[index + 1 :])
            total.add(weight, attenuated_layer)
            own_transmittance = own_transmittance * (1 - layer.alpha)
        transmittance = transmittance * own_transmittance
    if volume_frame:
        total.add(transmittance, volume_frame)
    return total.frame()


class _FrameSum:
    """A weighted sum of frames, whose depth is their alpha-weighted mean."""

    def __init__(self) -> None:
        self._sums: Sequence[Tensor] = ()

    def add(self, weight: Tensor, frame: Frame) -> None:
        alpha = masked_mul(weight, frame.alpha)
        terms = masked_mul(weight[..., None], frame.color), alpha, masked_mul(alpha, frame.depth)
        self._sums = [*map(torch.add, self._sums, terms)] or terms

    def frame(self) -> Frame:
        color, alpha, depth = self._sums
        return Frame(color, alpha, depth / alpha.clamp(min=_MIN_ALPHA))


def _over(front: Frame, back: Frame) -> Frame:
    """The over operator, with the expected depth of the result."""
    total = _FrameSum()
    total.add(torch.ones_like(front.alpha), front)
    total.add(1 - front.alpha, back)
    return total.frame()


def _volume_renderer(volumes: Sequence[ProjectedGaussians | Medium]) -> RenderVolumes:
    """A renderer of a scene's Gaussians, its boxes, or both: interleaved if their depths may overlap."""
    splats = next((volume for volume in volumes if isinstance(volume, ProjectedGaussians)), None)
    medium = next((volume for volume in volumes if isinstance(volume, Medium)), None)
    if splats is None or medium is None:
        return volumes[0].rasterize if isinstance(volumes[0], ProjectedGaussians) else volumes[0].march
    splats_behind, splats_in_front = not (splats.geometry.numel() and len(medium.positions)), False
    if not splats_behind and may_synchronize():
        (splats_near, splats_far), (medium_near, medium_far) = splats.depth_range(), medium.depth_range()
        splats_behind, splats_in_front = torch.stack(
            [medium_far < splats_near, splats_far < medium_near]
        ).tolist()
    if splats_in_front:
        return lambda max_depth: _over(splats.rasterize(max_depth), medium.march(max_depth))
    return lambda max_depth: _over(
        medium.march(max_depth, None if splats_behind else splats), splats.rasterize(max_depth)
    )


def _attenuate_layers(layers: Sequence[Frame], render_volumes: RenderVolumes) -> Iterator[Frame]:
    """Each layer seen through the volumes in front of it, within the part of each pixel that it covers.

    The volumes are rendered again for a later layer only in the pixels where the difference is visible.
    """
    nearest = render_volumes(layers[0].depth.detach())
    yield _attenuate(nearest, layers[0])
    if len(layers) == 1:
        return
    with torch.no_grad():
        furthest = render_volumes(functools.reduce(torch.maximum, (layer.depth for layer in layers)))
        max_error = (furthest.alpha - nearest.alpha).abs() * (1 - layers[0].alpha)
    for layer in layers[1:]:
        front, visible = nearest, max_error * layer.alpha.detach() > _NEGLIGIBLE_ALPHA
        if not may_synchronize() or visible.any():
            exact = render_volumes(layer.depth.detach() * visible)
            masks = visible[..., None], visible, visible
            front = Frame(*map(torch.where, masks, exact, nearest))
        yield _attenuate(front, layer)
        max_error = max_error * (1 - layer.alpha.detach())


def _attenuate(front: Frame, surface: Frame) -> Frame:
    """The surface seen through `front`, within the part of each pixel that the surface covers."""
    transmittance = 1 - front.alpha
    color = masked_mul(surface.alpha[..., None], front.color)
    color = color + masked_mul(transmittance[..., None], surface.color)
    return Frame(color, surface.alpha, front.alpha * front.depth + masked_mul(transmittance, surface.depth))


def _transmittance_to(
    layer: Frame, earlier: Sequence[Sequence[Frame]], later: Sequence[Sequence[Frame]]
) -> Tensor:
    """The transmittance of other batches' layers in front of this one. The earlier batch wins a tie."""
    transmittance = torch.ones_like(layer.alpha)
    for others, is_nearer in ((earlier, torch.le), (later, torch.lt)):
        for other in itertools.chain(*others):
            transmittance = transmittance * (1 - other.alpha.where(is_nearer(other.depth, layer.depth), 0))
    return transmittance
