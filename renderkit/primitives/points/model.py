"""The `nn.Module` of a point cloud that is rendered as discs."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from renderkit import ops
from renderkit.geometry.camera_rays import pixel_footprints
from renderkit.geometry.tensor_math import dot
from renderkit.geometry.transforms import rotate_directions
from renderkit.primitives.base import View
from renderkit.primitives.cloud.lighting import lit, towards_light
from renderkit.primitives.cloud.model import CloudPrimitive
from renderkit.primitives.parameter import Parameter, UnitSpace
from renderkit.primitives.points.schema import Spec
from renderkit.primitives.points.surface import DiscSurface
from renderkit.primitives.spatial import FURTHEST, Part, Surface, joined
from renderkit.primitives.visibility import visible

# In pixels. No pixel centre is over 0.71 away, so a disc of this radius covers half of one at least.
_LEAST_RADIUS = 1.0


class Model(CloudPrimitive):
    """Points, as camera-facing discs that fade towards their rims and are alpha-composited by depth."""

    PARAMETERS: ClassVar[Mapping[str, Parameter]] = {
        **CloudPrimitive.PARAMETERS,
        "normals": Parameter(((3,),), rate=0.02, space=UnitSpace(), moved=rotate_directions),
    }
    RADIUS_PER_SPACING: ClassVar[float] = 1.0

    spec: Spec

    def draw(self, parts: Sequence[Part], view: View) -> ops.Frame:
        assert view.camera
        positions, radii, colors, opacities = self._discs(parts, view)
        return ops.points(
            positions, radii, colors, view.camera, points_per_pixel=self.spec.points_per_pixel,
            opacities=opacities, near=view.near, far=view.far,
        )  # fmt: skip

    def surface(self, parts: Sequence[Part], view: View) -> Surface:
        assert view.camera
        positions, radii, colors, opacities = self._discs(parts, view)
        frame, fragments = ops.points(
            positions, radii, colors, view.camera, points_per_pixel=self.spec.points_per_pixel,
            opacities=opacities, near=view.near, far=view.far, return_fragments=True,
        )  # fmt: skip
        return DiscSurface(frame, fragments, radii, opacities, colors) if len(positions) else Surface(frame)

    def _discs(self, parts: Sequence[Part], view: View) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The op's inputs: positions, radii in pixels, shaded colours and opacities."""
        camera, spec = view.camera, self.spec
        assert camera
        objects = [part.arrays for part in parts]
        positions, radii, colors, opacities = joined(objects, CloudPrimitive.PARAMETERS)
        if not self.in_pixels:
            radii = (radii / pixel_footprints(positions, camera, view.near)).clamp(min=_LEAST_RADIUS)
        elif view.zoom != 1:
            radii = radii * view.zoom
        if spec.shading == "lambert":
            (normals,) = joined(objects, ["normals"])
            colors = lit(colors, self._cosines(normals, view), spec.light)
        return positions, radii, colors, opacities

    def balls(self, rows: slice) -> tuple[Tensor, Tensor]:
        if self.in_pixels:  # their overlap depends on the camera
            return super().balls(rows)
        positions, radii, opacities = self.positions[rows], self.radii[rows], self.opacities[rows]
        drawn = (opacities > 0) & (positions.abs().amax(1) + radii < FURTHEST)
        positions, radii, colors = positions[drawn], radii[drawn], self.colors[rows][drawn]
        seen = visible(positions, torch.pi / 2 * radii**2, opacities[drawn], colors, rows.step or 1)
        return positions[seen], radii[seen]

    def why_idle(self, key: str) -> str | None:
        if key == "normals" and self.spec.shading == "flat":
            return "only `shading: lambert` reads them"
        if key == "radii" and not self.in_pixels:
            return (
                "the points are out of view, or under a pixel in radius and drawn as one; start them larger"
            )
        return None

    def _cosines(self, normals: Tensor, view: View) -> Tensor:
        """`([B,] N, 1)`: |n·l|, for two-sided shading. A point with no normal faces the light."""
        assert view.camera
        rotation = view.camera.viewmat[..., :3, :3]
        light = (towards_light(self.spec.light, view)[..., None] * rotation).sum(-2, keepdim=True)
        lengths = normals.norm(dim=-1, keepdim=True)
        cosines = dot(normals, torch.nn.functional.normalize(light, dim=-1)).abs()
        return torch.where(lengths > 0, cosines / lengths.where(lengths > 0, 1), 1)
