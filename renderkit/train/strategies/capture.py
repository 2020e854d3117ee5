"""The strategies for a capture. Lengths are in distances from the cameras to the subject."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from renderkit import ops
from renderkit.geometry.relocation import relocated_opacity_and_scale, sample_rows
from renderkit.limits import check_voxels
from renderkit.ops.native import kernels, launch_context, to_dlpack
from renderkit.primitives import model_class
from renderkit.primitives.base import Primitive, Tensors
from renderkit.primitives.fields import Fraction, NonNegative, ObjectSpec, Positive
from renderkit.scene.module import Scene
from renderkit.train.data import Dataset
from renderkit.train.init_points import InitPoints, sample_init_points
from renderkit.train.param_groups import MAX_OPACITY, Groups, length_unit, update_groups
from renderkit.train.schedule import Schedule
from renderkit.train.strategies.base import (
    CLOUD_KEYS,
    Densifications,
    DensifyResult,
    NoiseInjector,
    PositiveFraction,
    PositiveInt,
    PresetStrategy,
    TrainState,
)

# The spheres' `gamma`. Only at the second are silhouettes soft enough for alpha to have a gradient.
_GAMMA, _GAMMA_WITH_ALPHA = 0.02, 0.3
_MIN_MARCH_STEP = 0.005


@dataclass(kw_only=True)
class CaptureStrategy(PresetStrategy):
    """Starts with a primitive on each of the capture's points."""

    init_fraction: PositiveFraction = 0.2
    """The least fraction of the count that is there from the start."""
    init_min_count: PositiveInt = 4000
    """The least number, which covers what the photos show. A small fit has a third of its count instead."""

    def initialize(
        self, spec: ObjectSpec, data: Dataset, count: int, schedule: Schedule, seed: int
    ) -> Primitive:
        generator = torch.Generator(data.device).manual_seed(seed)
        min_count = max(round(count * self.init_fraction), min(-(-count // 3), self.init_min_count))
        settings, arrays = self.init_arrays(
            data, min_count if schedule.starts else count, count, schedule, generator
        )
        return model_class(spec.type)(spec.with_defaults(settings), arrays)

    def init_arrays(
        self, data: Dataset, min_count: int, count: int, schedule: Schedule, generator: torch.Generator
    ) -> tuple[dict[str, Any], Tensors]:
        """The default settings and the arrays of an object with `min_count` to `count` primitives."""
        return self.from_points(sample_init_points(data, min_count, count, generator), data, generator)

    @abstractmethod
    def from_points(
        self, points: InitPoints, data: Dataset, generator: torch.Generator
    ) -> tuple[dict[str, Any], Tensors]:
        """The object's default settings, and its arrays."""

    def can_densify(self, scene: Scene, model: Primitive, data: Dataset) -> bool:
        return model.count > 0


@dataclass(kw_only=True)
class GaussiansStrategy(CaptureStrategy):
    """What the strategies for 3D Gaussians share. L1 penalties on opacity and scale fade unused Gaussians."""

    init_fraction: PositiveFraction = 0.03
    sh_degree_interval: Fraction = 1 / 30
    init_opacity: PositiveFraction = 0.3
    """The opacity at the start."""
    init_scale: Positive = 0.7
    """A primitive's size at the start, over the distance to its three nearest points."""
    min_opacity: Fraction = 0.005
    """A fainter primitive is removed at a densification, and its place in the count goes to a copy."""
    opacity_reg: NonNegative = 0.01
    """The weight of the mean opacity in the loss."""
    scale_reg: NonNegative = 0.01
    """The weight of the mean scale or radius in the loss."""

    MODIFIES: ClassVar[tuple[str, ...]] = ("means", "scales", "opacities")
    UNUSED: ClassVar[tuple[str, ...]] = ("silhouette_gradients",)

    def from_points(
        self, points: InitPoints, data: Dataset, generator: torch.Generator
    ) -> tuple[dict[str, Any], Tensors]:
        count, new = len(points.positions), points.positions.new_empty
        return {}, {
            "means": points.positions,
            "quats": torch.nn.functional.normalize(new(count, 4).normal_(generator=generator)),
            "scales": self.init_scale * points.knn_distances()[:, None].expand(-1, 3),
            "opacities": new(count).fill_(self.init_opacity),
            "colors": points.colors,
        }

    def param_groups(self, model: Primitive, data: Dataset, count: int) -> Groups:
        return update_groups(
            super().param_groups(model, data, count),
            scales={"l1_weight": self.scale_reg / length_unit(model, data)},
            opacities={"l1_weight": self.opacity_reg},
        )

    def scores(self, model: Primitive, state: TrainState) -> Tensor:
        """Each Gaussian's opacity x sqrt(position-gradient RMS x largest scale), by which it is sampled."""
        arrays = model.arrays()
        return arrays["opacities"] * (state.grad_norms("means") * arrays["scales"].amax(1)).sqrt()


@dataclass(kw_only=True)
class MCMCStrategy(GaussiansStrategy):
    """3DGS-MCMC (Kheradmand et al., 2024).

    Faint Gaussians get position noise, and at each densification are relocated onto live ones, sampled by
    their scores. The paper uses opacity alone.
    """

    noise_lr: NonNegative = 2e5
    """A faint Gaussian's position noise, over its covariance and the learning rate of `means`."""

    ALIAS: ClassVar[str] = "mcmc"

    def densify(self, model: Primitive, state: TrainState, count: int) -> DensifyResult:
        arrays = model.arrays()
        kept, sources, n_copies = sample_relocation_sources(
            self.scores(model, state), arrays["opacities"] > self.min_opacity, count, state.generator
        )
        added = {key: array[sources] for key, array in arrays.items()}
        opacities, scale_factors = relocated_opacity_and_scale(added["opacities"], n_copies)
        added["opacities"] = opacities.clamp(self.min_opacity, MAX_OPACITY)
        added["scales"] *= scale_factors[:, None]
        return DensifyResult(kept, added)

    def noise_injector(
        self, model: Primitive, data: Dataset, groups: Groups, skip: Tensor
    ) -> NoiseInjector | None:
        if not (self.noise_lr and (group := groups.get("means"))):
            return None
        arrays = (model.get_parameter(key).detach() for key in ("means", "quats", "scales", "opacities"))
        native = kernels.gaussians3d.NoiseInjector(
            launch_context(skip.device), *map(to_dlpack, (*arrays, skip))
        )
        noise, decay = self.noise_lr * group.lr / length_unit(model, data), group.lr_final_factor
        return lambda ctx, seed, progress, factor: native.inject(ctx, seed, noise * decay**progress * factor)


@dataclass(kw_only=True)
class PointsStrategy(CaptureStrategy):
    """Prunes by opacity, and splits by position-gradient norm x radius x opacity.

    The cut at `points_per_pixel` has no gradient, so a pixel must be covered before it. So we penalise radii,
    keep the total area on a split, and prune low opacities.
    """

    init_opacity: PositiveFraction = 0.6
    init_scale: Positive = 1.5
    init_max_radius: Positive = 0.1
    """The largest radius at the start, over the distance to the nearest camera, lest it be veiled."""
    min_opacity: Fraction = 0.15
    opacity_reg: NonNegative = 0.002
    scale_reg: NonNegative = 0.3
    split_power: NonNegative = 0.5
    """A split divides the radius by the number of copies to this power."""
    split_jitter: NonNegative = 0.2
    """The standard deviation of the copies' positions, in radii."""

    OWN_KEYS: ClassVar[tuple[str, ...]] = (*CaptureStrategy.OWN_KEYS, *CLOUD_KEYS)
    MODIFIES: ClassVar[tuple[str, ...]] = ("positions", "radii", "opacities")

    def from_points(
        self, points: InitPoints, data: Dataset, generator: torch.Generator
    ) -> tuple[dict[str, Any], Tensors]:
        distances = points.camera_distances(data)
        radii = torch.minimum(self.init_scale * points.knn_distances(), self.init_max_radius * distances)
        opacities = torch.full_like(radii, self.init_opacity)
        arrays = {
            "positions": points.positions,
            "radii": radii,
            "colors": points.colors,
            "opacities": opacities,
        }
        return {"points_per_pixel": 32}, arrays

    def param_groups(self, model: Primitive, data: Dataset, count: int) -> Groups:
        return update_groups(
            super().param_groups(model, data, count),
            radii={"l1_weight": self.scale_reg / length_unit(model, data)},
            opacities={"l1_weight": self.opacity_reg},
        )

    def can_densify(self, scene: Scene, model: Primitive, data: Dataset) -> bool:
        return model.count > 0 and not model.in_pixels

    def densify(self, model: Primitive, state: TrainState, count: int) -> DensifyResult:
        arrays = model.arrays()
        weights = state.grad_norms("positions") * arrays["radii"] * arrays["opacities"]
        kept, sources, n_copies = sample_relocation_sources(
            weights, arrays["opacities"] > self.min_opacity, count, state.generator
        )
        added = {key: array[sources] for key, array in arrays.items()}
        jitter = torch.empty_like(added["positions"]).normal_(
            std=self.split_jitter, generator=state.generator
        )
        added["positions"] += jitter * added["radii"][:, None]
        added["radii"] *= n_copies**-self.split_power
        return DensifyResult(kept, added)


@dataclass(kw_only=True)
class SpheresStrategy(PointsStrategy):
    """Prunes and splits as for points. The spheres are soft, so that those behind get a gradient too."""

    init_opacity: PositiveFraction = 0.8
    init_scale: Positive = 2.5
    init_max_radius: Positive = 0.25
    min_opacity: Fraction = 0.3
    opacity_reg: NonNegative = 0.01
    scale_reg: NonNegative = 0.0
    split_power: NonNegative = 0.3
    far: Positive = 10.0
    """The far plane, within which spheres blend."""
    init_max_distance: Positive = 6.0
    """Points further from the nearest camera, such as the sky's, start this far from it: within `far`."""

    UNUSED: ClassVar[tuple[str, ...]] = ("sh_degree_interval",)

    def from_points(
        self, points: InitPoints, data: Dataset, generator: torch.Generator
    ) -> tuple[dict[str, Any], Tensors]:
        cameras = points.positions.new_tensor(data.camera_positions)
        nearest, distances = ops.knn(cameras, points.positions, 1)
        excess = (1 - self.init_max_distance / distances).clamp(min=0)
        points = points._replace(positions=points.positions.lerp(cameras[nearest[:, 0]], excess))
        settings = {"shading": "flat", "gamma": _GAMMA_WITH_ALPHA if data.has_alpha else _GAMMA}
        return settings, super().from_points(points, data, generator)[1]

    def camera(self, data: Dataset, count: int) -> dict[str, Any]:
        return {"far": self.far}


@dataclass(kw_only=True)
class MVPStrategy(CaptureStrategy):
    """Has all its boxes from the start: one on each point, as a thin haze of its colour."""

    densifications: Densifications = 0
    init_scale: Positive = 1.0
    init_density: Positive = 0.1
    """A box's density at the start, per half-size."""
    voxels: PositiveInt = 6
    """The voxels along each side of a box."""
    samples_per_box: Positive = 4.0
    """The samples that a ray takes across a box of the median size, unless the object has a `step`."""

    OWN_KEYS: ClassVar[tuple[str, ...]] = (*CaptureStrategy.OWN_KEYS, "resolution", "seed", "shadow")

    def initialize(
        self, spec: ObjectSpec, data: Dataset, count: int, schedule: Schedule, seed: int
    ) -> Primitive:
        check_voxels(count * self.voxels**3, f"count, at {self.voxels**3} voxels a box")
        return super().initialize(spec, data, count, schedule, seed)

    def from_points(
        self, points: InitPoints, data: Dataset, generator: torch.Generator
    ) -> tuple[dict[str, Any], Tensors]:
        half_sizes = self.init_scale * points.knn_distances()
        voxel = torch.nn.functional.pad(points.colors, (0, 1), value=self.init_density)
        return {"step": max(2 * half_sizes.median().item() / self.samples_per_box, _MIN_MARCH_STEP)}, {
            "positions": points.positions,
            "quats": half_sizes.new_tensor([1, 0, 0, 0]).expand(len(half_sizes), -1),
            "scales": half_sizes[:, None].expand(-1, 3),
            "densities": 1 / half_sizes,
            "template": voxel[:, None, None, None].expand(-1, *[self.voxels] * 3, -1),
        }

    def param_groups(self, model: Primitive, data: Dataset, count: int) -> Groups:
        """All but `densities`, which only holds the reciprocal of each box's first half-size."""
        groups = super().param_groups(model, data, count)
        return {key: group for key, group in groups.items() if key != "densities"}

    def can_densify(self, scene: Scene, model: Primitive, data: Dataset) -> bool:
        return False


def sample_relocation_sources(
    weights: Tensor, alive: Tensor, count: int, generator: torch.Generator
) -> tuple[Tensor, Tensor, Tensor]:
    """Samples live rows, in proportion to their weights, to be copied until there are `count`.

    Returns the rows that stay as they are; the sampled rows, each as often as it has copies; and for each of
    those, that number.
    """
    alive = alive | ~alive.any()
    _, hits = sample_rows(weights, alive, max(count - int(alive.sum()), 0), generator)
    n_copies = hits + (hits > 0)
    sources = torch.repeat_interleave(n_copies)
    return (alive & (hits == 0)).nonzero()[:, 0], sources, n_copies[sources]
