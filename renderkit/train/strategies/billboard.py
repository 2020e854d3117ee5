"""The strategies of the 3D types on one image: a thin billboard that faces an orthographic camera.

One view says nothing of depth. So the primitives stay in the order in which they were added: those of each
densification in front of the last.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from renderkit.limits import check_voxels
from renderkit.primitives import model_class
from renderkit.primitives.base import Primitive, Tensors
from renderkit.primitives.fields import Fraction, NonNegative, ObjectSpec, Positive
from renderkit.scene.module import Scene, get_camera
from renderkit.train.data import Dataset
from renderkit.train.optim import ParamGroup
from renderkit.train.param_groups import Groups, update_groups
from renderkit.train.pixel_sampling import edge_density, error_density
from renderkit.train.schedule import Schedule
from renderkit.train.strategies.base import (
    CLOUD_KEYS,
    Densifications,
    DensifyResult,
    PositiveFraction,
    PositiveInt,
    TrainState,
)
from renderkit.train.strategies.image import ImageStrategy
from renderkit.train.target_image import TargetImage

# In world units: the billboard's height, and the camera's distance.
_HEIGHT, _DISTANCE = 2.0, 2.0
# Where the target is more transparent than this, a primitive starts as if it were not: a fainter one is lost.
_MIN_ALPHA = 0.05
# The multiples of each of these spread evenly over 0 to 1, and independently of the other's.
_DEPTH_STRIDE, _ANGLE_STRIDE = (math.sqrt(5) - 1) / 2, math.sqrt(2) - 1
# The spheres' camera stands at least this many of the largest radii away.
_CAMERA_CLEARANCE = 20
# An MVP tile's voxels along x and y, those within its border, and its samples along z.
_TILE_SIDE, _TILE_CORE, _TILE_SAMPLES = 10, 8, 2


@dataclass(kw_only=True)
class BillboardStrategy(ImageStrategy):
    """Densifies four times, each time in front of what is there."""

    densifications: Densifications = 4
    min_steps_per_densification: PositiveInt = 15
    densify_stop: Fraction = 0.45

    ARRAYS: ClassVar[frozenset[str]]
    """The arrays that a billboard has."""

    def camera(self, data: Dataset, count: int) -> dict[str, Any]:
        return {"model": "ortho", "position": [0, 0, _DISTANCE], "look_at": [0, 0, 0], "height": _HEIGHT}

    def can_densify(self, scene: Scene, model: Any, data: Dataset) -> bool:
        camera = get_camera(scene)
        assert camera
        spec, channels = camera.spec, data.require_target().color_channels
        faces = (spec.model, spec.height, spec.look_at, spec.up) == ("ortho", _HEIGHT, [0, 0, 0], [0, 1, 0])
        faces &= spec.position is not None and spec.position[:2] == [0, 0] and spec.position[2] > 0
        arrays = model.arrays()
        if not (faces and model.to_world.is_identity and arrays.keys() == self.ARRAYS and model.count):
            return False
        if "template" in arrays:
            return bool(arrays["template"].shape[1:] == (1, _TILE_SIDE, _TILE_SIDE, channels + 1))
        return arrays["colors"].shape[1] == channels and not getattr(model, "in_pixels", False)


@dataclass(kw_only=True)
class ErrorGuidedStrategy(BillboardStrategy):
    """The base for primitives that each have one size, one colour and one opacity."""

    edge_floor: NonNegative = 0.3
    init_opacity: PositiveFraction = 0.9
    """The opacity at the start."""
    new_opacity: PositiveFraction = 0.2
    """The opacity that a primitive is added with."""
    init_scale: Positive = 1.2
    new_scale: Positive = 1.0
    max_scale: Positive = 5.0
    new_max_scale: Positive = 0.7
    thickness: NonNegative = 0.7
    """The billboard's depth, in mean spacings. More keeps its order at a slant, but parts in perspective."""
    max_color: Positive = 1.1
    """The largest colour, over the image's. Colours near the image's show a changed order less."""

    SIZES: ClassVar[str]
    """The key of the primitives' sizes."""
    MIN_SIZE: ClassVar[float]
    """In pixels."""
    LEARNING_RATES: ClassVar[dict[str, float]]
    """These replace the type's defaults: so many small primitives bear larger steps than a scene's do."""
    SETTINGS: ClassVar[dict[str, Any]] = {}

    @abstractmethod
    def geometry(self, positions: Tensor, sizes: Tensor, pixel: float) -> Tensors:
        """The arrays but for colours and opacities, from positions and sizes in pixels."""

    def initialize(
        self, spec: ObjectSpec, data: Dataset, count: int, schedule: Schedule, seed: int
    ) -> Primitive:
        target = data.require_target()
        density = edge_density(target, self.edge_floor)
        if target.has_alpha:
            density *= target.pixels[-1].clamp(_MIN_ALPHA, 1)
        samples = target.sampler.sample(density, self.initial_count(count, schedule), seed, 0)
        arrays = self._spawn(samples, target, count, 0, len(schedule.starts))
        return model_class(spec.type)(spec.with_defaults(self.SETTINGS), arrays)

    def param_groups(self, model: Primitive, data: Dataset, count: int) -> Groups:
        target = data.require_target()
        groups, pixel = super().param_groups(model, data, count), _pixel_size(target)
        groups = {
            key: replace(group, lr=self.LEARNING_RATES.get(key, group.lr)) for key, group in groups.items()
        }
        sizes = self.MIN_SIZE * pixel, self._max_size(self.max_scale, target, count) * pixel
        return update_groups(
            groups, colors={"clamp": (0, self._max_color(target))}, **{self.SIZES: {"clamp": sizes}}
        )

    def densify(self, model: Primitive, state: TrainState, count: int) -> DensifyResult | None:
        target = state.data.require_target()
        if count <= model.count:
            return None
        density = error_density(state.residual(), target)
        samples = target.sampler.sample(density, count - model.count, state.seed, state.stage)
        return DensifyResult(
            added=self._spawn(samples, target, state.max_count, state.stage, state.densifications)
        )

    def _spawn(
        self, samples: tuple[Tensor, Tensor], target: TargetImage, count: int, stage: int, densifications: int
    ) -> Tensors:
        """A stage's primitives, at the sampled pixels and with the target's colours."""
        (pixels, sample_density), (width, height) = samples, target.size
        opacity, scale, max_scale = (
            (self.new_opacity, self.new_scale, self.new_max_scale)
            if stage
            else (self.init_opacity, self.init_scale, self.max_scale)
        )
        values = target.pixels.flatten(1)[:, pixels].T
        alphas = values[:, -1].clamp(_MIN_ALPHA, 1) if target.has_alpha else torch.ones_like(sample_density)
        sizes = (scale / sample_density.sqrt()).clamp(self.MIN_SIZE, self._max_size(max_scale, target, count))
        x, y = pixels % width + 0.5 - width / 2, height / 2 - 0.5 - pixels // width
        layers = (stage + _low_discrepancy(pixels, _DEPTH_STRIDE)) / (densifications + 1)
        z = self.thickness * math.sqrt(target.area / count) * (layers - 0.5)
        return {
            **self.geometry(torch.stack([x, y, z], 1), sizes, _pixel_size(target)),
            "opacities": opacity * alphas,
            "colors": (values[:, : target.color_channels] / alphas[:, None]).clamp(
                0, self._max_color(target)
            ),
        }

    def _max_size(self, spacings: float, target: TargetImage, count: int) -> float:
        """That many mean spacings of the finished fit, in pixels."""
        return max(spacings * math.sqrt(target.area / count), self.MIN_SIZE)

    def _max_color(self, target: TargetImage) -> float:
        """The largest colour. Faint primitives need one far above 1 to render light that has no alpha."""
        return self.max_color * target.straight_peak(_MIN_ALPHA)


@dataclass(kw_only=True)
class Gaussians3DBillboard(ErrorGuidedStrategy):
    """Discs, whose sizes are sigmas. Larger ones would show their order more, seen at a slant."""

    init_scale: Positive = 0.45
    new_scale: Positive = 0.45
    max_scale: Positive = 1.5
    new_max_scale: Positive = 0.25

    ARRAYS = frozenset({"means", "quats", "scales", "opacities", "colors"})
    SIZES, MIN_SIZE = "scales", 0.0
    LEARNING_RATES: ClassVar[dict[str, float]] = {
        "means": 0.1,
        "scales": 0.06,
        "opacities": 0.15,
        "colors": 0.007,
    }

    def geometry(self, positions: Tensor, sizes: Tensor, pixel: float) -> Tensors:
        """The discs' axes point every way, so that each can stretch along some edge."""
        angles, zero = math.pi * _low_discrepancy(sizes, _ANGLE_STRIDE), torch.zeros_like(sizes)
        return {
            "means": positions * pixel,
            "quats": torch.stack([angles.cos(), zero, zero, angles.sin()], 1),
            "scales": torch.stack([sizes, sizes, sizes.clamp(max=0.5)], 1) * pixel,
        }


@dataclass(kw_only=True)
class PointsBillboard(ErrorGuidedStrategy):
    """Points of at least a pixel: a smaller one is enlarged, and its radius would get no gradient."""

    OWN_KEYS = (*ErrorGuidedStrategy.OWN_KEYS, *CLOUD_KEYS)
    ARRAYS = frozenset({"positions", "radii", "opacities", "colors"})
    SIZES, MIN_SIZE = "radii", 1.05
    LEARNING_RATES: ClassVar[dict[str, float]] = {
        "positions": 0.04,
        "radii": 0.03,
        "opacities": 0.15,
        "colors": 0.007,
    }
    # The cut has no gradient, and would drop the first points wherever later ones cluster.
    SETTINGS: ClassVar[dict[str, Any]] = {"points_per_pixel": 16}

    def geometry(self, positions: Tensor, sizes: Tensor, pixel: float) -> Tensors:
        return {"positions": positions * pixel, "radii": sizes * pixel}


@dataclass(kw_only=True)
class SpheresBillboard(PointsBillboard):
    """Spheres so soft that each pixel is a weighted mean of all that it hits."""

    init_opacity: PositiveFraction = 0.7
    new_opacity: PositiveFraction = 0.6

    LEARNING_RATES: ClassVar[dict[str, float]] = {**PointsBillboard.LEARNING_RATES, "opacities": 0.05}
    SETTINGS: ClassVar[dict[str, Any]] = {"shading": "flat", "gamma": 0.05}
    UNUSED: ClassVar[tuple[str, ...]] = ("sh_degree_interval", "count_reached")

    def camera(self, data: Dataset, count: int) -> dict[str, Any]:
        """The billboard lies halfway between `near` and `far`."""
        target = data.require_target()
        max_radius = self._max_size(self.max_scale, target, count) * _pixel_size(target)
        distance = max(_DISTANCE, _CAMERA_CLEARANCE * max_radius)
        return super().camera(data, count) | {
            "position": [0, 0, distance],
            "near": distance / 100,
            "far": 2 * distance,
        }


@dataclass(kw_only=True)
class MVPBillboard(BillboardStrategy):
    """Flat tiles, with finer ones in front where the error is.

    A tile's border has no density, and neighbours overlap by one cell. So the first tiles add up to an even
    sheet, and later ones blend into it. The sheet stays in place, so that it has no holes between the pixels.
    """

    min_steps_per_densification: PositiveInt = 10
    init_fraction: PositiveFraction = 0.5
    new_scale: Positive = 0.3
    opaque_density: Positive = 2.0
    """What a ray gathers in a tile of an opaque image. With alpha, an added tile starts empty."""
    density_lr_scale: NonNegative = 10 / 3
    """The learning rate of a voxel's alpha, over that of its colour."""
    border_lr_scale: NonNegative = 0.1
    """The factor on that of a tile's border, whose colours the pixels hardly constrain."""

    OWN_KEYS = (*BillboardStrategy.OWN_KEYS, "step", "fade_scale", "resolution", "seed", "shadow")
    ARRAYS = frozenset({"positions", "quats", "scales", "template"})

    def initialize(
        self, spec: ObjectSpec, data: Dataset, count: int, schedule: Schedule, seed: int
    ) -> Primitive:
        target = data.require_target()
        check_voxels(count * _TILE_SIDE**2, f"count, at {_TILE_SIDE**2} voxels a box")
        # A power of two, so that the samples lie at exact depths.
        step = 2.0 ** math.floor(math.log2(min(_pixel_size(target), _DISTANCE / 64)))
        cells, new = _sheet_cells(target, self.initial_count(count, schedule)), target.pixels.new_tensor
        rows, columns = cells.shape
        cell_size, centers = new(target.size) / new([columns, rows]), cells.nonzero().flip(1) + 0.5
        half_sizes = (cell_size * (_TILE_SIDE - 1) / (2 * _TILE_CORE)).expand_as(centers)
        smoothed = functional.adaptive_avg_pool2d(target.pixels, (rows * _TILE_CORE, columns * _TILE_CORE))
        arrays = self._tiles(target, smoothed, centers * cell_size, half_sizes, step, 0)
        return model_class(spec.type)(spec.with_defaults({"step": step, "fade_scale": 0.0}), arrays)

    def param_groups(self, model: Any, data: Dataset, count: int) -> Groups:
        """Learning rates that keep each tile flat, and the sheet in place."""
        target = data.require_target()
        step, new = model.spec.step, target.pixels.new_tensor
        core = functional.pad(target.pixels.new_ones(_TILE_CORE, _TILE_CORE), [1] * 4)
        colors = core.clamp(min=self.border_lr_scale) * (target.peak * target.median_level)
        # All the tiles over a pixel add to its alpha at once.
        layers = max(count * _TILE_CORE**2 / target.area, 1)
        density = core * (target.has_alpha * self.density_lr_scale / (layers * _TILE_SAMPLES * step))
        in_plane, about_z = new([1, 1, 0]), new([1, 0, 0, 1])

        def movable(axes: Tensor) -> Tensor:
            return torch.mul(axes, model.positions.detach()[:, 2:] > _TILE_SAMPLES * step)

        template_scale = torch.stack([colors] * target.color_channels + [density], -1)
        return {
            "positions": ParamGroup(0.005, lr_scale=lambda: movable(in_plane) * model.scales.detach()[:, 2:]),
            "quats": ParamGroup(0.005, lr_scale=lambda: movable(about_z)),
            "scales": ParamGroup(0.005, lr_scale=lambda: movable(in_plane)),
            "template": ParamGroup(0.003, lr_scale=template_scale, clamp=(0, math.inf)),
        }

    def densify(self, model: Any, state: TrainState, count: int) -> DensifyResult | None:
        target = state.data.require_target()
        if count <= model.count:
            return None
        density, width = error_density(state.residual(), target), target.size[0]
        pixels, sample_density = target.sampler.sample(density, count - model.count, state.seed, state.stage)
        cell_width = model.scales[0, 0] * (2 * _TILE_CORE / (_TILE_SIDE - 1) / _pixel_size(target))
        # At the smallest size, the voxels lie on the pixels' centres.
        half_sizes = (
            (self.new_scale / sample_density.sqrt()).minimum(cell_width / 3).clamp(min=(_TILE_SIDE - 1) / 2)
        )
        centers, half_sizes = (
            torch.stack([pixels % width, pixels // width], 1).float(),
            half_sizes[:, None].expand(-1, 2),
        )
        return DensifyResult(
            added=self._tiles(target, target.pixels, centers, half_sizes, model.spec.step, state.stage)
        )

    def _tiles(
        self, target: TargetImage, image: Tensor, centers: Tensor, half_sizes: Tensor, step: float, stage: int
    ) -> Tensors:
        """Tiles with the image's values, from centres and half-sizes in pixels."""
        new, pixel = image.new_tensor, _pixel_size(target)
        size, axis = new(target.size), torch.linspace(-1, 1, _TILE_SIDE, device=image.device)
        lattice = torch.stack(torch.meshgrid(axis, -axis, indexing="xy"), -1).flatten(0, 1)  # a box has y up
        coords = (centers[:, None] + lattice * half_sizes[:, None]) * (2 / size) - 1
        values = functional.grid_sample(image[None], coords[None], padding_mode="border", align_corners=False)
        values = values[0].movedim(0, -1).unflatten(1, (1, _TILE_SIDE, _TILE_SIDE))
        if target.has_alpha:
            colors, opacities = (
                values[..., :-1] / values[..., -1:].clamp(min=1e-3),
                values[..., -1] * (stage == 0),
            )
        else:
            colors, opacities = values, torch.full_like(values[..., 0], self.opaque_density)
        filled = (lattice.abs() < 1) | ((coords.abs() > 1) & (stage == 0))  # the sheet runs past the image
        densities = opacities * filled.all(-1).view(-1, 1, _TILE_SIDE, _TILE_SIDE) / (_TILE_SAMPLES * step)
        xy = (centers - size / 2) * new([pixel, -pixel])
        return {
            "positions": functional.pad(xy, (0, 1), value=(_TILE_SAMPLES * stage + 0.5) * step),
            "quats": new([1, 0, 0, 0]).repeat(len(centers), 1),
            "scales": functional.pad(half_sizes * pixel, (0, 1), value=_TILE_SAMPLES / 2 * step),
            "template": torch.cat([colors, densities[..., None]], -1),
        }


def _sheet_cells(target: TargetImage, max_count: int) -> Tensor:
    """Which cells of a grid have a first tile: those with a pixel that counts, and at most that many.

    The cells are about square, and their voxels are no finer than the pixels.
    """
    (width, height), mask = target.size, target.pixels.new_ones(1, 1) if target.mask is None else target.mask
    cells = max_count * width * height // target.area
    while True:
        columns = min(max(round(math.sqrt(cells * width / height)), 1), cells, math.ceil(width / _TILE_CORE))
        rows = min(cells // columns, math.ceil(height / _TILE_CORE))
        occupied = functional.adaptive_max_pool2d(mask[None], (rows, columns))[0] > 0
        if occupied.sum() <= max_count:
            return occupied
        cells = int(rows * columns * 0.9)  # too many lie along the edge of a mask


def _pixel_size(target: TargetImage) -> float:
    """The world units that a pixel spans."""
    return _HEIGHT / target.size[1]


def _low_discrepancy(rows: Tensor, stride: float) -> Tensor:
    """A number from 0 to 1 for each row, given an irrational stride."""
    return (torch.arange(len(rows), dtype=torch.float64, device=rows.device) * stride).frac().float()
