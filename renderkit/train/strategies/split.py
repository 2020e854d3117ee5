"""The default strategy for 3D Gaussians on a capture."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Self

import torch
from pydantic import Field
from torch import Tensor

from renderkit import ops
from renderkit.geometry.rotations import quat_to_rotmat
from renderkit.geometry.sim3 import Similarity
from renderkit.geometry.tensor_math import dot
from renderkit.primitives.base import Primitive, Tensors
from renderkit.primitives.base3d import Primitive3D
from renderkit.primitives.fields import Fraction, NonNegative, Positive
from renderkit.train.data import Dataset
from renderkit.train.init_points import InitPoints, sample_init_points, sample_sky_points
from renderkit.train.optim import ParamGroup
from renderkit.train.param_groups import MAX_OPACITY, Groups, update_groups
from renderkit.train.scene_params.per_view import DELTA_SHAPE
from renderkit.train.schedule import Schedule
from renderkit.train.strategies.base import (
    Densifications,
    DensifyResult,
    Flag,
    PositiveFraction,
    PositiveInt,
    TrainState,
)
from renderkit.train.strategies.capture import GaussiansStrategy, sample_relocation_sources

# A small fit has this many sky Gaussians, if that is at most a tenth of its count.
_MIN_SKY_COUNT = 200
_SKY_OPACITY, _SKY_THICKNESS = 0.9, 0.01
# Masks that hide this fraction of the photos are taken to hide all but an object.
_OBJECT_MASK_FRACTION = 0.4
# A split into n divides the shorter axes by n to this power.
_SHORT_AXIS_POWER = 0.15
_GEOMETRY_MIN_THICKNESS = 0.1


@dataclass(kw_only=True)
class SplitStrategy(GaussiansStrategy):
    """Trains coarse to fine, splits the Gaussians where the loss is steepest, and recycles those that fade.

    A Gaussian's score is its opacity x sqrt(position-gradient RMS x largest scale). The L1 penalty on opacity
    fades one that contributes to no photo, which frees its place in the count.
    """

    densifications: Densifications = 40
    densify_stop: Fraction = 0.8
    count_reached: Fraction = 0.6
    hold: Fraction = 0.7
    sh_degree_interval: Fraction = 0.06
    init_scale: Positive = 1.0
    opacity_reg: NonNegative = 0.003
    scale_reg: NonNegative = 0.003
    init_max_scale: Positive = 0.8
    """The largest scale at the start, over the distance to the nearest camera, lest it be veiled.

    It is divided by the square of the factor on the learning rates, as a short fit cannot mend a veil.
    """
    init_min_sfm_points: PositiveInt = 1000
    """With this many SfM points, no plane sweep adds more: on bare surfaces its points become floaters."""
    init_max_fraction: PositiveFraction = 0.5
    """The fraction of the count that SfM points take if there are too many. Densification adds the rest."""
    init_sky_fraction: Annotated[float, Field(strict=True, ge=0, le=0.5)] = 0.01
    """The fraction of the count that starts far behind the SfM points, as the sky, at most."""
    random_background: Flag = True
    """Whether opaque photos are trained over random backgrounds, so that no hole stands in for a colour."""
    max_downscale: Annotated[float, Field(strict=True, ge=1, le=64)] = 4.0
    """The factor by which the photos are downscaled at the start. It falls in steps of √2."""
    min_coarse_side: PositiveInt = 160
    """The least that this leaves of a photo's longer side, in pixels."""
    full_resolution: PositiveFraction = 0.55
    """The progress from which the photos have their full size."""
    min_scale: NonNegative = 0.3
    """The smallest scale, in pixels of the nearest camera (after Mip-Splatting, Yu et al., 2024)."""
    min_thickness: Fraction = 1.0
    """A factor on that for each Gaussian's shortest axis. `--geometry` makes it 0.1, so they can be flat."""
    train_exposure: Flag = True
    """Whether each photo has a gain for each channel, which corrects its exposure and white balance."""
    exposure_reg: NonNegative = 0.02
    """The weight in a photo's loss of each log gain's absolute value.

    It keeps in the colours what they can explain, so that the model alone matches the photos.
    """

    ALIAS: ClassVar[str] = "split"
    LEARNING_RATES: ClassVar[dict[str, float]] = {
        "means": 6e-4,
        "scales": 2e-2,
        "opacities": 2e-2,
        "harmonics": 1e-3,
    }
    """Those that differ from the type's own."""

    def for_background(self, data: Dataset, background: list[float] | None) -> Self:
        """Photos of an object alone get no sky: by alpha, by masks, or on the scene's own background colour.

        A fraction other than the default is the caller's choice, and stays.
        """
        is_cut_out = data.has_alpha or data.shows_background(background)
        has_no_sky = is_cut_out or data.masked_fraction > _OBJECT_MASK_FRACTION
        is_default = self.init_sky_fraction == SplitStrategy.init_sky_fraction
        return replace(
            self,
            init_sky_fraction=0.0 if has_no_sky and is_default else self.init_sky_fraction,
            random_background=self.random_background and not is_cut_out,
        )

    def for_geometry(self) -> Self:
        is_default = self.min_thickness == SplitStrategy.min_thickness
        return replace(self, min_thickness=_GEOMETRY_MIN_THICKNESS) if is_default else self

    def for_trained_model(self) -> Self:
        """No random backgrounds either: filling the model's holes anew would cost more than it gains."""
        return replace(self, max_downscale=1.0, random_background=False)

    def init_arrays(
        self, data: Dataset, min_count: int, count: int, schedule: Schedule, generator: torch.Generator
    ) -> tuple[dict[str, Any], Tensors]:
        sky_count = 0
        if self.init_sky_fraction and min_count < count:  # as it may take fewer, which densification makes up
            sky_count = max(int(count * self.init_sky_fraction), min(_MIN_SKY_COUNT, count // 10))
        points_count = len(data.capture.points.positions) if data.capture and data.capture.points else 0
        max_count = count - sky_count
        if min_count < count and points_count >= self.init_min_sfm_points:
            min_count = min(self.init_min_sfm_points, min_count)
        if points_count > max_count:
            max_count = min(max(round(count * self.init_max_fraction), min_count), max_count)
        points = sample_init_points(
            data, min(min_count, max_count), max_count, generator, count, textured=True
        )
        settings, arrays = self.from_points(points, data, generator)
        distances = points.camera_distances(data)[:, None]
        arrays["scales"] = arrays["scales"].minimum(self.init_max_scale / schedule.lr_scale**2 * distances)
        if sky_count and (sky := sample_sky_points(data, points, sky_count, generator)):
            far = sky_arrays(sky)
            arrays = {key: torch.cat([arrays[key], far[key]]) for key in arrays}
        arrays["scales"] = arrays["scales"].maximum(self.min_scales(arrays, Similarity(), data))
        return settings, arrays

    def param_groups(self, model: Primitive, data: Dataset, count: int) -> Groups:
        assert isinstance(model, Primitive3D)
        groups = update_groups(
            super().param_groups(model, data, count),
            scales={"min_values": lambda: self.min_scales(model.arrays(), model.to_world, data)},
        )
        return update_groups(groups, **{key: {"lr": lr} for key, lr in self.LEARNING_RATES.items()})

    def exposure_group(self, data: Dataset) -> ParamGroup | None:
        """Gains alone, as offsets lower the scores. `per_view_groups` says why the rate goes by the views."""
        views = len(data.train)
        if not self.train_exposure or views < 2:
            return None
        gains_only = torch.tensor([[1 / math.sqrt(views)], [0.0]], device=data.device)
        weight = self.exposure_reg * math.prod(DELTA_SHAPE)  # as it is of a mean over the row too
        return ParamGroup(0.007, 0.05, lr_scale=gains_only, smooth_l1_weight=weight)

    def has_random_background(self) -> bool:
        return self.random_background

    def downscale_at(self, progress: float, side: int) -> float:
        steps = math.floor(2 * math.log2(max(min(self.max_downscale, side / self.min_coarse_side), 1)))
        return math.sqrt(2 ** math.ceil(steps * max(1 - progress / self.full_resolution, 0)))

    def densify(self, model: Primitive, state: TrainState, count: int) -> DensifyResult:
        assert isinstance(model, Primitive3D)
        arrays = model.arrays()
        kept, parents, n_children = sample_relocation_sources(
            self.scores(model, state), arrays["opacities"] > self.min_opacity, count, state.generator
        )
        added = split({key: array[parents] for key, array in arrays.items()}, parents, n_children)
        added["scales"] = added["scales"].maximum(self.min_scales(added, model.to_world, state.data))
        added["opacities"].clamp_(self.min_opacity, MAX_OPACITY)
        return DensifyResult(kept, added)

    def min_scales(self, arrays: Tensors, to_world: Similarity, data: Dataset) -> Tensor:
        """`(N, 1)` or `(N, 3)`: the lower bounds of each Gaussian's scales, in its object's coordinates."""
        means, size = arrays["means"].detach(), self.min_scale / data.max_focal_length
        if any(camera.model == "ortho" for camera in data.cameras):
            bounds = means.new_full((len(means), 1), size / to_world.scale)
        else:
            cameras = means.new_tensor(to_world.inverse().apply(data.camera_positions))
            bounds = (size * ops.knn(cameras, means, 1)[1]).nan_to_num(0, 0)
        if self.min_thickness == 1:
            return bounds
        is_shortest = arrays["scales"].argmin(1, keepdim=True) == torch.arange(3, device=means.device)
        return torch.where(is_shortest, self.min_thickness * bounds, bounds)


def sky_arrays(points: InitPoints) -> Tensors:
    """Discs that face the origin. Round ones this large would split towards the cameras."""
    x, y, z = torch.nn.functional.normalize(points.positions).unbind(1)
    x, y, z = (axis.where(z > 0, -axis) for axis in (x, y, z))  # a disc's normal may have either sign
    radii = points.knn_distances(math.inf)
    return {
        "means": points.positions,
        "quats": torch.nn.functional.normalize(torch.stack([1 + z, -y, x, 0 * z], 1)),
        "scales": torch.stack([radii, radii, _SKY_THICKNESS * radii], 1),
        "opacities": torch.full_like(radii, _SKY_OPACITY),
        "colors": points.colors,
    }


def split(rows: Tensors, parents: Tensor, n_children: Tensor) -> Tensors:
    """Turns copies of Gaussians into their children, which lie evenly along the parent's longest axis.

    Together they keep the parent's mean, and its variance along that axis.

    Args:
        rows: a copy of its parent's row for each child.
        parents: each one's parent, in order.
        n_children: how many that parent has.
    """
    scales, n = rows["scales"], n_children.float()
    index = torch.arange(len(parents), device=parents.device) - torch.searchsorted(parents, parents)
    # n points with the spacing d have the variance d² (n² - 1) / 12, which is to be 1 - 1 / n.
    offsets = (index - (n - 1) / 2) * (12 / (n * (n + 1))).sqrt()
    is_longest = scales.abs().argmax(1, keepdim=True) == torch.arange(3, device=parents.device)
    axes = dot(quat_to_rotmat(rows["quats"]), (scales * is_longest)[:, None])[..., 0]
    return rows | {
        "means": rows["means"] + offsets[:, None] * axes,
        "scales": scales * torch.where(is_longest, n.rsqrt()[:, None], n[:, None] ** -_SHORT_AXIS_POWER),
        "opacities": 1 - (1 - rows["opacities"].clamp(max=1)) ** n.rsqrt(),
    }
