"""The native stepper of 2D Gaussians: many whole steps in one call, with no autograd."""

import math

import torch
from torch import Tensor

from renderkit.ops.native import kernels, launch_context, to_dlpack, workspace
from renderkit.primitives.gaussians2d.model import Gaussians2D
from renderkit.primitives.gaussians2d.seeder import Seeder
from renderkit.primitives.stepper import Gains, Measurement, Stages, Stepper

_SHIFT_RATE, _SHAPE_RATE = 0.08, 0.098
_LUMA_RATE, _CHROMA_RATE = 0.007, 0.0028
_BETAS = 0.89, 0.88
# A Gaussian takes the full rates while the product of its sigmas is under this share of the area for each.
_BOLD_SHARE = 0.18
# A fit with more steps than usual takes gentler ones: the rates go with this power of the ratio.
_USUAL_STEPS, _MOST_LEISURE, _LEISURE_POWER = 1000, 8, -0.25

# Under this level the picture's bulk would be too few steps of CUDA's narrow fixed-point format.
_DEEP_LEVEL = 0.1


class FusedStepper(Stepper):
    def __init__(
        self,
        model: Gaussians2D,
        first: Tensor,
        seeder: Seeder,
        stages: Stages,
        steps: int | None,
        weight: float,
    ) -> None:
        super().__init__(stages)
        self.model, self.seeder = model, seeder
        goal = seeder.goal
        self.device = goal.values.device
        self.error_weights = goal.values.new_tensor([weight, 1])
        # Gaussians that share a pixel move its colour together.
        crowding = max(2 * math.pi * seeder.min_sigma**2 * seeder.count / goal.area, 1)
        pace = min(max((steps or 0) / _USUAL_STEPS, 1), _MOST_LEISURE) ** _LEISURE_POWER
        settings = kernels.gaussians2d.FitSettings(
            position_lr=_SHIFT_RATE * pace,
            shape_lr=_SHAPE_RATE * pace,
            luma_lr=_LUMA_RATE * pace / crowding,
            chroma_lr=_CHROMA_RATE / crowding,
            full_lr_area=_BOLD_SHARE * goal.area,
            min_color_lr_scale=goal.level,
            beta1=_BETAS[0],
            beta2=_BETAS[1],
            min_sigma=seeder.min_sigma,
            max_sigma=seeder.max_sigma,
            cutoff=model.spec.cutoff,
        )
        place = launch_context(self.device)
        weights = None if goal.weights is None else to_dlpack(goal.weights)
        self.fit = kernels.gaussians2d.FusedFit(
            place, to_dlpack(goal.scaled), weights, goal.level < _DEEP_LEVEL, settings, seeder.count
        )
        self.workspace = workspace(self.fit.workspace_bytes(place), self.device)
        self._start_from(first)

    def grow(self) -> None:
        newborn = self.seeder.more(self._residual(), self.stage, len(self.gaussians))
        self._start_from(torch.cat([self.gaussians, newborn]))

    def descend(self, gains: Gains) -> None:
        self.fit.run_steps(launch_context(self.device), gains)

    def measure(self) -> Measurement:
        goal, residual = self.seeder.goal, self._residual()
        if goal.peak != 1:
            residual *= goal.units
        return Measurement(goal.mean(residual.square_()) * self.error_weights, len(self.gaussians))

    def publish(self) -> None:
        self.model.set_arrays(self.seeder.plain_arrays(self.gaussians))

    def tensors(self) -> dict[str, Tensor]:
        return {"gaussians": self.gaussians, "moments": self.moments, "size_classes": self.size_classes}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        self.gaussians, self.moments = tensors["gaussians"], tensors["moments"]
        self.size_classes = tensors["size_classes"]
        scratch, gaussians, moments, classes = map(
            to_dlpack, (self.workspace, self.gaussians, self.moments, self.size_classes)
        )
        self.fit.load(launch_context(self.device), scratch, gaussians, moments, classes, self.stage_step)

    def _start_from(self, gaussians: Tensor) -> None:
        keys = gaussians.new_empty(len(gaussians), dtype=torch.int32)
        kernels.gaussians2d.storage_keys(
            launch_context(self.device), to_dlpack(gaussians), self.model.spec.cutoff, to_dlpack(keys)
        )
        self.restore(
            {
                "gaussians": gaussians.index_select(0, keys.argsort(stable=True)),
                "moments": gaussians.new_zeros(2, *gaussians.shape),
                "size_classes": torch.zeros_like(keys),
            }
        )

    def _residual(self) -> Tensor:
        residual = torch.empty_like(self.seeder.goal.scaled)
        self.fit.residual(launch_context(self.device), to_dlpack(residual))
        return residual
