"""3D Gaussian Splatting as Markov chain Monte Carlo (Kheradmand et al., 2024)."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from renderkit.compat.gsplat.strategy.base import Optimizers, Params, State, Strategy, check_geometry_keys
from renderkit.compat.gsplat.strategy.ops import inject_noise_to_position, relocate, sample_add
from renderkit.geometry.relocation import MAX_COPIES

# Each refinement multiplies the count by this.
_GROWTH = 1.05


@dataclass
class MCMCStrategy(Strategy):
    """Relocates faint Gaussians onto opaque ones, adds copies up to a count, and adds noise to faint ones."""

    cap_max: int = 1_000_000
    """The count at which growth stops."""
    noise_lr: float = 5e5
    """A faint Gaussian's position noise, over its covariance and the learning rate of `means`."""
    refine_start_iter: int = 500
    """The step after which refinement begins."""
    refine_stop_iter: int = 25_000
    """The step from which there is none. The noise goes on."""
    refine_every: int = 100
    """The steps between refinements."""
    min_opacity: float = 0.005
    """The opacity up to which a Gaussian is relocated."""
    verbose: bool = False
    """Whether it prints each refinement's counts."""

    def initialize_state(self) -> State:
        """The state for `step_post_backward`: the `binoms` of `compute_relocation`."""
        binoms = [[float(math.comb(n, k)) for k in range(MAX_COPIES)] for n in range(MAX_COPIES)]
        return {"binoms": torch.tensor(binoms)}

    def check_sanity(self, params: Params, optimizers: Optimizers) -> None:
        """Also requires `means`, `scales`, `quats` and `opacities`."""
        super().check_sanity(params, optimizers)
        check_geometry_keys(params)

    def step_post_backward(
        self, params: Params, optimizers: Optimizers, state: State, step: int, info: dict[str, Any], lr: float
    ) -> None:
        """Refines when due, and adds noise. `lr` is that of `means`. Only refining waits for the GPU."""
        if self.refine_start_iter < step < self.refine_stop_iter and step % self.refine_every == 0:
            relocated = self._relocate_gs(params, optimizers, state["binoms"])
            added = self._add_new_gs(params, optimizers, state["binoms"])
            if self.verbose:
                print(f"Step {step}: {relocated} relocated, {added} added; {len(params['means'])} Gaussians")
        inject_noise_to_position(params, optimizers, {}, lr * self.noise_lr)

    # Subclasses that were written for gsplat override the next two methods, so they have its names.

    @torch.no_grad()
    def _relocate_gs(self, params: Params, optimizers: Optimizers, binoms: Tensor) -> int:
        is_dead = params["opacities"].flatten().sigmoid() <= self.min_opacity
        relocate(params, optimizers, {}, is_dead, binoms, self.min_opacity)
        return int(is_dead.sum())

    @torch.no_grad()
    def _add_new_gs(self, params: Params, optimizers: Optimizers, binoms: Tensor) -> int:
        count = len(params["means"])
        if added := max(int(min(self.cap_max, _GROWTH * count)) - count, 0):
            sample_add(params, optimizers, {}, added, binoms, self.min_opacity)
        return added
