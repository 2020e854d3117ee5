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
from renderkit.ops.frame import masked_mul
from renderkit.ops.planes import append_channels, normalize
from renderkit.ops.spheres import DEFAULT_BACKGROUND_DEPTH, DEFAULT_GAMMA, render_spheres
from renderkit.primitives.base import RenderSettings, Tensors
from renderkit.primitives.base3d import Instance, concat_arrays
from renderkit.primitives.cloud.lighting import light_direction, shade_lambert
from renderkit.primitives.cloud.model import CloudPrimitive
from renderkit.primitives.fields import ObjectSpec
from renderkit.primitives.spheres.schema import SpheresSpec
from renderkit.primitives.spheres.silhouette_gradient import attach_silhouette_gradient

# Stands for the radius in an empty pixel.
_TINY = 1e-30
# The minimum cosine between a normal and the ray. At 0 the normal's gradient would be infinite.
_MIN_COSINE = 0.01
# From this `gamma` on, a pixel mixes too many spheres for a silhouette to be found in it.
_SOFT_GAMMA = 0.05
# The maximum ratio of a pass's far plane to the one before it (or to `near`), and the ratio that an extra
# pass gets. Solid spheres blend over `gamma * far`, and `near` is usually 1% of the scene's bounding radius.
_MAX_RANGE_RATIO, _PASS_RATIO = 3e4, 1e3


class Spheres(CloudPrimitive):
    """Spheres, which are solid at a small `gamma` and blend softly at a larger one."""

    NEEDS_BLEND_RANGE: ClassVar[bool] = True
    RADIUS_PER_SPACING: ClassVar[float] = 0.7

    spec: SpheresSpec

    @classmethod
    def from_arrays(cls, spec: ObjectSpec, arrays: Tensors) -> Self:
        opacities = torch.cat([arrays["opacities"], *map(torch.tensor, spec.animated_values("opacities"))])
        if not ("gamma" in spec.model_fields_set or spec.animated_values("gamma")) and (opacities < 1).any():
            warnings.warn(
                "spheres are solid at the default `gamma`, and opacities under 1 only change which is in "
                "front; to see through them, give a `gamma` such as 0.3",
                stacklevel=2,
            )
        return super().from_arrays(spec, arrays)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, gamma={self.spec.gamma:g}"

    def render_instances(self, instances: Sequence[Instance], settings: RenderSettings) -> ops.Frame:
        return self._render(instances, settings, with_normals=self.spec.shading == "lambert")[0]

    def render_geometry(self, instances: Sequence[Instance], settings: RenderSettings) -> ops.GeometryFrame:
        frame, normals = self._render(instances, settings, with_normals=True)
        assert normals is not None
        return ops.GeometryFrame(*frame, normalize(normals) * (frame.alpha[..., None] > 0), frame.depth)

    def _render(
        self, instances: Sequence[Instance], settings: RenderSettings, *, with_normals: bool
    ) -> tuple[ops.Frame, Tensor | None]:
        """The frame, and the camera-space normals if they are asked for."""
        camera, spec = settings.camera, self.spec
        assert camera
        positions, radii, features, opacities = concat_arrays(
            [instance.arrays for instance in instances], spec.ARRAYS
        )
        if self.in_pixels:
            radii = radii * (settings.resolution_scale * pixel_footprints(positions, camera, settings.near))
        solid, silhouettes = (
            spec.gamma <= DEFAULT_GAMMA,
            settings.silhouette_gradients and spec.gamma < _SOFT_GAMMA,
        )
        silhouettes &= any(tensor.requires_grad for tensor in (positions, radii, camera.viewmat, camera.K))
        if with_normals or silhouettes:
            features = append_channels(features, _geometry_features(positions, radii, camera, solid))
        arrays = positions, radii, features, opacities, None
        passes = (
            render_spheres(
                arrays,
                camera,
                spec.gamma,
                settings.near,
                far,
                DEFAULT_BACKGROUND_DEPTH,
                exact_silhouettes=solid,
            )
            for far in _far_planes(settings, solid)
        )
        frame = functools.reduce(_composite_over, (ops.Frame(*outputs[:3]) for outputs in passes))
        if not (with_normals or silhouettes):
            return frame, None
        colors, centers, radii = frame.color.tensor_split([-4, -1], -1)
        offsets, pixel_size, directions = _ray_offsets(centers, frame.alpha[..., None], camera)
        normals = (
            _hit_normals(offsets, torch.maximum(radii, pixel_size), directions) if with_normals else None
        )
        if normals is not None and spec.shading == "lambert":
            colors = shade_lambert(
                colors, dot(normals, light_direction(spec.light, settings)[..., None, None, :]), spec.light
            )
        frame = frame._replace(color=colors)
        return attach_silhouette_gradient(
            frame, offsets, radii, pixel_size
        ) if silhouettes else frame, normals

    def explain_zero_grad(self, key: str) -> str | None:
        solid = key == "opacities" and self.spec.gamma < _SOFT_GAMMA
        return "the spheres are solid; to see through them, give a `gamma` such as 0.3" if solid else None


def _far_planes(settings: RenderSettings, solid: bool) -> list[float]:
    """The far plane of each render pass, the nearest first.

    In a single pass, a distant outlier would stretch the depth range until solid spheres blended.
    """
    planes, far = [], settings.near
    while solid and math.isinf(settings.far) and 0 < _MAX_RANGE_RATIO * far < settings.blend_range:
        far *= _PASS_RATIO
        planes.append(far)
    return [*planes, settings.blend_range]


def _composite_over(front: ops.Frame, back: ops.Frame) -> ops.Frame:
    """Composites `front` over `back`. The depth is their weighted mean."""
    transmittance = 1 - front.alpha
    behind = masked_mul(transmittance, back.alpha)
    color, alpha = front.color + masked_mul(transmittance[..., None], back.color), front.alpha + behind
    depth = masked_mul(front.alpha, front.depth) + masked_mul(behind, back.depth)
    return ops.Frame(color, alpha, depth / alpha.where(alpha > 0, 1))


def _geometry_features(positions: Tensor, radii: Tensor, camera: ops.Camera, solid: bool) -> Tensor:
    """`([B,] N, 4)`: camera-space centres and radii, blended as a G-buffer for deferred shading.

    In perspective, shading is the same at any scale about the camera. So a vast solid sphere is scaled down
    until its radius is its distance, or its slight weight in a pixel would outweigh a sphere that touches it.
    """
    centers, radii = world_to_camera(positions, camera.viewmat), (radii * camera_scale(camera))[..., None]
    features = append_channels(centers, radii)
    if not solid or camera.model == "ortho":
        return features
    distance_in_radii: Tensor = centers.detach().norm(dim=-1, keepdim=True) / radii.detach() - 1
    return features * distance_in_radii.nan_to_num(1).clamp(0, 1)


def _ray_offsets(centers: Tensor, alpha: Tensor, camera: ops.Camera) -> tuple[Tensor, Tensor, Tensor]:
    """Per pixel: the offset from its sphere's centre to its ray, a pixel's size there, and the direction.

    `centers` are the blended ones, in camera space. They and the lengths are premultiplied by alpha.
    """
    origins, directions = pixel_rays(camera)
    centers = centers - alpha * origins
    along = dot(centers, directions)
    pixel_size = (alpha if camera.model == "ortho" else along) / focal_length(camera)[..., None, None]
    return along * directions - centers, pixel_size, directions


def _hit_normals(offsets: Tensor, radii: Tensor, directions: Tensor) -> Tensor:
    """The normal where each ray hits its sphere.

    The depth output would give the same point, but not at a fisheye's rim. A sphere smaller than a pixel is
    rendered on pixels whose rays miss it, so `radii` are at least a pixel.
    """
    offsets = (offsets / radii.clamp(min=_TINY)).clamp(-1, 1)
    return offsets - directions * (1 - dot(offsets, offsets)).clamp(min=_MIN_COSINE**2).sqrt()
