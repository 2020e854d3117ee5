"""The `nn.Module` of a point cloud that is rendered as discs."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from renderkit import ops
from renderkit.geometry.camera_rays import pixel_footprints
from renderkit.geometry.tensor_math import dot
from renderkit.geometry.transforms import rotate_directions
from renderkit.ops.planes import PLANE_CHANNELS, append_channels, point_planes, resolve_planes
from renderkit.primitives.base import RenderSettings, Tensors
from renderkit.primitives.base3d import MAX_DISTANCE, Instance, Surface, concat_arrays
from renderkit.primitives.cloud.lighting import light_direction, shade_lambert
from renderkit.primitives.cloud.model import CloudPrimitive
from renderkit.primitives.cloud.neighbors import Neighbors
from renderkit.primitives.parameter import NormalizeActivation, ParamSpec
from renderkit.primitives.points.schema import PointsSpec
from renderkit.primitives.points.surface import DiscSurface
from renderkit.primitives.visibility import visible_mask

# In pixels. No pixel centre is over 0.71 away, so a disc of this radius covers half of one at least.
_MIN_RADIUS = 1.0


class Points(CloudPrimitive):
    """Points, as camera-facing discs that fade towards their rims and are alpha-composited by depth."""

    PARAMETERS: ClassVar[Mapping[str, ParamSpec]] = {
        **CloudPrimitive.PARAMETERS,
        "normals": ParamSpec(((3,),), activation=NormalizeActivation(), transform=rotate_directions),
    }
    RADIUS_PER_SPACING: ClassVar[float] = 1.0

    spec: PointsSpec
    _estimate: tuple[Tensor, Tensor] | None = None
    """The positions that normals were last estimated for, and those normals."""

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, points_per_pixel={self.spec.points_per_pixel}"

    def render_instances(self, instances: Sequence[Instance], settings: RenderSettings) -> ops.Frame:
        assert settings.camera
        positions, radii, colors, opacities = self._op_inputs(instances, settings)
        return ops.points(
            positions, radii, colors, settings.camera, points_per_pixel=self.spec.points_per_pixel,
            opacities=opacities, near=settings.near, far=settings.far,
        )  # fmt: skip

    def render_geometry(self, instances: Sequence[Instance], settings: RenderSettings) -> ops.GeometryFrame:
        assert settings.camera
        positions, radii, colors, opacities = self._op_inputs(instances, settings)
        normals = self._normals(instances, positions, settings.estimate_normals)
        planes = point_planes(positions, normals, settings.camera)
        frame = ops.points(
            positions, radii, append_channels(colors, planes), settings.camera,
            points_per_pixel=self.spec.points_per_pixel, opacities=opacities,
            near=settings.near, far=settings.far,
        )  # fmt: skip
        color, blended = frame.color.tensor_split([-PLANE_CHANNELS], -1)
        return ops.GeometryFrame(
            color.contiguous(), *frame[1:], *resolve_planes(blended, frame.depth, settings.camera)
        )

    def _normals(self, instances: Sequence[Instance], positions: Tensor, estimate: bool) -> Tensor:
        """The points' own normals. Those of an object with none are estimated by PCA, with no gradient."""
        objects = [instance.arrays for instance in instances]
        if all("normals" in arrays for arrays in objects):
            return concat_arrays(objects, ["normals"])[0]
        if not estimate:
            return torch.cat(
                [arrays.get("normals", torch.zeros_like(arrays["positions"])) for arrays in objects]
            )
        on_host = positions.detach().cpu().nan_to_num(0, 0, 0)
        if not (self._estimate and torch.equal(self._estimate[0], on_host)):
            with torch.inference_mode(False):
                self._estimate = on_host.clone(), Neighbors(on_host).normals()
        estimated = (
            self._estimate[1].to(positions.device).split([len(arrays["positions"]) for arrays in objects])
        )
        return torch.cat(
            [arrays.get("normals", rows) for arrays, rows in zip(objects, estimated, strict=True)]
        )

    def render_surface(self, instances: Sequence[Instance], settings: RenderSettings) -> Surface:
        assert settings.camera
        positions, radii, colors, opacities = self._op_inputs(instances, settings)
        frame, fragments = ops.points(
            positions, radii, colors, settings.camera, points_per_pixel=self.spec.points_per_pixel,
            opacities=opacities, near=settings.near, far=settings.far, return_fragments=True,
        )  # fmt: skip
        return DiscSurface(frame, fragments, radii, opacities, colors) if len(positions) else Surface(frame)

    def _op_inputs(
        self, instances: Sequence[Instance], settings: RenderSettings
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The op's inputs: positions, radii in pixels, shaded colours and opacities."""
        camera, spec = settings.camera, self.spec
        assert camera
        objects = [instance.arrays for instance in instances]
        positions, radii, colors, opacities = concat_arrays(objects, CloudPrimitive.PARAMETERS)
        if not self.in_pixels:
            radii = (radii / pixel_footprints(positions, camera, settings.near)).clamp(min=_MIN_RADIUS)
        elif settings.resolution_scale != 1:
            radii = radii * settings.resolution_scale
        if spec.shading == "lambert":
            (normals,) = concat_arrays(objects, ["normals"])
            colors = shade_lambert(colors, self._cosines(normals, settings), spec.light)
        return positions, radii, colors, opacities

    def bounding_spheres(self, rows: slice) -> tuple[Tensor, Tensor]:
        if self.in_pixels:  # their overlap depends on the camera
            return super().bounding_spheres(rows)
        positions, radii, opacities = self.positions[rows], self.radii[rows], self.opacities[rows]
        rendered = (opacities > 0) & (positions.abs().amax(1) + radii < MAX_DISTANCE)
        positions, radii, colors = positions[rendered], radii[rendered], self.colors[rows][rendered]
        visible = visible_mask(
            positions, torch.pi / 2 * radii**2, opacities[rendered], colors, rows.step or 1
        )
        return positions[visible], radii[visible]

    def culled_rows(self, arrays: Tensors) -> Tensors:
        """At an opacity of 0, such a point would still take one of `points_per_pixel`."""
        return {"a negative opacity": arrays["opacities"] < 0}

    def explain_zero_grad(self, key: str) -> str | None:
        if key == "normals" and self.spec.shading == "flat":
            return "only `shading: lambert` reads them"
        if key == "radii" and not self.in_pixels:
            return (
                "the points are out of view, or under a pixel in radius and rendered as one; "
                "start them larger"
            )
        return None

    def _cosines(self, normals: Tensor, settings: RenderSettings) -> Tensor:
        """`([B,] N, 1)`: |n·l|, for two-sided shading. A point with no normal faces the light."""
        assert settings.camera
        rotation = settings.camera.viewmat[..., :3, :3]
        light = (light_direction(self.spec.light, settings)[..., None] * rotation).sum(-2, keepdim=True)
        lengths = normals.norm(dim=-1, keepdim=True)
        cosines = dot(normals, torch.nn.functional.normalize(light, dim=-1)).abs()
        return torch.where(lengths > 0, cosines / lengths.where(lengths > 0, 1), 1)
