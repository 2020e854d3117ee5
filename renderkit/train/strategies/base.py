"""`Strategy`: a fit's schedule, parameter groups and densification, as a dataclass of hyperparameters."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, Self

import torch
from pydantic import Field
from torch import Tensor

from renderkit.ops.native import kernels
from renderkit.primitives.base import Primitive
from renderkit.primitives.fields import Fraction, NonNegative, ObjectSpec, Positive
from renderkit.scene.module import Scene
from renderkit.train.data import Dataset
from renderkit.train.optim import ParamGroup
from renderkit.train.param_groups import Groups, default_param_groups, length_unit, update_groups
from renderkit.train.schedule import Schedule

Beta = Annotated[float, Field(strict=True, ge=0, lt=1)]
PositiveFraction = Annotated[float, Field(strict=True, gt=0, le=1)]
PositiveInt = Annotated[int, Field(strict=True, ge=1, le=10**9)]
NonNegativeInt = Annotated[int, Field(strict=True, ge=0, le=10**9)]
Densifications = Annotated[int, Field(strict=True, ge=0, le=10_000)]
Flag = Annotated[bool, Field(strict=True)]

# Queues one step's position noise. It takes the launch context, a seed, the progress and a factor.
NoiseInjector = Callable[[kernels.Device, int, float, float], None]

# The keys of a block of points or spheres that initialisation chooses, on any data.
CLOUD_KEYS = ("origin", "radius", "radius_units", "max_count", "shading", "light")

# A fit of this many views has the learning rates as they stand.
_REFERENCE_VIEWS = 6000
# What is left of an image's learning rates at the end, if the schedule itself does not lower them.
_IMAGE_LR_FINAL_FACTOR = 0.01


@dataclass(frozen=True)
class TrainState:
    """What a strategy may read of a fit."""

    data: Dataset
    step: int
    """The steps taken so far."""
    progress: float
    """From 0 at the start of the fit to 1 at its end."""
    stage: int
    """The densifications so far, counting one that is under way."""
    densifications: int
    max_count: int
    """The count that the object is to reach."""
    seed: int
    grad_norms: Callable[[str], Tensor]
    """Gives, for an array's key, the root mean square of each row's recent gradient norms."""
    residual: Callable[[], Tensor]
    """Gives an image's render minus its target, as `(C, H, W)`, with the colours over the target's peak."""

    @cached_property
    def generator(self) -> torch.Generator:
        """A generator on the device that depends only on the seed and the step's stage."""
        return torch.Generator(self.data.device).manual_seed(self.seed << 16 | self.stage)


@dataclass(frozen=True)
class DensifyResult:
    """An object's new rows: old ones that stay, with their optimiser state, and then added ones."""

    kept: Tensor | None = None
    """Indices or a boolean mask. None keeps all."""
    added: Mapping[str, Tensor] | None = None
    """Rows for each of the object's arrays, by key. None adds none."""


@dataclass(kw_only=True)
class Strategy:
    """Trains the primitives that there are. A subclass densifies them, by overriding `densify`."""

    densifications: Densifications = 60
    """The most times that primitives are added, split or relocated. With 0, all are there from the start."""
    min_steps_per_densification: PositiveInt = 30
    """A shorter fit has fewer densifications."""
    densify_start: Fraction = 0.02
    """The progress at the first densification; with 0, that is one interval into the fit."""
    densify_stop: Fraction = 0.7
    """The progress by which densification has ended."""
    count_reached: Fraction = 0.45
    """The progress at which the count is reached. Each densification multiplies it by the same factor."""
    lr_scale: Positive = 1.0
    """A factor on all learning rates, but for those of opacities."""
    short_run_power: NonNegative = 0.5
    """That factor also goes with (6,000 / views seen) to this power, within the next two keys."""
    long_run_min_scale: Positive = 0.5
    """The least that this makes of a long fit's learning rates."""
    short_run_max_scale: Positive = 4.0
    """The most that it makes of a short one's."""
    restarts: Flag = False
    """Whether each stage between densifications has its own warm-up and decay, and starts Adam from rest."""
    warmup: Fraction = 0.0
    """The fraction of the fit, or of a stage, in which the learning rates rise from 0."""
    warmup_steps: NonNegativeInt = 0
    """They also rise from 0 over this many first steps, so that a short fit leaves trained values intact."""
    hold: Fraction = 1.0
    """The part of a fit or stage after which they fall linearly to 0, or between stages to `stage_end`."""
    stage_end: Fraction = 0.5
    """What is left of the learning rates at the end of a stage."""
    beta1: Beta = 0.9
    """The decay of Adam's first moment."""
    beta2: Beta = 0.999
    """The decay of Adam's second moment."""
    sh_degree_interval: Fraction = 0.0
    """The progress after which each further SH degree is trained, if the SH start at zero."""
    silhouette_gradients: Flag = True
    """Whether the silhouettes of solid spheres get an estimated gradient."""

    MODIFIES: ClassVar[tuple[str, ...]] = ()
    """The arrays whose values `densify` changes, and which therefore cannot be frozen."""
    UNUSED: ClassVar[tuple[str, ...]] = ()
    """The inherited fields that have no effect here, and so are no keys of `fit.strategy`."""

    def param_groups(self, model: Primitive, data: Dataset, count: int) -> Groups:
        """A `ParamGroup` for each array that is trained, by key. It is called once, before the first step."""
        groups = default_param_groups(model, data)
        if data.target and self.hold == 1:
            return update_groups(
                groups, **{key: {"lr_final_factor": _IMAGE_LR_FINAL_FACTOR} for key in groups}
            )
        return groups

    def densify(self, model: Primitive, state: TrainState, count: int) -> DensifyResult | None:
        """Chooses an object's new rows, or None to change nothing. The schedule asks for `count` of them."""
        return None

    def post_step(self, model: Primitive, state: TrainState) -> None:
        """Runs after each optimiser step, and may change the object's arrays in place.

        Overriding it makes each step wait for the device.
        """

    def noise_injector(
        self, model: Primitive, data: Dataset, groups: Groups, skip: Tensor
    ) -> NoiseInjector | None:
        """A kernel that follows each optimiser step without waiting for it, and heeds Adam's `skip`."""
        return None

    def exposure_group(self, data: Dataset) -> ParamGroup | None:
        """The group of the views' exposures, if those are trained without `fit.refine`."""
        return None

    def for_geometry(self) -> Self:
        """The strategy for a fit with `fit.geometry`."""
        return self

    def has_random_background(self) -> bool:
        """Whether opaque photos are trained over random backgrounds, as those with alpha always are."""
        return False

    def downscale_at(self, progress: float, side: int) -> float:
        """The factor by which a step downscales a photo whose longer side has this many pixels."""
        return 1.0

    def for_background(self, data: Dataset, background: list[float] | None) -> Self:
        """The strategy for a scene with this background colour."""
        return self

    def schedule(self, views: int | None, count: int) -> Schedule:
        """The schedule of a fit that sees this many views in all. None is a fit that only time limits."""
        start, span = self.densify_start, self.densify_stop - self.densify_start
        at_start = start > 0  # whether the first densification is at `start`, or one interval later
        number = min(
            self.densifications, views // self.min_steps_per_densification + at_start if views else 10**9
        )
        number = number if at_start else max(min(number, count - 1), 0)
        interval = span / max(number, 1)
        if self.restarts and views:  # whole steps: a ragged warm-up costs a short fit 0.3 dB
            interval = max(round(views * interval), 1) / views
        scale = math.pow(_REFERENCE_VIEWS / (views or _REFERENCE_VIEWS), self.short_run_power)
        return Schedule(
            tuple(start + (index + (not at_start)) * interval for index in range(number)),
            self.lr_scale * min(max(scale, self.long_run_min_scale), self.short_run_max_scale),
            self.restarts, self.warmup, self.hold, self.stage_end,
            self.warmup_steps / (views or _REFERENCE_VIEWS),
        )  # fmt: skip

    def count_at(self, schedule: Schedule, stage: int, initial: int, final: int) -> int:
        """The count that an object is to have in a stage."""
        stages_to_final = max(sum(start < self.count_reached for start in schedule.starts), 1)
        return round(math.pow(final / max(initial, 1), min(stage / stages_to_final, 1)) * max(initial, 1))


@dataclass(kw_only=True)
class FineTuning(Strategy):
    """Trains a scene that keeps its primitives on views with cameras."""

    densifications: Densifications = 0
    short_run_power: NonNegative = 0.0
    warmup_steps: NonNegativeInt = 100
    hold: Fraction = 0.3
    fine_size: Positive = 0.005
    """An object whose median scale or radius is k times this has k times the learning rates for
    its positions and colours. So large primitives can cross a scene, and a trained splat keeps its detail.
    """
    coarse_max_scale: Positive = 20.0
    """The largest such k."""

    def param_groups(self, model: Primitive, data: Dataset, count: int) -> Groups:
        groups, arrays = super().param_groups(model, data, count), model.arrays()
        if not model.count or getattr(model, "in_pixels", False):
            return groups
        size = arrays["radii" if "radii" in arrays else "scales"].abs().median().item() / length_unit(
            model, data
        )
        factor = min(max(size / self.fine_size, 1), self.coarse_max_scale)
        return {
            key: replace(group, lr=group.lr * factor) if key in ("means", "positions", "colors") else group
            for key, group in groups.items()
        }


@dataclass(kw_only=True)
class PresetStrategy(Strategy, ABC):
    """The default for one type on one kind of dataset, which also initialises an object from the data."""

    silhouette_gradients: Flag = False

    ALIAS: ClassVar[str] = ""
    """What `fit.strategy.name` calls it, if its type has several."""
    OWN_KEYS: ClassVar[tuple[str, ...]] = ("up", "transform")
    """The keys of an object's block, besides its arrays, that initialisation chooses."""
    UNUSED: ClassVar[tuple[str, ...]] = ("sh_degree_interval", "silhouette_gradients")

    @abstractmethod
    def initialize(
        self, spec: ObjectSpec, data: Dataset, count: int, schedule: Schedule, seed: int
    ) -> Primitive:
        """An object that this schedule's densifications take to `count` primitives."""

    def for_trained_model(self) -> Self:
        """The strategy without what only a rough start needs."""
        return self

    def camera(self, data: Dataset, count: int) -> dict[str, Any]:
        """The keys of the scene's camera that such an object needs."""
        return {}

    @abstractmethod
    def can_densify(self, scene: Scene, model: Primitive, data: Dataset) -> bool:
        """Whether a scene's one object is laid out as `densify` takes it to be."""
