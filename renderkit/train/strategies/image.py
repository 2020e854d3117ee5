"""The strategies for one image: their base, and those of the 2D types."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from renderkit.errors import InputError
from renderkit.ops.native import kernels, launch_context, to_dlpack
from renderkit.primitives import model_class
from renderkit.primitives.base import Primitive, Tensors
from renderkit.primitives.fields import Fraction, NonNegative, ObjectSpec, Positive
from renderkit.scene.module import Scene, get_color_space
from renderkit.train.data import Dataset
from renderkit.train.param_groups import Groups, update_groups
from renderkit.train.pixel_sampling import edge_density, error_density
from renderkit.train.schedule import Schedule
from renderkit.train.strategies.base import (
    Beta,
    Densifications,
    DensifyResult,
    Flag,
    NonNegativeInt,
    PositiveFraction,
    PositiveInt,
    PresetStrategy,
    Strategy,
    TrainState,
)
from renderkit.train.target_image import TargetImage

# The columns (x, y, a, b, c) that come before a packed Gaussian's channels.
SHAPE_COLUMNS = 5


@dataclass(kw_only=True)
class WarmRestarts(Strategy):
    """The schedule of every fit to one image: Adam with a short memory, restarted at each densification."""

    densifications: Densifications = 0
    densify_start: Fraction = 0.0
    short_run_power: NonNegative = 0.0
    restarts: Flag = True
    warmup: Fraction = 0.07
    hold: Fraction = 0.43
    beta2: Beta = 0.95


@dataclass(kw_only=True)
class ImageStrategy(WarmRestarts, PresetStrategy):
    """Starts with some of the primitives, denser along edges, and adds the rest where the error is."""

    silhouette_gradients: Flag = False
    init_fraction: PositiveFraction = 0.3
    """The fraction of the count that is there from the start."""
    count_power: Positive = 1.0
    """The primitives that have been added go with the fraction of the densifications to this power."""

    UNUSED: ClassVar[tuple[str, ...]] = (*PresetStrategy.UNUSED, "count_reached")

    def initial_count(self, count: int, schedule: Schedule) -> int:
        return max(round(count * self.init_fraction), 1) if schedule.starts else count

    def count_at(self, schedule: Schedule, stage: int, initial: int, final: int) -> int:
        added = math.pow(stage / len(schedule.starts), self.count_power)
        return max(round(final * (self.init_fraction + (1 - self.init_fraction) * added)), initial)


@dataclass(kw_only=True)
class Gaussians2DStrategy(ImageStrategy):
    """Adds 2D Gaussians that together render the target at first, and later take away the residual.

    They are spawned as the fused step packs them: rows of (x, y, a, b, c, channels...), as `Gaussian` in
    csrc/gaussians2d/fit_math.h. The channels are over the target's peak, so brightness does not matter.
    """

    densifications: Densifications = 7
    min_steps_per_densification: PositiveInt = 6
    densify_stop: Fraction = 0.5
    warmup: Fraction = 0.1
    hold: Fraction = 0.6
    init_fraction: PositiveFraction = 0.056
    count_power: Positive = 1.5
    edge_floor: NonNegative = 0.03
    """The fraction of the mean density that flat areas get at the start."""
    init_scale: Positive = 0.46
    """A primitive's size at the start, over the local spacing."""
    new_scale: Positive = 0.52
    """An added primitive's size, over the local spacing of those that are added with it."""
    max_scale: Positive = 4.0
    """The largest size, in mean spacings of the finished fit. A few huge primitives would cost the most."""
    new_max_scale: Positive = 0.42
    """The largest size that one is added with, likewise."""
    fused_position_lr: NonNegative = 0.08
    """The fused step's learning rate for positions, in sigmas."""
    fused_shape_lr: NonNegative = 0.098
    """The same for stretch and shear."""
    fused_luma_lr: NonNegative = 0.007
    """The same for luma and alpha, in the image's peaks."""
    fused_chroma_lr: NonNegative = 0.0028
    """The same for chroma."""
    fused_full_lr_area: Positive = 0.18
    """Steps shrink once the product of a Gaussian's sigmas passes this fraction of the area for each."""
    fused_long_run_power: NonNegative = 0.25
    """Those rates but chroma's fall with (steps / 1,000) to this power, from 1,000 to 8,000 steps."""
    fused_beta1: Beta = 0.89
    """The fused step's `beta1`."""
    fused_beta2: Beta = 0.88
    """The fused step's `beta2`."""
    subpixel_interval: NonNegativeInt = 12
    """One step in this many comes with a subpixel step, which fits between the pixels; 0 for none."""
    subpixel_weight: NonNegative = 2.0
    """Its weight in the loss where the image is flat. A pixel has 1."""
    subpixel_edge_weight: NonNegative = 0.1
    """Its weight at an edge, where interpolation is a guess."""
    subpixel_contrast: Positive = 0.01
    """The difference between neighbours, in the image's peaks, at which the weight is midway."""

    OWN_KEYS: ClassVar[tuple[str, ...]] = ("size", "opaque")

    def initialize(
        self, spec: ObjectSpec, data: Dataset, count: int, schedule: Schedule, seed: int
    ) -> Primitive:
        target = data.require_target()
        spec = spec.with_defaults({"size": target.size, "opaque": not target.has_alpha})
        density = edge_density(target, self.edge_floor)
        samples = target.sampler.sample(density, self.initial_count(count, schedule), seed, 0)
        packed = _spawn(samples, target.normalized, self.init_scale, self.sigma_range(spec, target, count), 1)
        return model_class(spec.type)(spec, unpack_gaussians(packed, target))

    def sigma_range(self, spec: Any, target: TargetImage, count: int) -> tuple[float, float]:
        return spec.min_sigma, max(self.max_scale * math.sqrt(target.area / count), 2 * spec.min_sigma)

    def param_groups(self, model: Primitive, data: Dataset, count: int) -> Groups:
        clamp = self.sigma_range(model.spec, data.require_target(), count)
        return update_groups(super().param_groups(model, data, count), scales={"clamp": clamp})

    def can_densify(self, scene: Scene, model: Any, data: Dataset) -> bool:
        target = data.require_target()
        layout = model.canvas, model.spec.opaque, model.colors.shape[1], model.spec.transform.is_identity
        expected = target.size, not target.has_alpha, target.color_channels, True
        return layout == expected and model.count > 0 and not get_color_space(scene).transforms

    def spawn(self, model: Any, state: TrainState, number: int) -> Tensor:
        """That many packed Gaussians, where the error is."""
        target = state.data.require_target()
        residual, min_sigma = state.residual(), model.spec.min_sigma
        samples = target.sampler.sample(error_density(residual, target), number, state.seed, state.stage)
        max_sigma = max(self.new_max_scale * math.sqrt(target.area / state.max_count), min_sigma)
        return _spawn(samples, residual, self.new_scale, (min_sigma, max_sigma), -1)

    def densify(self, model: Primitive, state: TrainState, count: int) -> DensifyResult | None:
        if count <= model.count:
            return None
        added = unpack_gaussians(self.spawn(model, state, count - model.count), state.data.require_target())
        return DensifyResult(added={"alphas": torch.ones_like(added["angles"])} | added)  # unread if opaque


def _spawn(
    samples: tuple[Tensor, Tensor], values: Tensor, scale: float, sigma_range: tuple[float, float], sign: int
) -> Tensor:
    """Packed Gaussians that together render `sign * values`. One that stands alone renders 0.6 of it."""
    packed = values.new_empty(len(samples[0]), SHAPE_COLUMNS + len(values))
    pixels, sample_density = map(to_dlpack, samples)
    arrays = pixels, sample_density, to_dlpack(values), to_dlpack(packed)
    gain = sign / (2 * math.pi * scale**2)
    kernels.gaussians2d.spawn(launch_context(values.device), *arrays, scale, *sigma_range, gain)
    return packed


def unpack_gaussians(packed: Tensor, target: TargetImage) -> Tensors:
    """The model's arrays for packed Gaussians."""
    arrays = unpack_arrays(packed, target.channel_scale)
    channels = arrays["colors"]
    return arrays | {"colors": channels[:, :-1], "alphas": channels[:, -1]} if target.has_alpha else arrays


def unpack_arrays(packed: Tensor, channel_scale: Tensor) -> Tensors:
    """The same with all the channels in `colors`, each times its scale."""
    rows = {"means": (2,), "scales": (2,), "angles": (), "colors": (len(channel_scale),)}
    arrays = {key: packed.new_empty(len(packed), *row) for key, row in rows.items()}
    _convert(arrays, packed, channel_scale, unpack=True)
    return arrays


def pack_gaussians(arrays: Tensors, target: TargetImage) -> Tensor:
    """The inverse of `unpack_gaussians`."""
    if target.has_alpha:
        arrays = arrays | {"colors": torch.cat([arrays["colors"], arrays["alphas"][:, None]], 1)}
    packed = target.pixels.new_empty(len(arrays["means"]), SHAPE_COLUMNS + len(target.pixels))
    _convert(arrays, packed, target.channel_scale, unpack=False)
    return packed


def _convert(arrays: Tensors, packed: Tensor, channel_scale: Tensor, *, unpack: bool) -> None:
    means, scales, angles, colors = (
        to_dlpack(arrays[key].detach().contiguous()) for key in ("means", "scales", "angles", "colors")
    )
    kernels.gaussians2d.pack(
        launch_context(packed.device), means, scales, angles, colors, to_dlpack(channel_scale),
        to_dlpack(packed), unpack,
    )  # fmt: skip


@dataclass(kw_only=True)
class HashGridStrategy(WarmRestarts, PresetStrategy):
    """Has all the table's rows from the start."""

    init_amplitude: NonNegative = 1e-4
    """The bound on the table's values at the start. It is almost flat, as in Müller et al. (2022)."""

    OWN_KEYS: ClassVar[tuple[str, ...]] = ("size", "offsets")

    def initialize(self, spec: Any, data: Dataset, count: int, schedule: Schedule, seed: int) -> Primitive:
        from renderkit.primitives.hashgrid.layout import resolve_layout
        from renderkit.primitives.hashgrid.model import FEATURES, HashGrid, random_decoder

        target = data.require_target()
        try:
            spec = resolve_layout(
                spec.model_copy(update={"size": target.size, "levels": min(spec.levels, count)}), count
            )
        except ValueError as error:
            raise InputError(str(error)) from error
        rng = np.random.RandomState(seed)
        values = random_decoder(rng, spec.levels, len(target.pixels))
        values["table"] = rng.uniform(-self.init_amplitude, self.init_amplitude, (count, FEATURES))
        arrays = {key: torch.from_numpy(array).float().to(data.device) for key, array in values.items()}
        arrays["output_weights"] *= target.channel_scale[:, 0]
        arrays["output_biases"] += target.channel_scale[:, 0, 0] * (target.median_level / 2)
        return HashGrid(spec, arrays)

    def can_densify(self, scene: Scene, model: Primitive, data: Dataset) -> bool:
        return False
