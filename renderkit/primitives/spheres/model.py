"""The `nn.Module` of spheres, with their deferred Lambertian shading."""

import functools
import math
import warnings
from collections.abc import Sequence
from typing import ClassVar, Self

import torch
from torch import Tensor

from renderkit import ops
from renderkit.geometry.camera_rays import (
    camera_scale,
    focal_length,
    pixel_footprints,
    pixel_rays,
    world_to_camera,
)
from renderkit.geometry.tensor_math import dot
from renderkit.ops.frame import weighted
from renderkit.ops.spheres import BACKGROUND_DEPTH, GAMMA, draw
from renderkit.primitives.base import Tensors, View
from renderkit.primitives.cloud.lighting import lit, towards_light
from renderkit.primitives.cloud.model import CloudPrimitive
from renderkit.primitives.fields import ObjectSpec
from renderkit.primitives.spatial import Part, joined
from renderkit.primitives.spheres.outlines import with_outline_gradient
from renderkit.primitives.spheres.schema import Spec

# Stands for the radius in an empty pixel.
_TINY = 1e-30
# The minimum cosine between a normal and the ray. At 0 the normal's gradient would be infinite.
_GRAZING = 0.01
# From this `gamma` on, a pixel mixes too many spheres for a silhouette to be found in it.
_SOFT = 0.05
# Ratios of far to near: the most for a last pass, and that between the far planes of earlier ones. Solid
# spheres blend over `gamma * far`, and `near` is usually 1% of the scene's bounding radius.
_MAX_RANGE_RATIO, _PASS_RATIO = 3e4, 1e3


class Model(CloudPrimitive):
    """Spheres, which are solid at a small `gamma` and blend softly at a larger one."""

    NEEDS_BLEND_RANGE: ClassVar[bool] = True
    RADIUS_PER_SPACING: ClassVar[float] = 0.7

    spec: Spec

    @classmethod
    def completed(cls, spec: ObjectSpec, arrays: Tensors) -> Self:
        if "gamma" not in spec.model_fields_set and (arrays["opacities"] < 1).any():
            warnings.warn(
                "spheres are solid at the default `gamma`, and opacities under 1 only change which is in "
                "front; to see through them, give a `gamma` such as 0.3",
                stacklevel=2,
            )
        return super().completed(spec, arrays)

    def draw(self, parts: Sequence[Part], view: View) -> ops.Frame:
        camera, spec = view.camera, self.spec
        assert camera
        positions, radii, features, opacities = joined([part.arrays for part in parts], spec.ARRAYS)
        if self.in_pixels:
            radii = radii * (view.zoom * pixel_footprints(positions, camera, view.near))
        solid, outlines = spec.gamma <= GAMMA, view.outlines and spec.gamma < _SOFT
        outlines &= any(tensor.requires_grad for tensor in (positions, radii, camera.viewmat, camera.K))
        if spec.shading == "lambert" or outlines:
            features = _side_by_side(features, _geometry_features(positions, radii, camera, solid))
        arrays = positions, radii, features, opacities, None
        passes = (
            ops.Frame(
                *draw(arrays, camera, spec.gamma, view.near, far, BACKGROUND_DEPTH, true_outlines=solid)[:3]
            )
            for far in _far_planes(view, solid)
        )
        frame = functools.reduce(_over, passes)
        if spec.shading == "flat" and not outlines:
            return frame
        colors, centres, radii = frame.color.tensor_split([-4, -1], -1)
        across, pixel, directions = _passing(centres, frame.alpha[..., None], camera)
        if spec.shading == "lambert":
            normals = _normals(across, torch.maximum(radii, pixel), directions)
            colors = lit(
                colors, dot(normals, towards_light(spec.light, view)[..., None, None, :]), spec.light
            )
        frame = frame._replace(color=colors)
        return with_outline_gradient(frame, across, radii, pixel) if outlines else frame

    def why_idle(self, key: str) -> str | None:
        solid = key == "opacities" and self.spec.gamma < _SOFT
        return "the spheres are solid; to see through them, give a `gamma` such as 0.3" if solid else None


def _far_planes(view: View, solid: bool) -> list[float]:
    """The far plane of each render pass, the nearest first.

    In a single pass, a distant outlier would stretch the depth range until solid spheres blended.
    """
    planes, far = [], view.near
    while solid and math.isinf(view.far) and 0 < _MAX_RANGE_RATIO * far < view.blend_range:
        far *= _PASS_RATIO
        planes.append(far)
    return [*planes, view.blend_range]


def _over(front: ops.Frame, back: ops.Frame) -> ops.Frame:
    """Composites `front` over `back`. The depth is their weighted mean."""
    transmittance = 1 - front.alpha
    behind = weighted(transmittance, back.alpha)
    color, alpha = front.color + weighted(transmittance[..., None], back.color), front.alpha + behind
    depth = weighted(front.alpha, front.depth) + weighted(behind, back.depth)
    return ops.Frame(color, alpha, depth / alpha.where(alpha > 0, 1))


def _geometry_features(positions: Tensor, radii: Tensor, camera: ops.Camera, solid: bool) -> Tensor:
    """`([B,] N, 4)`: camera-space centres and radii, blended as a G-buffer for deferred shading.

    In perspective, shading is the same at any scale about the camera. So a vast solid sphere is scaled down
    until its radius is its distance, or its slight weight in a pixel would outweigh a sphere that touches it.
    """
    centres, radii = world_to_camera(positions, camera.viewmat), (radii * camera_scale(camera))[..., None]
    features = _side_by_side(centres, radii)
    if not solid or camera.model == "ortho":
        return features
    distance_in_radii: Tensor = centres.detach().norm(dim=-1, keepdim=True) / radii.detach() - 1
    return features * distance_in_radii.nan_to_num(1).clamp(0, 1)


def _side_by_side(*arrays: Tensor) -> Tensor:
    """Concatenates along the last axis, broadcasting any batch axis."""
    rows = max((array.shape[:-1] for array in arrays), key=len)
    return torch.cat([array.expand(*rows, -1) for array in arrays], -1)


def _passing(centres: Tensor, alpha: Tensor, camera: ops.Camera) -> tuple[Tensor, Tensor, Tensor]:
    """Per pixel: the offset from its sphere's centre to its ray, a pixel's size there, and the direction.

    `centers` are the blended ones, in camera space. They and the lengths are premultiplied by alpha.
    """
    origins, directions = pixel_rays(camera)
    centres = centres - alpha * origins
    along = dot(centres, directions)
    pixel = (alpha if camera.model == "ortho" else along) / focal_length(camera)[..., None, None]
    return along * directions - centres, pixel, directions


def _normals(across: Tensor, radii: Tensor, directions: Tensor) -> Tensor:
    """The normal where each ray hits its sphere.

    The depth output would give the same point, but not at a fisheye's rim. A sphere smaller than a pixel is
    rendered on pixels whose rays miss it, so `radii` are at least a pixel.
    """
    across = (across / radii.clamp(min=_TINY)).clamp(-1, 1)
    return across - directions * (1 - dot(across, across)).clamp(min=_GRAZING**2).sqrt()
