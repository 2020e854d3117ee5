"""The back end of a fit with `bpp`: the fused step with a rate term, which ends on the file's lattice."""

import math
import time
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from renderkit.errors import InputError
from renderkit.geometry.sim3 import Float64Array
from renderkit.io.g2d import MAX_CELL, G2dHeader
from renderkit.io.images.buffer import Floats
from renderkit.limits import MAX_BPP, MAX_COUNT, MAX_STEPS
from renderkit.ops.native import kernels
from renderkit.primitives.gaussians2d import codec
from renderkit.train.backend import Problem
from renderkit.train.codec.color import color_transform, from_coded, to_coded
from renderkit.train.codec.rate_control import TYPICAL_BITS, RateModel, longest_prefix
from renderkit.train.codec.strategy import ROUNDING_STAGES, CodecStrategy
from renderkit.train.config import OptionError
from renderkit.train.fused.packed import TOLERANCE, FusedBackend
from renderkit.train.strategies.image import SHAPE_COLUMNS, unpack_arrays
from renderkit.train.target_image import TargetImage

# The range of the quantisation step. The finest is over the image's level, and far under 8 bits' own.
_MIN_STEP, _MAX_STEP = 2.0**-12, 2.0**16
# The mean number of Gaussians in a cell, and the most Gaussians over the expected number.
_PER_CELL, _CAPACITY = 0.65, 3
# Rounding starts this far over the budget, as it is cheaper to prune than to add.
_ROUNDING_MARGIN = 1.003
# The last search may add this fraction more Gaussians, and at least a few.
_SPARE_FRACTION, _MIN_SPARE = 0.25, 64


class CodecBackend(FusedBackend):
    """Fits Gaussians in the file's colour basis. `encode` gives the file, at any step."""

    strategy: CodecStrategy

    def __init__(self, problem: Problem, views: int | None) -> None:
        super().__init__(problem, views)
        assert problem.config.bpp
        target, image = self.target, self.target.source.image
        self.budget = math.floor(problem.config.bpp * math.prod(target.size) / 8)
        """In bytes."""
        self._expected = min(max(round(8 * self.budget / TYPICAL_BITS), 1), target.area, MAX_COUNT // 4)
        cell = min(max(round(math.sqrt(_PER_CELL * target.area / self._expected)), 1), MAX_CELL)
        colors = *color_transform(target), target.peak
        self._header = G2dHeader(target.size, *colors, 1.0, cell, image.profile, image.emissive)
        self._pixels = to_coded(target.normalized, self._header)
        self._min_step = _MIN_STEP * target.median_level
        self._capacity = _CAPACITY * self._expected + _MIN_SPARE
        self._overhead, self._densified_at = least_bytes(target), 0
        if self._overhead > self.budget:
            raise _too_small_error(target, self.budget, self._overhead)
        if problem.config.time:
            self._plan_for_time(problem.config.time)

        first = self._pursue(-self._pixels, self._planned_count(self._expected * self._fraction(0)))
        weakest = _amplitudes(first).min().item()
        self.rate = RateModel(max(weakest / self.strategy.weak_amplitude, self._min_step))
        self._restart(first, first.new_zeros(len(first), dtype=torch.int32))

    def _plan_for_time(self, seconds: float) -> None:
        """Plans no more stages than there will be steps for. A step takes about as long as one pursuit."""
        began = time.perf_counter()
        self._pursue(self._pixels, self._expected).cpu()
        steps = math.ceil(seconds / (time.perf_counter() - began))
        self._plan(self.initial_count, min(steps, self.views or MAX_STEPS))

    @property
    def header(self) -> G2dHeader:
        return replace(self._header, step=float(np.float32(self.rate.step)))

    @property
    def _adding_stages(self) -> int:
        """The first stages, which each start with new Gaussians."""
        return len(self.schedule.starts) - ROUNDING_STAGES

    @property
    def _is_rounding(self) -> bool:
        return self.stage > self._adding_stages

    def densify(self, count: int, progress: float) -> None:
        """Prunes to the last stage's part of the budget, and adds Gaussians for this stage's."""
        adds, budget = self.stage < self._adding_stages, 8 * (self.budget - self._overhead)
        if adds and self._has_too_few_steps():
            return
        self._densified_at = self.step
        bits = budget * (self._fraction(self.stage - 1) if adds else _ROUNDING_MARGIN)
        amplitudes, order = _amplitudes(self.gaussians).sort(descending=True, stable=True)
        ranked = amplitudes.cpu().numpy()
        self._update_rate(ranked, order, bits)
        order = order[: self.rate.affordable(ranked, bits)]
        gaussians, frozen = self.gaussians[order], self._frozen[order]
        if adds:
            spent = self.rate.bits(ranked[: len(order)])[-1] if len(order) else 0
            missing = max(budget * self._fraction(self.stage) - spent, 0) / TYPICAL_BITS
            number = self._planned_count(len(order) + missing) - len(order)
            gaussians = torch.cat([gaussians, self._pursue(self._native_residual(), number)])
            frozen = frozen.new_zeros(len(gaussians))
        self._restart(gaussians, frozen)

    def _has_too_few_steps(self) -> bool:
        """Whether a schedule that follows the clock has left the last Gaussians too few steps to settle."""
        planned = (self.views or 0) * self.schedule.starts[0]
        needed = min(self.strategy.min_steps_per_densification, planned) / 2
        return bool(self.problem.config.time) and self.step - self._densified_at < needed

    def _update_rate(self, ranked: Floats, order: Tensor, bits: float) -> None:
        """Calibrates the rate model and moves its step. `ranked` has the amplitudes, in falling `order`."""
        strategy, is_late = self.strategy, self.stage >= self._adding_stages
        kept = self.rate.affordable(ranked, bits)
        if kept and (is_late or self.stage == self._adding_stages // 2):
            measured = len(self._file(self.gaussians[order[:kept]].cpu().numpy())) - self._overhead
            self.rate = self.rate.calibrated(ranked[:kept], 8 * measured)
        if len(ranked) and not self._is_rounding:
            weak = float(ranked[int(max(kept - 1, 0) * (1 - strategy.weak_quantile))])
            error = min(max(weak / (strategy.weak_amplitude * self.rate.step), 0.25), 4)
            step = self.rate.step * error**strategy.step_gain
            self.rate = replace(self.rate, step=min(max(step, self._min_step), _MAX_STEP))
        if is_late and not self._frozen.any():  # a Gaussian that is on the lattice would leave it
            self.rate = self.rate.refined_to_fill(ranked, bits, self._min_step)

    def step_plans(self, lr_scales: NDArray[np.float32], progress: Float64Array) -> NDArray[np.float32]:
        if not self._is_rounding:
            return super().step_plans(lr_scales, progress)
        plans = super().step_plans(lr_scales * self.strategy.rounding_lr_scale, progress)
        is_odd = (self.step + np.arange(len(plans))) % 2  # on every other step, as quantising is slow
        plans[:, TOLERANCE] = self.strategy.tolerances(progress) * is_odd
        return plans

    def encode(self, budget: int | None = None) -> bytes:
        """The file, within `budget` bytes if its header is. By default that is the fit's budget.

        Gaussians that are still free are rounded as they stand. The weakest are dropped to make it fit, and
        if there is room to spare, matching pursuit fills it.
        """
        order = _amplitudes(self.gaussians).argsort(descending=True, stable=True)
        number = max(round(_SPARE_FRACTION * len(order)), _MIN_SPARE)
        spare = self._pursue(self._native_residual(), number, exact=True)
        ranked = torch.cat([self.gaussians[order], spare]).cpu().numpy()
        most = max(budget or self.budget, self._overhead)
        return longest_prefix(lambda count: self._file(ranked[:count]), len(order), len(ranked), most)

    def metrics(self) -> tuple[Tensor, int]:
        """The error is the same in the orthonormal basis, unless colour and alpha differ in scale."""
        is_mixed = self.target.has_alpha and self.target.peak != 1
        return self._metrics_of(self.residual() if is_mixed else self._native_residual())

    def residual(self) -> Tensor:
        return from_coded(self._native_residual(), self._header)

    def sync_to_scene(self) -> None:
        if self._synced is None:
            coded = unpack_arrays(self.gaussians, self.gaussians.new_ones(len(self._pixels)))
            arrays = codec.model_arrays(self._header, {key: one.cpu().numpy() for key, one in coded.items()})
            self.model.set_arrays({key: torch.from_numpy(one).to(self.device) for key, one in arrays.items()})
            self._synced = self._scene_values()

    def state_dict(self) -> dict[str, Tensor]:
        rate = torch.tensor([self.rate.step, self.rate.base_bits], dtype=torch.float64)
        return super().state_dict() | {"frozen": self._frozen, "rate": rate}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.rate, self.frozen = RateModel(*state["rate"].tolist()), state["frozen"].clone()
        super().load_state_dict(state)

    def _sync_from_scene(self) -> None:
        if self._synced is not None and not torch.equal(self._scene_values(), self._synced):
            raise InputError("bpp: a callback changed the scene, whose Gaussians only the codec may set")

    def _scene_values(self) -> Tensor:
        return torch.cat([array.detach().flatten() for array in self.model.arrays().values()])

    def _make_native(self) -> kernels.gaussians2d.FusedFit:
        strategy, scale = self.strategy, self.strategy.rounding_rate_scale if self._is_rounding else 1
        rate = kernels.gaussians2d.RateSettings(
            codec.quantizer(self.header),
            amplitude_weight=scale * strategy.rate_weight,
            amplitude_floor=strategy.rate_floor,
            chroma_weight=scale * strategy.chroma_rate_weight,
            chroma_floor=strategy.chroma_rate_floor,
            area_weight=scale * strategy.area_rate_weight,
            ratio_weight=scale * strategy.ratio_rate_weight,
            lr_power=strategy.lr_amplitude_power,
            lr_amplitude=strategy.lr_amplitude,
        )
        lr_scales = (self.schedule.lr_scale,) * 3
        return self._native_fit(self._pixels, lr_scales, self._sigma_range, self._capacity, rate)

    @property
    def _frozen(self) -> Tensor:
        assert self.frozen is not None
        return self.frozen

    @property
    def _sigma_range(self) -> tuple[float, float]:
        low, high = self.strategy.sigma_range(self.model.spec, self.target, self._expected)
        return max(low, kernels.codec.min_sigma), max(high, 1)

    def _fraction(self, stage: int) -> float:
        return self.strategy.budget_fraction(stage, self._adding_stages)

    def _planned_count(self, survivors: float) -> int:
        """The count at the start of this stage, of which about `survivors` are to be left at its end."""
        surplus = self.strategy.surplus_at(self.stage, self._adding_stages)
        return min(math.ceil(survivors * (1 + surplus)) + 1, self._capacity)

    def _pursue(self, residual: Tensor, number: int, *, exact: bool = False) -> Tensor:
        residual = residual if self.target.mask is None else residual * self.target.mask
        seed = self.problem.config.seed << 16 | self.stage
        return self.strategy.pursue(residual, number, self._sigma_range[1], seed, exact=exact)

    def _file(self, packed: Floats) -> bytes:
        return codec.encode(self.header, packed).to_bytes()


def least_bytes(target: TargetImage) -> int:
    """The size of a file with no Gaussians."""
    channels = len(target.pixels)
    colors = np.zeros((channels, channels), np.int8), np.zeros(channels, np.float16)
    header = G2dHeader(target.size, *colors, 1.0, 1.0, MAX_CELL, target.source.image.profile)
    return len(codec.encode(header, np.empty((0, SHAPE_COLUMNS + channels), np.float32)).to_bytes())


def _too_small_error(target: TargetImage, budget: int, least: int) -> OptionError:
    parts = "header and colour profile take" if target.source.image.profile else "header takes"
    bpp = math.ceil(8e4 * least / math.prod(target.size)) / 1e4
    advice = f"the least is {bpp:g} bpp" if bpp <= MAX_BPP else "`convert --psnr` takes an image of any size"
    leaves = "leaves {:,} bytes for an image of {}x{}".format(budget, *target.size)
    return OptionError(("bpp",), f"{leaves}, and the file's {parts} {least:,}; {advice}")


def _amplitudes(packed: Tensor) -> Tensor:
    """Each packed Gaussian's L2 norm."""
    colors, a, c = packed[:, SHAPE_COLUMNS:], packed[:, 2], packed[:, 4]  # 1 / ac is the sigmas' product
    return (colors.square().sum(1) * math.pi / (a * c)).sqrt().nan_to_num()
