"""The adaptive density control of 3D Gaussian Splatting (Kerbl et al., 2023)."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from renderkit.compat.gsplat.strategy.base import Optimizers, Params, State, Strategy, check_geometry_keys
from renderkit.compat.gsplat.strategy.ops import duplicate, remove, reset_opa, split
from renderkit.geometry.tensor_math import device_constant


@dataclass
class DefaultStrategy(Strategy):
    """Duplicates or splits the Gaussians with large 2D gradients, and prunes faint or huge ones."""

    prune_opa: float = 0.005
    """The opacity below which a Gaussian is pruned. A reset caps opacities at twice this."""
    grow_grad2d: float = 0.0002
    """The mean gradient norm above which one grows, in coordinates that span the image from -1 to 1."""
    grow_scale3d: float = 0.01
    """The largest scale, over the scene's, up to which it grows by duplication and not by a split."""
    grow_scale2d: float = 0.05
    """The radius, over the image's longer side, above which one is split."""
    prune_scale3d: float = 0.1
    """The largest scale, over the scene's, above which one is pruned after the first reset."""
    prune_scale2d: float = 0.15
    """The same for its radius, over the image's longer side."""
    refine_scale2d_stop_iter: int = 0
    """The step until which the two limits on radii apply."""
    refine_start_iter: int = 500
    """The step after which refinement begins."""
    refine_stop_iter: int = 15_000
    """The step from which the strategy does nothing."""
    reset_every: int = 3000
    """The steps between resets of the opacities."""
    refine_every: int = 100
    """The steps between refinements."""
    pause_refine_after_reset: int = 0
    """The steps after a reset that have no refinement."""
    absgrad: bool = False
    """Whether it reads `absgrad` (AbsGS, Ye et al., 2024), which needs about four times the `grow_grad2d`."""
    revised_opacity: bool = False
    """Whether a split lowers the opacity (Rota Bulò et al., 2024)."""
    verbose: bool = False
    """Whether it prints each refinement's counts."""
    key_for_gradient: Literal["means2d", "gradient_2dgs"] = "means2d"
    """The tensor of `info` whose gradient it reads."""

    def initialize_state(self, scene_scale: float = 1.0) -> State:
        """The state for the hooks. Its arrays are made at the first step, on that step's device."""
        state = {"grad2d": None, "count": None, "scene_scale": scene_scale}
        return state | {"radii": None} if self.refine_scale2d_stop_iter > 0 else state

    def check_sanity(self, params: Params, optimizers: Optimizers) -> None:
        """Also requires `means`, `scales`, `quats` and `opacities`."""
        super().check_sanity(params, optimizers)
        check_geometry_keys(params)

    def step_pre_backward(
        self, params: Params, optimizers: Optimizers, state: State, step: int, info: dict[str, Any]
    ) -> None:
        """Has the 2D means keep their gradient. `info` is what `rasterization` returned."""
        info[self.key_for_gradient].retain_grad()

    def step_post_backward(
        self,
        params: Params,
        optimizers: Optimizers,
        state: State,
        step: int,
        info: dict[str, Any],
        packed: bool = False,
    ) -> None:
        """Gathers the gradients, and refines or resets when due. Only refining waits for the GPU."""
        if step >= self.refine_stop_iter:
            return
        self._update_state(params, state, info, packed=packed)
        if (
            step > self.refine_start_iter
            and step % self.refine_every == 0
            and step % self.reset_every >= self.pause_refine_after_reset
        ):
            duplicated, splits = self._grow_gs(params, optimizers, state, step)
            pruned = self._prune_gs(params, optimizers, state, step)
            if self.verbose:
                counts = f"{duplicated} duplicated, {splits} split, {pruned} pruned"
                print(f"Step {step}: {counts}; {len(params['means'])} Gaussians")
            for key in self._statistics():
                state[key].zero_()
        if step > 0 and step % self.reset_every == 0:
            reset_opa(params, optimizers, state, 2 * self.prune_opa)

    # Subclasses that were written for gsplat override the next three methods, so they have its names.

    @torch.no_grad()
    def _update_state(self, params: Params, state: State, info: dict[str, Any], packed: bool = False) -> None:
        """Adds to each Gaussian's sum of gradient norms and count of views, and raises its largest radius."""
        grads = self._gradient(info)
        if grads.ndim > 3:
            raise ValueError(
                f"info[{self.key_for_gradient!r}]: has the batch axes {tuple(grads.shape[:-3])}, and a "
                "strategy densifies one scene; give rasterization no batch axes"
            )
        width, height, count = info["width"], info["height"], len(params["means"])
        for key in self._statistics():
            if state.get(key) is None:
                state[key] = grads.new_zeros(count)
            elif len(state[key]) != count:
                raise ValueError(
                    f"state[{key!r}]: has {len(state[key])} rows for {count} Gaussians; "
                    "give the state to whatever adds or removes some, or initialise it again"
                )
        # The loss is a mean over the cameras, which their number undoes.
        to_ndc = (width / 2 * info["n_cameras"], height / 2 * info["n_cameras"])
        norms = torch.linalg.vector_norm(
            grads * device_constant(np.array, to_ndc, grads.device, grads.dtype), dim=-1
        )
        radii = info["radii"]
        radii = radii if radii.ndim == grads.ndim else radii[..., None]  # gsplat 1.4 has one a Gaussian
        sizes = radii.amax(-1) / max(width, height) if "radii" in self._statistics() else None
        if packed or info.get("gaussian_ids") is not None:
            if (ids := info["gaussian_ids"]) is None:
                raise ValueError("packed: is True, but `info` is from a rasterization with packed=False")
            state["grad2d"].index_add_(0, ids, norms)
            state["count"].index_add_(0, ids, torch.ones_like(norms))
            if sizes is not None:
                state["radii"].scatter_reduce_(0, ids.long(), sizes.to(norms.dtype), "amax")
            return
        visible = radii.all(-1)
        for camera in range(len(norms)):
            state["grad2d"].addcmul_(norms[camera], visible[camera])
            state["count"].add_(visible[camera])
            if sizes is not None:
                state["radii"].clamp_(min=sizes[camera] * visible[camera])

    @torch.no_grad()
    def _grow_gs(self, params: Params, optimizers: Optimizers, state: State, step: int) -> tuple[int, int]:
        """Duplicates and then splits, and returns how many of each."""
        is_steep = state["grad2d"] / state["count"].clamp(min=1) > self.grow_grad2d
        is_small = _largest_scales(params) <= self.grow_scale3d * state["scene_scale"]
        to_duplicate, to_split = is_steep & is_small, is_steep & ~is_small
        if step < self.refine_scale2d_stop_iter:
            to_split |= state["radii"] > self.grow_scale2d
        duplicated, splits = torch.stack([to_duplicate, to_split]).sum(1).tolist()
        if duplicated:
            duplicate(params, optimizers, state, to_duplicate)
        if splits:
            to_split = torch.cat([to_split, to_split.new_zeros(duplicated)])
            split(params, optimizers, state, to_split, self.revised_opacity)
        return duplicated, splits

    @torch.no_grad()
    def _prune_gs(self, params: Params, optimizers: Optimizers, state: State, step: int) -> int:
        """Prunes, and returns how many."""
        to_prune = params["opacities"].flatten().sigmoid() < self.prune_opa
        if step > self.reset_every:
            to_prune |= _largest_scales(params) > self.prune_scale3d * state["scene_scale"]
            if step < self.refine_scale2d_stop_iter:
                to_prune |= state["radii"] > self.prune_scale2d
        if pruned := int(to_prune.sum()):
            remove(params, optimizers, state, to_prune)
        return pruned

    def _statistics(self) -> tuple[str, ...]:
        """The keys of the state's arrays."""
        return ("grad2d", "count", "radii") if self.refine_scale2d_stop_iter > 0 else ("grad2d", "count")

    def _gradient(self, info: dict[str, Any]) -> Tensor:
        means2d = info[self.key_for_gradient]
        grads: Tensor | None = getattr(means2d, "absgrad" if self.absgrad else "grad", None)
        if grads is None:
            remedy = "give rasterization absgrad=True" if self.absgrad else "call step_pre_backward"
            raise RuntimeError(
                f"info[{self.key_for_gradient!r}]: has no gradient; {remedy}, and then loss.backward()"
            )
        return grads


def _largest_scales(params: Params) -> Tensor:
    return params["scales"].amax(-1).exp()
