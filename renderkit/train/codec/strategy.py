"""The hyperparameters and the schedule of a fit to a number of bits, and its matching pursuit."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from renderkit.geometry.sim3 import Float64Array
from renderkit.limits import MAX_STEPS
from renderkit.ops.native import kernels, launch_context, to_dlpack
from renderkit.primitives.base import Primitive
from renderkit.primitives.fields import Fraction, NonNegative, ObjectSpec, Positive
from renderkit.primitives.gaussians2d.model import Gaussians2D
from renderkit.train.data import Dataset
from renderkit.train.param_groups import Groups, default_param_groups
from renderkit.train.schedule import Schedule
from renderkit.train.strategies.base import (
    Beta,
    Densifications,
    NonNegativeInt,
    PositiveFraction,
    PositiveInt,
)
from renderkit.train.strategies.image import SHAPE_COLUMNS, Gaussians2DStrategy

# Quantisation takes several stages, so that the size can be corrected between them.
ROUNDING_STAGES = 3
# Even a short fit grows over this many stages. Gaussians of all sizes at once would overshoot.
_MIN_GROWTH_STAGES = 5


@dataclass(kw_only=True)
class CodecStrategy(Gaussians2DStrategy):
    """Adds Gaussians by matching pursuit, prunes those that do not pay for their bits, and rounds the rest.

    Amplitudes are those of Gaussians of unit L2 norm, in quantisation steps.
    """

    densifications: Densifications = 33
    min_steps_per_densification: PositiveInt = 12
    densify_stop: Fraction = 0.72
    warmup: Fraction = 0.3
    hold: Fraction = 0.82
    stage_end: Fraction = 0.6
    count_power: Positive = 3.8
    """While they grow, the bits go with the densifications to this power."""
    max_scale: Positive = 5.5
    fused_position_lr: NonNegative = 0.21
    fused_shape_lr: NonNegative = 0.19
    fused_luma_lr: NonNegative = 0.15
    """The same for the first channel's amplitude, as a fraction of the norm."""
    fused_chroma_lr: NonNegative = 0.056
    """The same for the later channels."""
    fused_full_lr_area: Positive = 1.7
    fused_beta1: Beta = 0.915
    fused_beta2: Beta = 0.96
    subpixel_interval: NonNegativeInt = 8
    subpixel_contrast: Positive = 0.015
    growth_fraction: PositiveFraction = 0.22
    """The fraction of the densifications over which the bits grow to the whole budget."""
    surplus: NonNegative = 1.2
    """A densification adds this fraction more than the budget holds, and the weakest are then pruned."""
    final_surplus: NonNegative = 0.08
    """What that falls to by the last one."""
    pursuit_sigma: Positive = 0.66
    """A new Gaussian's sigma, in the pixels of its level of the pyramid."""
    pursuit_gain: Positive = 0.65
    """Its colour, over the least-squares one."""
    pursuit_level_gain: Positive = 2.4
    """The factor on a candidate's score for each level. Its true gain goes with 4."""
    pursuit_temperature: NonNegative = 0.38
    """The Gumbel noise on the log scores, which keeps a failed candidate from coming back each time."""
    weak_quantile: Fraction = 0.27
    """Rate control moves the quantisation step so that this quantile of the amplitudes is the next key."""
    weak_amplitude: Positive = 2.47
    """The amplitude of a weak Gaussian."""
    step_gain: PositiveFraction = 0.5
    """The part of the way, in logs, that the step moves at each densification."""
    rate_weight: NonNegative = 0.3
    """The rate term's weight on the log of the amplitude's norm, in squared steps."""
    rate_floor: Positive = 0.55
    """The amplitude under which that levels off."""
    chroma_rate_weight: NonNegative = 0.09
    """Its weight on the log of each later channel's amplitude."""
    chroma_rate_floor: Positive = 0.22
    """The amplitude under which that levels off."""
    area_rate_weight: NonNegative = 0.03
    """Its weight on minus the log of the area, as a larger Gaussian's position takes fewer bits."""
    ratio_rate_weight: NonNegative = 0.044
    """Its weight on the log of the ratio of the sigmas."""
    lr_amplitude: Positive = 7.0
    """Over this amplitude, learning rates fall with the amplitude to the power of the next key."""
    lr_amplitude_power: NonNegative = 0.3
    """The power with which they fall."""
    rounding_start: Fraction = 0.81
    """The progress at which quantisation starts."""
    rounding_lr_scale: Positive = 0.53
    """A factor on the learning rates from then on."""
    rounding_rate_scale: NonNegative = 0.9
    """A factor on the rate term from then on."""
    first_tolerance: Positive = 0.18
    """A Gaussian is rounded and frozen once its squared distance to the lattice, in steps, is under this."""
    last_tolerance: Positive = 0.8
    """What that tolerance rises to."""

    UNUSED: ClassVar[tuple[str, ...]] = (
        *Gaussians2DStrategy.UNUSED, "densify_start", "restarts", "init_fraction", "edge_floor", "init_scale",
        "new_scale", "new_max_scale", "fused_long_run_power",
    )  # fmt: skip

    def initialize(
        self, spec: ObjectSpec, data: Dataset, count: int, schedule: Schedule, seed: int
    ) -> Primitive:
        """An object with no Gaussians. The back end adds them all."""
        target = data.require_target()
        rows = {
            "means": (2,),
            "scales": (2,),
            "angles": (),
            "colors": (target.color_channels,),
        }
        if target.has_alpha:
            rows["alphas"] = ()
        spec = spec.with_defaults({"size": target.size, "opaque": not target.has_alpha})
        return Gaussians2D(spec, {key: target.pixels.new_zeros(0, *row) for key, row in rows.items()})

    def param_groups(self, model: Primitive, data: Dataset, count: int) -> Groups:
        return default_param_groups(model, data)  # only their names count: the fused step has its own rates

    def schedule(self, views: int | None, count: int) -> Schedule:
        """The last densification only prunes. The stage after it settles, and the further ones round."""
        steps = (views or MAX_STEPS) * self.densify_stop
        affordable = max(steps / self.min_steps_per_densification, min(steps / 2, _MIN_GROWTH_STAGES))
        densifications = max(min(self.densifications, int(affordable)), 1)
        growing = np.linspace(0, self.densify_stop, densifications + 1)[1:]
        start = max(self.rounding_start, self.densify_stop)
        rounding = np.linspace(start, 1, ROUNDING_STAGES, endpoint=False)
        return replace(super().schedule(views, count), starts=(*growing.tolist(), *rounding.tolist()))

    def budget_fraction(self, stage: int, stages: int) -> float:
        """The fraction of the budget that is left at the end of one of the `stages` that add Gaussians."""
        return math.pow(min((stage + 1) / self._growth_stages(stages), 1), self.count_power)

    def surplus_at(self, stage: int, stages: int) -> float:
        ends = [self.surplus, self.final_surplus]
        return float(np.interp(stage + 1, [self._growth_stages(stages), stages], ends))

    def _growth_stages(self, stages: int) -> float:
        return max(self.growth_fraction * stages, min(_MIN_GROWTH_STAGES, stages - 1), 1)

    def tolerances(self, progress: Float64Array) -> Float64Array:
        """The tolerance for rounding at each progress of the rounding stages."""
        ends = [self.first_tolerance, self.last_tolerance]
        return np.interp(progress, [self.rounding_start, 1], ends)

    def pursue(self, residual: Tensor, number: int, max_sigma: float, seed: int, *, exact: bool) -> Tensor:
        """Up to that many packed Gaussians that take away most of the residual, best first.

        If `exact`, they are the very best, with their least-squares colours.
        """
        (channels, height, width), ctx = residual.shape, launch_context(residual.device)
        largest = min(max_sigma / self.pursuit_sigma, max(width, height))
        levels = max(math.floor(math.log2(largest)), 0) + 1
        priorities, scratch = map(
            residual.new_empty, kernels.gaussians2d.pyramid_sizes(channels, width, height, levels)
        )
        level_gain, temperature = (4, 0) if exact else (self.pursuit_level_gain, self.pursuit_temperature)
        kernels.gaussians2d.rank_atoms(
            ctx, to_dlpack(residual), levels, to_dlpack(scratch), level_gain, temperature, seed % 2**32,
            to_dlpack(priorities),
        )  # fmt: skip
        atoms = torch.topk(priorities, min(number, len(priorities))).indices
        packed = residual.new_empty(len(atoms), SHAPE_COLUMNS + channels)
        kernels.gaussians2d.spawn_atoms(
            ctx, to_dlpack(residual), levels, to_dlpack(scratch), to_dlpack(atoms), self.pursuit_sigma,
            1 if exact else self.pursuit_gain, to_dlpack(packed),
        )  # fmt: skip
        return packed
