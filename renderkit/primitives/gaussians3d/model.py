"""The `nn.Module` of 3D Gaussians."""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from renderkit.geometry.sh import rotate_sh
from renderkit.geometry.transforms import rotate_quats, scale_lengths, transform_points
from renderkit.io.tensors import Arrays
from renderkit.ops import Frame
from renderkit.ops.gaussians3d import Gaussians, ProjectedGaussians, draw_split
from renderkit.primitives.base import Limits, Tensors, View
from renderkit.primitives.fields import ObjectSpec
from renderkit.primitives.gaussians3d.schema import HARMONICS, Spec
from renderkit.primitives.goal import Goal
from renderkit.primitives.parameter import LogitSpace, LogSpace, Parameter, UnitSpace
from renderkit.primitives.spatial import FURTHEST, Part, SpatialPrimitive, joined, strewn_in_ball
from renderkit.primitives.visibility import visible

# For automatic framing: a Gaussian's visible radius in sigmas, and the lowest opacity that the op renders.
_REACH = 2.5
_FAINTEST = 1 / 255


class Model(SpatialPrimitive):
    """3D Gaussian splats, with optional spherical harmonics (SH) for view-dependent colour."""

    PARAMETERS: ClassVar[Mapping[str, Parameter]] = {
        "means": Parameter(((3,),), rate=0.05, moved=transform_points),  # in sigmas
        "quats": Parameter(((4,),), rate=0.02, space=UnitSpace(), moved=rotate_quats),
        "scales": Parameter(((3,),), rate=0.01, space=LogSpace(takes_zero=True), moved=scale_lengths),
        "opacities": Parameter(((),), rate=0.02, space=LogitSpace()),
        "colors": Parameter(((3,), (1,)), rate=0.02),
        "harmonics": Parameter(
            tuple((length, 3) for length in (0, *HARMONICS)), rate=0.0005, moved=rotate_sh
        ),
    }
    IS_VOLUME: ClassVar[bool] = True

    spec: Spec
    means: Tensor
    quats: Tensor
    scales: Tensor
    opacities: Tensor
    colors: Tensor

    @classmethod
    def generate(cls, spec: ObjectSpec, draw: np.random.RandomState, count: int) -> Arrays:
        means, quats = strewn_in_ball(draw, count)
        return {
            "means": means,
            "quats": quats,
            "scales": 0.25 / np.cbrt(count) * draw.lognormal(0, 0.4, (count, 3)),
            "colors": draw.uniform(0, 1, (count, 3)),
        }

    def draw_key(self) -> object:
        return self.spec.type

    def draw(self, parts: Sequence[Part], view: View) -> Frame:
        assert view.camera
        if len({*map(_filter_of, parts)}) > 1:
            return self.volume(parts, view).rasterize()
        frame = draw_split(_by_filter(parts)[0], view.camera, view.near, view.far)
        return frame._replace(color=frame.color[..., :1]) if _is_grey(parts) else frame

    def volume(self, parts: Sequence[Part], view: View) -> ProjectedGaussians:
        assert view.camera
        return ProjectedGaussians(_by_filter(parts), view.camera, view.near, view.far, grey=_is_grey(parts))

    def balls(self, rows: slice) -> tuple[Tensor, Tensor]:
        means, opacities, colors = self.means[rows], self.opacities[rows], self.colors[rows]
        sigmas = self.scales[rows].topk(2).values
        radii, areas = _REACH * sigmas[:, 0], 2 * math.pi * sigmas.prod(1)
        drawn = (opacities >= _FAINTEST) & (means.abs().amax(1) + radii < FURTHEST)
        seen = visible(means[drawn], areas[drawn], opacities[drawn], colors[drawn], rows.step or 1)
        return means[drawn][seen], radii[drawn][seen]

    def strays(self) -> Literal["splats"]:
        return "splats"

    def strides(self, goal: Goal) -> Tensor:
        return self.scales.detach().mean(1, keepdim=True)

    def limits(self, goal: Goal) -> Limits:
        # A colour under zero is clamped, and would get no gradient to bring it back.
        return {} if hasattr(self, "harmonics") else {"colors": (0.0, math.inf)}

    def ignores(self, key: str) -> bool:
        return key == "quats" and bool((self.scales == self.scales[:, :1]).all())

    def why_idle(self, key: str) -> str | None:
        return (
            "a round Gaussian looks the same at any turn; give three `scales`" if self.ignores(key) else None
        )


def _filter_of(part: Part) -> tuple[bool, float]:
    """The screen-space filter, as (antialiased, blur)."""
    assert isinstance(part.spec, Spec)
    return part.spec.antialiased, part.spec.blur


def _by_filter(parts: Sequence[Part]) -> list[Gaussians]:
    """Concatenates the instances that have the same screen-space filter."""
    groups: dict[tuple[bool, float], list[Tensors]] = {}
    for part in parts:
        groups.setdefault(_filter_of(part), []).append(part.arrays)
    return [Gaussians._make([*op_arrays(objects), *settings]) for settings, objects in groups.items()]


def _is_grey(parts: Sequence[Part]) -> bool:
    objects = [part.arrays for part in parts]
    shaded = any("harmonics" in arrays and arrays["harmonics"].shape[1] for arrays in objects)
    return not shaded and all(arrays["colors"].shape[1] == 1 for arrays in objects)


def op_arrays(objects: Sequence[Tensors]) -> list[Tensor]:
    """Concatenates objects' arrays in the op's order, with their SH zero-padded to the highest degree."""
    length = max(arrays["harmonics"].shape[1] if "harmonics" in arrays else 0 for arrays in objects)
    return joined([_widened(arrays, length) for arrays in objects], Spec.ARRAYS)


def _widened(arrays: Tensors, length: int) -> Tensors:
    """Expands grey to RGB, and zero-pads the SH to `n_coeffs` coefficients."""
    colors, harmonics = arrays["colors"], arrays.get("harmonics")
    if colors.shape[1] == 1:
        colors = colors.expand(-1, 3)
    if harmonics is None:
        harmonics = colors.new_zeros(len(colors), length, 3)
    elif harmonics.shape[1] < length:
        harmonics = torch.nn.functional.pad(harmonics, (0, 0, 0, length - harmonics.shape[1]))
    return {**arrays, "colors": colors, "harmonics": harmonics}
