"""The fused back end of 2D Gaussians: many whole steps in one native call, with Adam in the kernel."""

import math
from typing import Self

import torch

from renderkit.errors import InputError
from renderkit.ops.native import kernels
from renderkit.train.backend import COUNT_CHANGED, Problem
from renderkit.train.fused.packed import FusedBackend
from renderkit.train.strategies.image import Gaussians2DStrategy, pack_gaussians, unpack_gaussians

# A fit of more steps than the first takes smaller ones, up to the second.
_REFERENCE_STEPS, _LONG_RUN_STEPS = 1000, 8000


class FusedGaussians2D(FusedBackend):
    """Fits a count of Gaussians to the image as it is."""

    def __init__(self, problem: Problem, views: int | None) -> None:
        super().__init__(problem, views)
        model, target, strategy = self.model, self.target, self.strategy
        min_sigma, max_sigma = strategy.sigma_range(model.spec, target, self.max_count)
        # Gaussians that share a pixel move its colour together.
        overlap = max(2 * math.pi * min_sigma**2 * self.max_count / target.area, 1)
        length = min(max(views or 0, _REFERENCE_STEPS), _LONG_RUN_STEPS) / _REFERENCE_STEPS
        lr_scale = self.schedule.lr_scale * length**-strategy.fused_long_run_power
        lr_scales = lr_scale, lr_scale / overlap, self.schedule.lr_scale / overlap
        sigma_range = min_sigma, max(max_sigma, model.scales.max().item())
        self._native = self._native_fit(target.normalized, lr_scales, sigma_range, self.max_count)
        self._restart(packed := pack_gaussians(model.arrays(), target))
        self._synced = packed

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

    def densify(self, count: int, progress: float) -> None:
        added, state = count - len(self.gaussians), self.train_state(progress, self.model.get_parameter)
        self._restart(
            torch.cat([self.gaussians, self.strategy.spawn(self.model, state, added)])
            if added > 0
            else self.gaussians
        )

    def sync_to_scene(self) -> None:
        if self._synced is None:
            arrays = unpack_gaussians(self.gaussians, self.target)
            if hasattr(self.model, "alphas"):  # an opaque object may have them too, and does not read them
                arrays.setdefault("alphas", torch.ones_like(arrays["angles"]))
            self.model.set_arrays(arrays)
            self._synced = pack_gaussians(self.model.arrays(), self.target)

    def _sync_from_scene(self) -> None:
        """Takes over what a callback has changed in the scene."""
        if self._synced is None:
            return
        if any(len(array) != len(self.gaussians) for array in self.model.arrays().values()):
            raise InputError(COUNT_CHANGED)
        if not torch.equal(packed := pack_gaussians(self.model.arrays(), self.target), self._synced):
            self._load(packed.clone(), self.moments, self.size_classes)
            self._synced = packed

    def _make_native(self) -> kernels.gaussians2d.FusedFit:
        return self._native
