"""Each type's default learning rates and clamps: on one image, and on views with cameras."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from renderkit.ops.native import kernels
from renderkit.primitives.base import Primitive
from renderkit.primitives.base3d import Primitive3D
from renderkit.train.data import Dataset
from renderkit.train.optim import ParamGroup
from renderkit.train.target_image import TargetImage

Groups = dict[str, ParamGroup]

# Past this, a logit's steps would be lost in rounding.
MAX_OPACITY = 0.9999
_OPACITIES, _NON_NEGATIVE = (1e-6, MAX_OPACITY), (0.0, math.inf)
# In the target's pixels.
_MAX_SIGMA_2D = 1e9
_LR_SCALE_PER_COLOR_2D: float = kernels.gaussians2d.lr_scale_per_color


def default_param_groups(model: Primitive, data: Dataset) -> Groups:
    """A group for each of the object's arrays."""
    if data.target:
        groups = GROUPS_ON_IMAGE[model.spec.type](model, data.target)
    else:
        groups = GROUPS_ON_VIEWS[model.spec.type](model, length_unit(model, data))
    return {key: groups[key] for key in model.arrays()}


def length_unit(model: Primitive, data: Dataset) -> float:
    """The distance from the cameras to the subject, in a 3D object's own coordinates."""
    assert isinstance(model, Primitive3D)
    return data.scene_scale / model.to_world.scale


def update_groups(groups: Groups, **changes: dict[str, Any]) -> Groups:
    """The groups with changes to the fields of some, as in `means={"lr": 0.1}`."""
    return {key: replace(group, **changes.get(key, {})) for key, group in groups.items()}


# On one image, a position steps in units of its primitive's size, and a colour in those of the image's peak.


def _gaussians2d_on_image(model: Any, target: TargetImage) -> Groups:
    pixel = math.sqrt(math.prod(model.canvas) / math.prod(target.size))
    return {
        "means": ParamGroup(0.05, lr_scale=lambda: model.scales.detach().prod(1, keepdim=True).sqrt()),
        "scales": ParamGroup(0.035, clamp=(model.spec.min_sigma * pixel, _MAX_SIGMA_2D * pixel)),
        "angles": ParamGroup(3.0),
        "colors": ParamGroup(
            0.004, lr_scale=_color_scale(lambda: _LR_SCALE_PER_COLOR_2D * model.colors.detach().abs(), target)
        ),
        "alphas": ParamGroup(0.004),
    }


def _hashgrid_on_image(model: Any, target: TargetImage) -> Groups:
    scale = target.channel_scale[:, 0]
    scale = scale if len(scale) == len(model.output_biases) else scale[:1]
    return {
        "table": ParamGroup(0.05),
        "hidden_weights": ParamGroup(0.015),
        "hidden_biases": ParamGroup(0.015),
        "output_weights": ParamGroup(0.02, lr_scale=scale),
        "output_biases": ParamGroup(0.02, lr_scale=scale[:, 0]),
    }


def _gaussians3d_on_image(model: Any, target: TargetImage) -> Groups:
    colors = _colors_3d(model, target)
    return {
        "means": ParamGroup(0.05, lr_scale=lambda: model.scales.detach().mean(1, keepdim=True)),
        "quats": ParamGroup(0.02),
        "scales": ParamGroup(0.01),
        "opacities": ParamGroup(0.02),
        # The op clamps a colour under zero, which would then get no gradient to bring it back.
        "colors": colors if hasattr(model, "harmonics") else replace(colors, clamp=_NON_NEGATIVE),
        "harmonics": ParamGroup(0.0005),
    }


def _cloud_on_image(model: Any, target: TargetImage) -> Groups:
    def radii() -> Tensor:
        lengths: Tensor = model.radii.detach()[:, None]
        if not (model.in_pixels and model.count):
            return lengths
        # Converts pixels to lengths as if the object filled the image. One with no size counts as 1 across.
        low, high = model.positions.detach().aminmax(dim=0)
        size: Tensor = (high - low).amax()
        return lengths * size.where(size > 0, 1) / max(target.size)

    return {
        "positions": ParamGroup(0.05, lr_scale=radii),
        "radii": ParamGroup(0.01),
        "colors": _colors_3d(model, target),
        "opacities": ParamGroup(0.02),
        "normals": ParamGroup(0.02),
    }


def _mvp_on_image(model: Any, target: TargetImage) -> Groups:
    def thickness() -> Tensor:
        return torch.amin(model.scales.detach(), 1, keepdim=True)

    def flatness() -> Tensor:
        """A factor that lets a flat box's corners move by only a small fraction of its thickness."""
        return torch.div(thickness(), model.scales.detach())

    def template_scale() -> Tensor:
        colors = model.scales.new_full((model.count, model.template.shape[-1] - 1), target.peak)
        return torch.cat([colors, 1 / thickness()], 1)[:, None, None, None]

    return {
        "positions": ParamGroup(0.02, lr_scale=thickness),
        "quats": ParamGroup(0.01, lr_scale=lambda: flatness().amin(1, keepdim=True)),
        "scales": ParamGroup(0.01, lr_scale=flatness),
        "colors": _colors_3d(model, target),
        "densities": ParamGroup(0.02),
        "template": ParamGroup(0.01, lr_scale=template_scale, clamp=_NON_NEGATIVE),
        "warp": ParamGroup(0.002),
    }


def _colors_3d(model: Any, target: TargetImage) -> ParamGroup:
    return ParamGroup(0.02, lr_scale=_color_scale(lambda: model.colors.detach(), target))


def _color_scale(magnitudes: Callable[[], Tensor], target: TargetImage) -> float | Callable[[], Tensor]:
    """The image's peak. In an HDR image, a colour's step is proportional to its own magnitude."""
    if target.median_level == 1:
        return target.peak
    return lambda: magnitudes().amax(1, keepdim=True).clamp_(target.median_level * target.peak, target.peak)


# On views with cameras, lengths are in `unit`s: distances from the cameras to the subject.


def _gaussians3d_on_views(model: Any, unit: float) -> Groups:
    return {
        "means": ParamGroup(4e-4, 0.01, lr_scale=unit),
        "quats": ParamGroup(3e-3, 0.2),
        "scales": ParamGroup(1e-2, 0.2, clamp=(1e-7 * unit, 100 * unit)),
        "opacities": ParamGroup(5e-2, clamp=_OPACITIES),
        "colors": ParamGroup(2e-3, 0.1),
        "harmonics": ParamGroup(2.5e-4, 0.3, sparse=True),
    }


def _points_on_views(model: Any, unit: float) -> Groups:
    return {
        "positions": ParamGroup(8e-4, 0.02, lr_scale=unit),
        "radii": ParamGroup(1e-2, 0.3, clamp=_NON_NEGATIVE if model.in_pixels else (1e-5 * unit, 10 * unit)),
        "colors": ParamGroup(4e-3, 0.3, clamp=(0, 1)),
        "opacities": ParamGroup(5e-2, 0.3, clamp=_OPACITIES),
        "normals": ParamGroup(3e-3, 0.2),
    }


def _spheres_on_views(model: Any, unit: float) -> Groups:
    return update_groups(_points_on_views(model, unit), opacities={"lr": 2e-2})


def _mvp_on_views(model: Any, unit: float) -> Groups:
    # A voxel's density steps twice as far as its colour, in units of the median box's optical thickness.
    thickness = model.scales.detach().amin(1) * model.arrays().get("densities", 1)
    density_scale = 2 / (thickness.median().item() or 1) if model.count else 1
    channel_scales = model.scales.new_tensor([1] * (model.template.shape[-1] - 1) + [density_scale])
    return {
        "positions": ParamGroup(4e-4, 0.02, lr_scale=unit),
        "quats": ParamGroup(2e-3, 0.1),
        "scales": ParamGroup(3e-3, 0.1, clamp=(1e-4 * unit, unit)),
        "colors": ParamGroup(4e-3, 0.1, clamp=_NON_NEGATIVE),
        "densities": ParamGroup(1e-2, 0.1),
        "template": ParamGroup(1e-2, 0.1, lr_scale=channel_scales, clamp=_NON_NEGATIVE),
        "warp": ParamGroup(1e-3, 0.1),
    }


GROUPS_ON_IMAGE = {
    "gaussians2d": _gaussians2d_on_image,
    "gaussians3d": _gaussians3d_on_image,
    "hashgrid": _hashgrid_on_image,
    "mvp": _mvp_on_image,
    "points": _cloud_on_image,
    "spheres": _cloud_on_image,
}
GROUPS_ON_VIEWS = {
    "gaussians3d": _gaussians3d_on_views,
    "mvp": _mvp_on_views,
    "points": _points_on_views,
    "spheres": _spheres_on_views,
}
