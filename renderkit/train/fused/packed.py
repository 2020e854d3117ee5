"""What the fused back ends of 2D Gaussians share: their packed state, and the native fitter that steps it."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from renderkit.geometry.sim3 import Float64Array
from renderkit.ops.native import kernels, launch_context, maybe_to_dlpack, to_dlpack, workspace
from renderkit.primitives.gaussians2d.model import Gaussians2D
from renderkit.train.backend import Backend, Problem
from renderkit.train.losses import masked_mean
from renderkit.train.strategies.image import Gaussians2DStrategy
from renderkit.train.subpixel import subpixel_offsets, subpixel_settings

# Under this level the image's bulk would be too few steps of CUDA's narrow fixed-point format.
_HIGH_PRECISION_LEVEL = 0.1
# The columns of a step's plan.
LR_SCALE, SUBPIXEL, TOLERANCE = 0, slice(1, 3), 3


class FusedBackend(Backend):
    """Keeps the Gaussians packed, and sorted for locality. The scene gets them in `sync_to_scene`."""

    USES_GROUPS = False
    strategy: Gaussians2DStrategy
    frozen: Tensor | None = None
    """With a rate term, whether each Gaussian has been rounded to its lattice."""

    def __init__(self, problem: Problem, views: int | None) -> None:
        super().__init__(problem, views)
        ((_, model),) = self.scene.objects.items()
        assert isinstance(model, Gaussians2D)
        self.model, self.target, self.device = model, self.data.require_target(), self.data.device
        self._loss_weights = self.target.pixels.new_tensor([problem.loss.weights["l2"], 1])
        self._workspace: Tensor | None = None
        self._synced: Tensor | None = None
        """The scene's values, while it holds the same Gaussians as this."""

    def advance(self, progress: Float64Array, measured: Sequence[int] = ()) -> list[tuple[Tensor, int]]:
        self._sync_from_scene()
        self._synced = None
        return super().advance(progress, measured)

    def ignores(self, key: str) -> bool:
        return key in ("beta1", "beta2")

    def run_steps(self, lr_scales: NDArray[np.float32], progress: Float64Array) -> None:
        self._native.run_steps(launch_context(self.device), self.step_plans(lr_scales, progress))
        self.step, self.stage_step = self.step + len(lr_scales), self.stage_step + len(lr_scales)

    def step_plans(self, lr_scales: NDArray[np.float32], progress: Float64Array) -> NDArray[np.float32]:
        """A row for each of the next steps, as `StepPlan` in csrc/gaussians2d/fit.h."""
        plans = np.zeros((len(lr_scales), 4), np.float32)
        plans[:, LR_SCALE] = lr_scales
        plans[:, SUBPIXEL] = subpixel_offsets(self.strategy, self.step + np.arange(len(plans)))
        return plans

    def metrics(self) -> tuple[Tensor, int]:
        return self._metrics_of(self.residual())

    def _metrics_of(self, residual: Tensor) -> tuple[Tensor, int]:
        if self.target.peak != 1:
            residual *= self.target.channel_scale
        mse = masked_mean(residual.square_().permute(1, 2, 0), self.target.mask)
        return mse * self._loss_weights, len(self.gaussians)

    def residual(self) -> Tensor:
        return self._native_residual()

    def state_dict(self) -> dict[str, Tensor]:
        self._sync_from_scene()
        own = {"gaussians": self.gaussians, "moments": self.moments, "size_classes": self.size_classes}
        return super().state_dict() | own

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        super().load_state_dict(state)
        self._load(*(state[key].clone() for key in ("gaussians", "moments", "size_classes")))
        self._synced = None

    @abstractmethod
    def _sync_from_scene(self) -> None:
        """Deals with what a callback has changed in the scene."""

    @abstractmethod
    def _make_native(self) -> kernels.gaussians2d.FusedFit:
        """The fitter for the present stage."""

    def _native_fit(
        self,
        pixels: Tensor,
        lr_scales: tuple[float, float, float],
        sigma_range: tuple[float, float],
        capacity: int,
        rate: kernels.gaussians2d.RateSettings | None = None,
    ) -> kernels.gaussians2d.FusedFit:
        """A fitter of `pixels`. The factors are on the learning rates of geometry, luma and chroma."""
        strategy, target, (geometry, luma, chroma) = self.strategy, self.target, lr_scales
        settings = kernels.gaussians2d.FitSettings(
            position_lr=strategy.fused_position_lr * geometry,
            shape_lr=strategy.fused_shape_lr * geometry,
            luma_lr=strategy.fused_luma_lr * luma,
            chroma_lr=strategy.fused_chroma_lr * chroma,
            full_lr_area=strategy.fused_full_lr_area * target.area,
            min_color_lr_scale=target.median_level,
            beta1=strategy.fused_beta1,
            beta2=strategy.fused_beta2,
            min_sigma=sigma_range[0],
            max_sigma=sigma_range[1],
            cutoff=self.model.spec.cutoff,
            subpixel=subpixel_settings(strategy, target),
        )
        return kernels.gaussians2d.FusedFit(
            launch_context(self.device), to_dlpack(pixels), maybe_to_dlpack(target.mask),
            target.median_level < _HIGH_PRECISION_LEVEL, settings, rate, capacity,
        )  # fmt: skip

    def _native_residual(self) -> Tensor:
        residual = torch.empty_like(self.target.normalized)
        self._native.residual(launch_context(self.device), to_dlpack(residual))
        return residual

    def _restart(self, gaussians: Tensor, frozen: Tensor | None = None) -> None:
        """Sorts the Gaussians, and starts Adam from rest."""
        keys = gaussians.new_empty(len(gaussians), dtype=torch.int32)
        kernels.gaussians2d.storage_keys(
            launch_context(self.device), to_dlpack(gaussians), self.model.spec.cutoff, to_dlpack(keys)
        )
        order, moments = keys.argsort(stable=True), gaussians.new_zeros(2, *gaussians.shape)
        self.frozen = None if frozen is None else frozen[order]
        self._load(gaussians.index_select(0, order), moments, torch.zeros_like(keys))

    def _load(self, gaussians: Tensor, moments: Tensor, size_classes: Tensor) -> None:
        self.gaussians, self.moments, self.size_classes = gaussians, moments, size_classes
        self._native, ctx = self._make_native(), launch_context(self.device)
        if self._workspace is None:
            self._workspace = workspace(self._native.workspace_bytes(ctx), self.device)
        arrays = to_dlpack(self._workspace), to_dlpack(gaussians), to_dlpack(moments), to_dlpack(size_classes)
        self._native.load(ctx, *arrays, maybe_to_dlpack(self.frozen), self.stage_step)
