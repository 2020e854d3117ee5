"""The `nn.Module` of 3D Gaussians."""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from renderkit.geometry.sh import rotate_sh
from renderkit.geometry.transforms import rotate_quats, scale_lengths, transform_points
from renderkit.io.splats.data import sh_degree_of, sh_rest_count
from renderkit.io.tensors import Arrays
from renderkit.ops import Frame, GeometryFrame
from renderkit.ops.gaussians3d import Gaussians, ProjectedGaussians, render_geometry, render_split_sh
from renderkit.primitives.base import RenderSettings, Tensors
from renderkit.primitives.base3d import MAX_DISTANCE, Instance, Primitive3D, concat_arrays, random_poses
from renderkit.primitives.fields import ObjectSpec
from renderkit.primitives.gaussians3d.schema import SH_REST_COUNTS, Gaussians3DSpec
from renderkit.primitives.parameter import ExpActivation, NormalizeActivation, ParamSpec, SigmoidActivation
from renderkit.primitives.visibility import visible_mask

# For automatic framing: a Gaussian's visible radius in sigmas, and the lowest opacity that the op renders.
_VISIBLE_SIGMAS = 2.5
_MIN_OPACITY = 1 / 255


class Gaussians3D(Primitive3D):
    """3D Gaussian splats, with optional spherical harmonics (SH) for view-dependent colour."""

    PARAMETERS: ClassVar[Mapping[str, ParamSpec]] = {
        "means": ParamSpec(((3,),), transform=transform_points),
        "quats": ParamSpec(((4,),), activation=NormalizeActivation(), transform=rotate_quats),
        "scales": ParamSpec(((3,),), activation=ExpActivation(allow_zero=True), transform=scale_lengths),
        "opacities": ParamSpec(((),), activation=SigmoidActivation()),
        "colors": ParamSpec(((3,), (1,))),
        "harmonics": ParamSpec(
            tuple((n_coeffs, 3) for n_coeffs in (0, *SH_REST_COUNTS)), transform=rotate_sh
        ),
    }
    IS_VOLUME: ClassVar[bool] = True

    spec: Gaussians3DSpec
    means: Tensor
    quats: Tensor
    scales: Tensor
    opacities: Tensor
    colors: Tensor

    @classmethod
    def random_arrays(cls, spec: ObjectSpec, rng: np.random.RandomState, count: int) -> Arrays:
        means, quats = random_poses(rng, count)
        return {
            "means": means,
            "quats": quats,
            "scales": 0.25 / np.cbrt(count) * rng.lognormal(0, 0.4, (count, 3)),
            "colors": rng.uniform(0, 1, (count, 3)),
        }

    def extra_repr(self) -> str:
        n_coeffs = self.arrays()["harmonics"].shape[1] if hasattr(self, "harmonics") else 0
        return f"{super().extra_repr()}, sh_degree={sh_degree_of(n_coeffs)}"

    def batch_key(self) -> object:
        return self.spec.type

    def render_instances(self, instances: Sequence[Instance], settings: RenderSettings) -> Frame:
        assert settings.camera
        if len({*map(_screen_filter, instances)}) > 1:
            return self.as_volume(instances, settings).rasterize()
        (gaussians,) = _group_by_filter(instances, settings.sh_degree)
        frame = render_split_sh(gaussians, settings.camera, settings.near, settings.far)
        return frame._replace(color=frame.color[..., :1]) if _is_gray(instances) else frame

    def render_geometry(self, instances: Sequence[Instance], settings: RenderSettings) -> GeometryFrame:
        assert settings.camera
        groups = _group_by_filter(instances, settings.sh_degree)
        frame = render_geometry(groups, settings.camera, settings.near, settings.far)
        return frame._replace(color=frame.color[..., :1]) if _is_gray(instances) else frame

    def as_volume(self, instances: Sequence[Instance], settings: RenderSettings) -> ProjectedGaussians:
        assert settings.camera
        groups, gray = _group_by_filter(instances, settings.sh_degree), _is_gray(instances)
        return ProjectedGaussians(groups, settings.camera, settings.near, settings.far, grayscale=gray)

    def bounding_spheres(self, rows: slice) -> tuple[Tensor, Tensor]:
        means, opacities, colors = self.means[rows], self.opacities[rows], self.colors[rows]
        sigmas = self.scales[rows].topk(2).values
        radii, areas = _VISIBLE_SIGMAS * sigmas[:, 0], 2 * math.pi * sigmas[:, 0] * sigmas[:, 1]
        rendered = (opacities >= _MIN_OPACITY) & (means.abs().amax(1) + radii < MAX_DISTANCE)
        visible = visible_mask(
            means[rendered], areas[rendered], opacities[rendered], colors[rendered], rows.step or 1
        )
        return means[rendered][visible], radii[rendered][visible]

    def outlier_kind(self) -> Literal["splats"]:
        return "splats"

    def has_zero_grad(self, key: str) -> bool:
        return key == "quats" and bool((self.scales == self.scales[:, :1]).all())

    def explain_zero_grad(self, key: str) -> str | None:
        return (
            "an isotropic Gaussian looks the same at any rotation; give three `scales`"
            if self.has_zero_grad(key)
            else None
        )


def _screen_filter(instance: Instance) -> tuple[bool, float]:
    """The screen-space filter, as (antialiased, blur)."""
    assert isinstance(instance.spec, Gaussians3DSpec)
    return instance.spec.antialiased, instance.spec.blur


def _group_by_filter(instances: Sequence[Instance], sh_degree: int | None) -> list[Gaussians]:
    """Concatenates the instances that have the same screen-space filter, with their SH up to any degree."""
    groups: dict[tuple[bool, float], list[Tensors]] = {}
    for instance in instances:
        arrays = instance.arrays
        if sh_degree is not None and "harmonics" in arrays:
            arrays = {**arrays, "harmonics": arrays["harmonics"][:, : sh_rest_count(sh_degree)]}
        groups.setdefault(_screen_filter(instance), []).append(arrays)
    return [
        Gaussians._make([*concat_gaussians(objects), *screen_filter])
        for screen_filter, objects in groups.items()
    ]


def _is_gray(instances: Sequence[Instance]) -> bool:
    objects = [instance.arrays for instance in instances]
    has_sh = any("harmonics" in arrays and arrays["harmonics"].shape[1] for arrays in objects)
    return not has_sh and all(arrays["colors"].shape[1] == 1 for arrays in objects)


def concat_gaussians(objects: Sequence[Tensors]) -> list[Tensor]:
    """Concatenates objects' arrays in the op's order, with their SH zero-padded to the highest degree."""
    n_coeffs = max(arrays["harmonics"].shape[1] if "harmonics" in arrays else 0 for arrays in objects)
    return concat_arrays([_pad_channels(arrays, n_coeffs) for arrays in objects], Gaussians3DSpec.ARRAYS)


def _pad_channels(arrays: Tensors, n_coeffs: int) -> Tensors:
    """Expands grey to RGB, and zero-pads the SH to `n_coeffs` coefficients."""
    colors, sh_rest = arrays["colors"], arrays.get("harmonics")
    if colors.shape[1] == 1:
        colors = colors.expand(-1, 3)
    if sh_rest is None:
        sh_rest = colors.new_zeros(len(colors), n_coeffs, 3)
    elif sh_rest.shape[1] < n_coeffs:
        sh_rest = torch.nn.functional.pad(sh_rest, (0, 0, 0, n_coeffs - sh_rest.shape[1]))
    return {**arrays, "colors": colors, "harmonics": sh_rest}
