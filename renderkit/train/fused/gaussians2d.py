"""The fused back end of 2D Gaussians: many whole steps in one native call, with Adam in the kernel."""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from renderkit.errors import InputError
from renderkit.geometry.sim3 import Float64Array
from renderkit.ops.native import kernels, launch_context, maybe_to_dlpack, to_dlpack, workspace
from renderkit.primitives.gaussians2d.model import Gaussians2D
from renderkit.train.backend import COUNT_CHANGED, Backend, Problem
from renderkit.train.losses import masked_mean
from renderkit.train.strategies.image import Gaussians2DStrategy, pack_gaussians, unpack_gaussians

# A fit of more steps than the first takes smaller ones, up to the second.
_REFERENCE_STEPS, _LONG_RUN_STEPS = 1000, 8000
# Under this level the image's bulk would be too few steps of CUDA's narrow fixed-point format.
_HIGH_PRECISION_LEVEL = 0.1


class FusedGaussians2D(Backend):
    """Keeps the Gaussians packed, and sorted for locality. The scene gets them in `sync_to_scene`."""

    USES_GROUPS = False
    strategy: Gaussians2DStrategy

    def __init__(self, problem: Problem, views: int | None) -> None:
        super().__init__(problem, views)
        target = self.data.require_target()
        ((_, model),) = self.scene.objects.items()
        assert isinstance(model, Gaussians2D)
        self.model, self.target, self.device, strategy = model, target, self.data.device, self.strategy
        self._loss_weights = target.pixels.new_tensor([problem.loss.weights["l2"], 1])
        min_sigma, max_sigma = strategy.sigma_range(model.spec, target, self.max_count)
        # Gaussians that share a pixel move its colour together.
        overlap = max(2 * math.pi * min_sigma**2 * self.max_count / target.area, 1)
        length = min(max(views or 0, _REFERENCE_STEPS), _LONG_RUN_STEPS) / _REFERENCE_STEPS
        lr_scale = self.schedule.lr_scale * length**-strategy.fused_long_run_power
        settings = kernels.gaussians2d.FitSettings(
            position_lr=strategy.fused_position_lr * lr_scale,
            shape_lr=strategy.fused_shape_lr * lr_scale,
            luma_lr=strategy.fused_luma_lr * lr_scale / overlap,
            chroma_lr=strategy.fused_chroma_lr * self.schedule.lr_scale / overlap,
            full_lr_area=strategy.fused_full_lr_area * target.area,
            min_color_lr_scale=target.median_level,
            beta1=strategy.fused_beta1,
            beta2=strategy.fused_beta2,
            min_sigma=min_sigma,
            max_sigma=max(max_sigma, model.scales.max().item()),
            cutoff=model.spec.cutoff,
        )
        ctx = launch_context(self.device)
        self._native = kernels.gaussians2d.FusedFit(
            ctx, to_dlpack(target.normalized), maybe_to_dlpack(target.mask),
            target.median_level < _HIGH_PRECISION_LEVEL, settings, self.max_count,
        )  # fmt: skip
        self._workspace = workspace(self._native.workspace_bytes(ctx), self.device)
        self._restart(packed := pack_gaussians(model.arrays(), target))
        self._synced: Tensor | None = packed
        """The scene's Gaussians, packed, while it holds the same ones as this."""

    @classmethod
    def create(cls, problem: Problem, views: int | None) -> Self | None:
        """The back end, if all of a lone object is trained on the L2 loss, by the preset and its rates."""
        config, loss, scene = problem.config, problem.loss, problem.scene
        if type(strategy := problem.strategy) is not Gaussians2DStrategy or not strategy.restarts:
            return None
        if not all(strategy.can_densify(scene, model, problem.data) for _, model in scene.objects.items()):
            return None
        if loss.custom or loss.weights["l1"] or loss.weights["ssim"] or config.lr or config.lr_final_factor:
            return None
        return (
            cls(problem, views)
            if list(problem.groups) == [name for name, _ in scene.named_parameters()]
            else None
        )

    def advance(self, progress: Float64Array, measured: Sequence[int] = ()) -> list[tuple[Tensor, int]]:
        self._sync_from_scene()
        self._synced = None
        return super().advance(progress, measured)

    def ignores(self, key: str) -> bool:
        return key in ("beta1", "beta2")

    def densify(self, count: int, progress: float) -> None:
        added, state = count - len(self.gaussians), self.train_state(progress, self.model.get_parameter)
        self._restart(
            torch.cat([self.gaussians, self.strategy.spawn(self.model, state, added)])
            if added > 0
            else self.gaussians
        )

    def run_steps(self, lr_scales: NDArray[np.float32], progress: Float64Array) -> None:
        self._native.run_steps(launch_context(self.device), lr_scales)
        self.step, self.stage_step = self.step + len(lr_scales), self.stage_step + len(lr_scales)

    def metrics(self) -> tuple[Tensor, int]:
        residual = self.residual()
        if self.target.peak != 1:
            residual *= self.target.channel_scale
        mse = masked_mean(residual.square_().permute(1, 2, 0), self.target.mask)
        return mse * self._loss_weights, len(self.gaussians)

    def residual(self) -> Tensor:
        residual = torch.empty_like(self.target.normalized)
        self._native.residual(launch_context(self.device), to_dlpack(residual))
        return residual

    def sync_to_scene(self) -> None:
        if self._synced is None:
            arrays = unpack_gaussians(self.gaussians, self.target)
            if hasattr(self.model, "alphas"):  # an opaque object may have them too, and does not read them
                arrays.setdefault("alphas", torch.ones_like(arrays["angles"]))
            self.model.set_arrays(arrays)
            self._synced = pack_gaussians(self.model.arrays(), self.target)

    def state_dict(self) -> dict[str, Tensor]:
        self._sync_from_scene()
        own = {"gaussians": self.gaussians, "moments": self.moments, "size_classes": self.size_classes}
        return super().state_dict() | own

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        super().load_state_dict(state)
        self._load(*(state[key].clone() for key in ("gaussians", "moments", "size_classes")))
        self._synced = None

    def _sync_from_scene(self) -> None:
        """Takes over what a callback has changed in the scene."""
        if self._synced is None:
            return
        if any(len(array) != len(self.gaussians) for array in self.model.arrays().values()):
            raise InputError(COUNT_CHANGED)
        if not torch.equal(packed := pack_gaussians(self.model.arrays(), self.target), self._synced):
            self._load(packed.clone(), self.moments, self.size_classes)
            self._synced = packed

    def _restart(self, gaussians: Tensor) -> None:
        """Sorts the Gaussians, and starts Adam from rest."""
        keys = gaussians.new_empty(len(gaussians), dtype=torch.int32)
        kernels.gaussians2d.storage_keys(
            launch_context(self.device), to_dlpack(gaussians), self.model.spec.cutoff, to_dlpack(keys)
        )
        moments = gaussians.new_zeros(2, *gaussians.shape)
        self._load(gaussians.index_select(0, keys.argsort(stable=True)), moments, torch.zeros_like(keys))

    def _load(self, gaussians: Tensor, moments: Tensor, size_classes: Tensor) -> None:
        self.gaussians, self.moments, self.size_classes = gaussians, moments, size_classes
        arrays = to_dlpack(self._workspace), to_dlpack(gaussians), to_dlpack(moments), to_dlpack(size_classes)
        self._native.load(launch_context(self.device), *arrays, self.stage_step)
