"""Points as a module."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from renderkit import ops
from renderkit.ops.room import may_synchronize
from renderkit.primitives.base import View
from renderkit.primitives.cloud.lighting import lit, towards_light
from renderkit.primitives.cloud.model import CloudPrimitive
from renderkit.primitives.lenses import dot, pixel_sizes
from renderkit.primitives.motion import turned_directions
from renderkit.primitives.parameter import Parameter, UnitSpace
from renderkit.primitives.points.schema import Spec
from renderkit.primitives.spatial import FURTHEST, Part, joined
from renderkit.primitives.visibility import visible

# In pixels. No pixel centre is over 0.71 away, so a disc of this radius covers half of one at least.
_LEAST_RADIUS = 1.0


class Model(CloudPrimitive):
    PARAMETERS: ClassVar[Mapping[str, Parameter]] = {
        **CloudPrimitive.PARAMETERS,
        "normals": Parameter(((3,),), rate=0.02, space=UnitSpace(), moved=turned_directions),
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

    def layers(self, parts: Sequence[Part], view: View) -> list[ops.Frame]:
        """Each pixel's nearest disc, its second nearest, and so on. Rims are see-through, so each counts."""
        assert view.camera
        positions, radii, colors, opacities = self._discs(parts, view)
        if not len(positions):
            return super().layers(parts, view)
        frame, fragments = ops.points(
            positions, radii, colors, view.camera, points_per_pixel=self.spec.points_per_pixel,
            opacities=opacities, near=view.near, far=view.far, return_fragments=True,
        )  # fmt: skip
        per_point = (*frame.alpha.shape[:-2], len(positions))
        columns = [(radii**2)[..., None], opacities[..., None], colors]
        table = torch.cat([column.expand(*per_point, -1) for column in columns], -1).flatten(0, -2)
        layers: list[ops.Frame] = []
        for index, depth, dist2 in zip(*(array.unbind(-1) for array in fragments), strict=True):
            present = index >= 0
            if layers and may_synchronize() and not present.any():
                break
            found = table.index_select(0, index.clamp(min=0).flatten()).unflatten(0, index.shape)
            found = found.where(present[..., None], 1)
            alpha = (found[..., 1] * (1 - dist2 / found[..., 0]).clamp(min=0)).where(present, 0)
            layers.append(ops.Frame(alpha[..., None] * found[..., 2:], alpha, depth.where(present, 0)))
        return layers

    def _discs(self, parts: Sequence[Part], view: View) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Positions, radii in pixels, shaded colours and opacities."""
        camera, spec = view.camera, self.spec
        assert camera
        objects = [part.arrays for part in parts]
        positions, radii, colors, opacities = joined(objects, CloudPrimitive.PARAMETERS)
        if not self.in_pixels:
            radii = (radii / pixel_sizes(positions, camera, view.near)).clamp(min=_LEAST_RADIUS)
        elif view.zoom != 1:
            radii = radii * view.zoom
        if spec.shading == "lambert":
            (normals,) = joined(objects, ["normals"])
            colors = lit(colors, self._cosines(normals, view), spec.light)
        return positions, radii, colors, opacities

    def balls(self, rows: slice) -> tuple[Tensor, Tensor]:
        if self.in_pixels:  # how much they overlap depends on the camera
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
        """`([B,] N, 1)`. Both sides are lit alike, and a point with no normal faces the light."""
        assert view.camera
        rotation = view.camera.viewmat[..., :3, :3]
        light = (towards_light(self.spec.light, view)[..., None] * rotation).sum(-2, keepdim=True)
        lengths = normals.norm(dim=-1, keepdim=True)
        cosines = dot(normals, torch.nn.functional.normalize(light, dim=-1)).abs()
        return torch.where(lengths > 0, cosines / lengths.where(lengths > 0, 1), 1)
