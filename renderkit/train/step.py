"""A training step, for any scene, dataset and loss: `AdamBackend._step`.

Each rank samples a view and takes its gradient. All then take the same Adam step with the sum. The gradient
comes from autograd; on a GPU that is replayed from a CUDA graph, and 3D Gaussians have a fused native pass.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from renderkit.errors import InputError
from renderkit.geometry.sim3 import Float64Array
from renderkit.ops import Frame
from renderkit.ops.capacity import IntersectionCapacity
from renderkit.ops.gaussians3d import MAX_SH_DEGREE
from renderkit.ops.native import kernels, launch_context
from renderkit.primitives.base import Primitive
from renderkit.primitives.parameter import NormalizeActivation, SigmoidActivation
from renderkit.scene.module import RenderRequest, Scene, primitive_count, render_request
from renderkit.train.backend import COUNT_CHANGED, Backend, Problem
from renderkit.train.config import OptionError
from renderkit.train.cuda_graph import CudaGraphRunner
from renderkit.train.data import NeighborSampler, TrainView, ViewSampler
from renderkit.train.fused.gaussians3d import FusedGaussians3D
from renderkit.train.losses import LOSS_UNIT, RenderOutput, background_rgb, with_alpha
from renderkit.train.optim import Adam
from renderkit.train.param_groups import Groups
from renderkit.train.pyramid import Pyramid
from renderkit.train.scene_params.per_view import DELTA_SHAPE, PoseExposureDelta
from renderkit.train.strategies.base import DensifyResult, Strategy
from renderkit.train.strategies.image import Gaussians2DStrategy
from renderkit.train.subpixel import SubpixelView
from renderkit.train.surface_losses import GEOMETRY_OUTPUTS, SurfaceLoss

# Adam's epsilon. An image may be very dark, and its gradients with it.
_EPS_ON_IMAGE, _EPS_ON_VIEWS = 1e-18, 1e-15


class _LossInputs(NamedTuple):
    """What the loss of a step through autograd takes besides its view. No CUDA graph's loss reads it."""

    step: int
    surface: SurfaceLoss
    view: TrainView | None
    """The step's view with its neighbours, if a term needs those."""


class AdamBackend(Backend):
    """Steps every optimised array with one `Adam`, whose buffer the scene's parameters are views of."""

    def __init__(self, problem: Problem, views: int | None) -> None:
        super().__init__(problem, views)
        scene, data, device = problem.scene, problem.data, problem.data.device
        self.ranks, self.loss, self.seed = problem.ranks, problem.loss, problem.config.seed
        self.sampler = ViewSampler(
            data,
            background_rgb(scene, device),
            self.seed,
            self.ranks,
            random_background=self.strategy.has_random_background(),
        )
        self.pyramid, self.neighbors = Pyramid(data.train), NeighborSampler(data, self.seed)
        # A caller's loss may hold arrays of the photos' size.
        self._may_downscale = not self.loss.custom
        self.view_losses = torch.zeros(len(data.train), 2, dtype=torch.int64, device=device)
        """Each view's loss and MSE when it was last seen, in units of `LOSS_UNIT`."""
        self._losses_of = self.view_losses.unbind()
        cameras = data.cameras and data.cameras[0]._replace(viewmat=torch.from_numpy(data.viewmats))
        self.request = render_request(scene, cameras or None)  # with a blend range that suits all the cameras
        self.capacity = IntersectionCapacity(device)
        if not data.target:
            self.capacity.advice = "lower --count or --max-side"
        self.fused = FusedGaussians3D.create(problem, self.request.settings, self.capacity)
        self.graphs = None if self.fused else CudaGraphRunner.create(problem, self.capacity)
        self._loss_inputs, self._subpixel = _LossInputs(0, self.loss.surface, None), None
        if isinstance(self.strategy, Gaussians2DStrategy) and any(self.loss.weights.values()):
            self._subpixel = SubpixelView(self.strategy, data.require_target())
        self._has_post_step = type(self.strategy).post_step is not Strategy.post_step
        parameters = dict(scene.named_parameters())
        self._requires_grad = {name: array.requires_grad for name, array in parameters.items()}
        has_sh = any(name.endswith(".harmonics") and array.any() for name, array in parameters.items())
        self._sh_interval = 0.0 if has_sh else self.strategy.sh_degree_interval

        for array in parameters.values():
            self.ranks.broadcast(array.detach())
        self._normalize_directions()
        self._new_optimizer({name: array.shape for name, array in parameters.items()})
        self._attach()
        self.optimizer.update_min_values()

    def run_steps(self, lr_scales: NDArray[np.float32], progress: Float64Array) -> None:
        """Queues the steps and waits once, to learn whether the tile lists overflowed. Then it repeats those.

        From the first step that overflows, Adam's `skip` flag is set and nothing changes.
        """
        ctx = launch_context(self.data.device)
        pending = list(zip(lr_scales.tolist(), progress.tolist(), strict=True))
        while pending:
            self._attach_if_moved()
            # A graph's first step of a stage runs alone, as it is the likeliest to overflow.
            queued = pending[:1] if self._has_post_step or (self.graphs and not self.stage_step) else pending
            try:
                for offset, (lr_scale, step_progress) in enumerate(queued):
                    self._step(ctx, offset, lr_scale, step_progress)
            finally:  # a caller's loss may raise
                taken = self.optimizer.steps_taken()
                self.step += taken
                self.stage_step += taken
            pending = pending[taken:]
            self.capacity.check_and_grow()
            if taken and self._has_post_step:
                self._post_step(queued[0][1])

    def _step(self, ctx: kernels.Device, offset: int, lr_scale: float, progress: float) -> None:
        """Queues the step that comes `offset` steps after those that have been taken."""
        step = self.step + offset
        index, background = self.sampler.sample(step)
        side = max(self.data.train.stored[index].image.shape[:2])
        downscale = self.strategy.downscale_at(progress, side) if self._may_downscale else 1
        view, losses = self.pyramid.fetch(index, downscale), self._losses_of[index]
        surface, loss_view = self.loss.surface.at(progress), view
        if view.camera and "neighbors" in surface.needs | self.loss.needs:
            loss_view = self._with_neighbors(view, index, step, downscale)
        sh_degree = (
            min(int(progress / self._sh_interval), MAX_SH_DEGREE) if self._sh_interval else MAX_SH_DEGREE
        )

        self.optimizer.update_lr_scales()
        number = 1 + (self.stage_step + offset if self.schedule.restarts else step)
        adam_step = self.optimizer.prepare_step(number, lr_scale, progress)
        if self.fused:
            photometric = self.loss.native(view, background, losses)
            self.fused.forward_backward(
                index, view, photometric, surface.native(loss_view, losses, step) if surface.needs else None,
                surface.flatness, sh_degree, adam_step if self.ranks.world_size == 1 else None,
            )  # fmt: skip
        else:
            self._loss_inputs = _LossInputs(step, surface, loss_view if loss_view is not view else None)
            is_subpixel = self._subpixel and self._subpixel.prepare(step)
            function = self._forward_backward_subpixel if is_subpixel else self._forward_backward
            if self.graphs and self.graphs.is_worthwhile:
                self.graphs.run(function, view, index, background, losses, sh_degree)
            else:
                function(view, index, background, losses, sh_degree)
        self.ranks.all_reduce(self.optimizer.grad)
        adam_step.apply(ctx)
        for inject_noise in self._noise_injectors:
            inject_noise(ctx, _hash(self.seed, step), progress, lr_scale * math.sqrt(self.ranks.world_size))

    @torch.no_grad()
    def _with_neighbors(self, view: TrainView, index: int, step: int, downscale: float) -> TrainView:
        """The view with this step's neighbours, and all of them with their refined poses."""

        def refined(view: TrainView, index: int) -> TrainView:
            if not (view.camera and "poses" in self.deltas):
                return view
            return replace(
                view, camera=PoseExposureDelta.for_view(self.deltas, index).apply_pose(view.camera)
            )

        others = self.neighbors.sample(index, step)
        neighbors = tuple(refined(self.pyramid.fetch(other, downscale), other) for other in others)
        return replace(refined(view, index), neighbors=neighbors)

    @torch.enable_grad()
    def _forward_backward(
        self, view: TrainView, index: int | Tensor, background: Tensor, losses: Tensor, sh_degree: int
    ) -> None:
        """Writes one view's gradient to the optimiser, through autograd."""
        out = self._render(view, index, background, sh_degree)
        _, surface, loss_view = self._loss_inputs
        outputs = self.loss.outputs_and_grads(out, loss_view or view, background, losses)
        if surface.terms:
            outputs.append((total := surface(out, loss_view or view), None))
            losses[0] += (total.detach() / LOSS_UNIT).long()
        self._backward(outputs)

    @torch.enable_grad()
    def _forward_backward_subpixel(
        self, view: TrainView, index: int | Tensor, background: Tensor, losses: Tensor, sh_degree: int
    ) -> None:
        """The same, plus the gradient of a subpixel step."""
        assert self._subpixel
        between, offset = self._subpixel.view, self._subpixel.offset
        out, shifted = (self._render(view, index, background, sh_degree, at) for at in (None, offset))
        outputs = self.loss.outputs_and_grads(out, view, background, losses)
        self._backward([*outputs, (self.loss.of_subpixel_view(shifted, between), None)])

    def _backward(self, outputs: list[tuple[Tensor, Tensor | None]]) -> None:
        if not (outputs := [(output, grad) for output, grad in outputs if output.requires_grad]):
            what = "loss" if self.loss.custom else "image"
            raise OptionError(
                ("optimize",), f"the {what} does not depend on {', '.join(self.problem.groups)}"
            )
        self.optimizer.backward(outputs, self._leaves)
        if self.loss.custom:
            self.loss.check_finite(self.optimizer.grad)

    def _render(
        self,
        view: TrainView,
        index: int | Tensor,
        background: Tensor,
        sh_degree: int,
        sample_offset: Tensor | None = None,
    ) -> RenderOutput:
        """Renders a view, with the scene parameters and the view's own corrections applied."""
        settings = replace(
            self.request.settings, sh_degree=sh_degree, straight_through=True, sample_offset=sample_offset,
            silhouette_gradients=self.strategy.silhouette_gradients, estimate_normals=False,
        )  # fmt: skip
        if view.camera is None:
            out = self._render_request(
                self.problem.scene_params.apply(replace(self.request, settings=settings), self.deltas)
            )
            return replace(out, color=out.color.expand(-1, -1, view.image.shape[2] - view.has_alpha))
        delta = PoseExposureDelta.for_view(self.deltas, index)
        width, height = view.camera.width, view.camera.height
        settings = replace(
            settings, camera=delta.apply_pose(view.camera), width=width, height=height,
            resolution_scale=height / self.scene.size[1],
        )  # fmt: skip
        request = self.problem.scene_params.apply(replace(self.request, settings=settings), self.deltas)
        out = self._render_request(replace(request, background=None))
        frame = Frame(out.color, out.alpha, out.depth)
        return replace(
            out,
            color=delta.apply_exposure(frame, background if self.sampler.is_random else request.background),
        )

    def _render_request(self, request: RenderRequest) -> RenderOutput:
        """Renders the outputs that the step's loss needs."""
        step, surface, _ = self._loss_inputs
        if GEOMETRY_OUTPUTS.isdisjoint(surface.needs | self.loss.needs):
            return RenderOutput(*request.render(), self.scene, step=step)
        color, alpha, depth, normal, surface_depth = request.render_geometry()
        return RenderOutput(color, alpha, depth, self.scene, normal, surface_depth, step)

    @torch.no_grad()
    def _post_step(self, progress: float) -> None:
        for name, model in self.scene.objects.items():
            self.strategy.post_step(model, self.train_state(progress, partial(self._grad_norms, name)))

    @torch.no_grad()
    def densify(self, count: int, progress: float) -> None:
        """Gives each object the rows that the strategy chooses, and reindexes Adam's moments to match."""
        self._attach_if_moved()
        changes: dict[str, tuple[Tensor | slice, Tensor]] = {}
        for name, model in self.scene.objects.items():
            train_state = self.train_state(progress, partial(self._grad_norms, name))
            wanted = count if len(self.scene.objects) == 1 else model.count
            if result := self.strategy.densify(model, train_state, wanted):
                changes |= {
                    f"objects.{name}.{key}": rows for key, rows in _row_changes(model, result).items()
                }
        if not changes:
            if self.schedule.restarts:
                self.optimizer.state[1:].zero_()
            return
        old_states, arrays = self.optimizer.states, dict(self.scene.named_parameters())
        shapes = {name: array.shape for name, array in arrays.items()}
        for name, (kept, added) in changes.items():
            rows = len(arrays[name]) if isinstance(kept, slice) else len(kept)
            shapes[name] = torch.Size([rows + len(added), *added.shape[1:]])
        self.is_consistent = False
        self._new_optimizer(shapes)
        planes = 1 if self.schedule.restarts else 3  # the values alone, or the moments too
        for name, state in self.optimizer.states.items():
            kept, added = changes.get(name, (slice(None), state[0, :0]))
            state[:planes, : state.shape[1] - len(added)] = old_states[name][:planes, kept]
            state[0, state.shape[1] - len(added) :] = added
        frozen = {
            name: torch.cat([arrays[name][kept], added])
            for name, (kept, added) in changes.items()
            if name not in self.optimizer.states
        }
        self._set_arrays(frozen | {name: state[0] for name, state in self.optimizer.states.items()})
        self._attach()
        self.optimizer.update_min_values()
        self.is_consistent = True

    def _new_optimizer(self, shapes: Mapping[str, torch.Size]) -> None:
        """Replaces the optimiser with one of zeros, for the objects' arrays in these shapes."""
        problem, groups = self.problem, Groups()
        for name, group in problem.groups.items():
            lr_scale = 1 if isinstance(group.activation, SigmoidActivation) else self.schedule.lr_scale
            groups[name] = replace(group, lr=group.lr * lr_scale, l1_weight=group.l1_weight * self.loss.scale)
        other_shapes: dict[str, tuple[int, ...]]
        other_shapes = dict.fromkeys(PoseExposureDelta._fields, (len(self.data.train), *DELTA_SHAPE))
        other_shapes |= {name: (size,) for name, size in problem.scene_params.sizes.items()}
        self.optimizer = Adam(
            groups, {**other_shapes, **shapes}, self.data.device, (self.strategy.beta1, self.strategy.beta2),
            _EPS_ON_IMAGE if self.data.target else _EPS_ON_VIEWS, self.ranks.world_size,
        )  # fmt: skip

    def _attach_if_moved(self) -> None:
        """Attaches again after `finish`, or if a caller has replaced a parameter or its data."""
        if self._attached != _identities(self.scene):
            self._attach()

    @torch.no_grad()
    def _attach(self) -> None:
        """Makes the scene's parameters views of the optimiser's buffer, and binds the kernels to them."""
        arrays, self._leaves = dict(self.scene.named_parameters()), []
        for name, array in arrays.items():
            array.requires_grad_(name in self.optimizer.states)
        for name, state in self.optimizer.states.items():
            if name not in arrays:
                self.deltas[name] = nn.Parameter(state[0])
            elif arrays[name].shape != state[0].shape:
                raise InputError(COUNT_CHANGED)
            elif arrays[name].data_ptr() != state[0].data_ptr():
                arrays[name].data = state[0].copy_(arrays[name])
            self._leaves.append(arrays[name] if name in arrays else self.deltas[name])
        injectors = (
            self.strategy.noise_injector(model, self.data, self._groups_of(name), self.optimizer.skip)
            for name, model in self.scene.objects.items()
        )
        self._noise_injectors, self._attached = [*filter(None, injectors)], _identities(self.scene)
        for kernels_user in (self.fused, self.graphs):
            if kernels_user:
                kernels_user.attach(self.optimizer)

    def _set_arrays(self, arrays: Mapping[str, Tensor]) -> None:
        for name, model in self.scene.objects.items():
            model.set_arrays(
                {key: arrays[full] for key in model.arrays() if (full := f"objects.{name}.{key}") in arrays}
            )

    def _groups_of(self, object_name: str) -> Groups:
        prefix = f"objects.{object_name}."
        return {
            name.removeprefix(prefix): group
            for name, group in self.problem.groups.items()
            if name.startswith(prefix)
        }

    def _grad_norms(self, object_name: str, key: str) -> Tensor:
        if (name := f"objects.{object_name}.{key}") not in self.optimizer.states:
            raise InputError(f"grad_norms: {name} is not optimised")
        return self.optimizer.grad_norms(name)

    @torch.no_grad()
    def _normalize_directions(self) -> None:
        """Gives the optimised quaternions and normals unit length, which their learning rates assume."""
        for name, array in self.scene.named_parameters():
            if (group := self.problem.groups.get(name)) and isinstance(group.activation, NormalizeActivation):
                array.copy_(nn.functional.normalize(array, dim=-1))

    @torch.no_grad()
    def _render_image(self) -> tuple[RenderOutput, TrainView]:
        view = self.data.train.stored[0]
        return self._render(view, 0, self.sampler.backgrounds[0], MAX_SH_DEGREE), view

    def ignores(self, key: str) -> bool:
        return key.startswith("fused_") and isinstance(self.strategy, Gaussians2DStrategy)

    def residual(self) -> Tensor:
        target = self.data.require_target()
        rendered = with_alpha(*self._render_image()).color.permute(2, 0, 1)
        return ((rendered - target.pixels) / target.channel_scale).contiguous()

    @torch.no_grad()
    def metrics(self) -> tuple[Tensor, int]:
        """An image is rendered anew. Views count as they were when this rank last saw each."""
        if self.data.target:
            return self.loss.measure(*self._render_image()), primitive_count(self.scene)
        seen = self.view_losses.any(1).count_nonzero().clamp(min=1)
        return self.view_losses.sum(0) * LOSS_UNIT / seen, primitive_count(self.scene)

    def sync_to_scene(self) -> None:
        self.problem.scene_params.sync_to_scene(self.deltas)

    def end_schedule(self) -> None:
        self._normalize_directions()

    def finish(self) -> None:
        self.sync_to_scene()
        for name, array in self.scene.named_parameters():
            if name in self.optimizer.states:
                array.data = array.detach().clone()
            array.requires_grad_(self._requires_grad[name])

    def extra_summary(self) -> dict[str, Any]:
        """`fitted`, and `no_gradient`: the names with a second moment of zero, unless the match is exact."""
        constant = {
            f"objects.{name}.{key}"
            for name, model in self.scene.objects.items()
            for key in model.arrays()
            if model.has_zero_grad(key)
        }
        states = {name: state for name, state in self.optimizer.states.items() if state.numel()}
        no_gradient = [name for name, state in states.items() if name in constant or not state[2].any()]
        is_inexact = no_gradient and self.stage_step and self.metrics()[0][1] > 0
        keys = {
            "fitted": self.problem.scene_params.values(self.deltas),
            "no_gradient": is_inexact and no_gradient,
        }
        return {key: value for key, value in keys.items() if value}

    def state_dict(self) -> dict[str, Tensor]:
        return {
            **super().state_dict(),
            **{
                name: array.detach() for name, array in (*self.scene.named_parameters(), *self.deltas.items())
            },
            **{f"adam.{name}": state[1:] for name, state in self.optimizer.states.items()},
            **{f"min_values.{name}": bounds for name, bounds in self.optimizer.min_values.items()},
            "view_losses": self.view_losses,
        }

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        if state["view_losses"].shape != self.view_losses.shape:
            raise InputError("the state is of a fit to another number of views")
        super().load_state_dict(state)
        names = [name for name, _ in self.scene.named_parameters()]
        self._new_optimizer({name: state[name].shape for name in names})
        for name, stored in self.optimizer.states.items():
            stored[0], stored[1:] = state[name], state[f"adam.{name}"]
        values = {name: stored[0] for name, stored in self.optimizer.states.items()}
        self._set_arrays({name: values[name] if name in values else state[name].clone() for name in names})
        self.view_losses.copy_(state["view_losses"])
        self._attach()
        for name, bounds in self.optimizer.min_values.items():
            bounds.copy_(state[f"min_values.{name}"])


def _row_changes(model: Primitive, result: DensifyResult) -> dict[str, tuple[Tensor | slice, Tensor]]:
    """The kept and the added rows of each array, once a strategy's result has been validated."""
    if not isinstance(result, DensifyResult):
        raise TypeError(f"densify: must return a DensifyResult or None, not {type(result).__name__}")
    kept, changes = result.kept, dict[str, tuple[Tensor | slice, Tensor]]()
    if kept is not None and kept.dtype == torch.bool:
        if kept.shape != (model.count,):
            raise InputError(f"densify: `kept` must have the shape ({model.count},), not {tuple(kept.shape)}")
        kept = kept.nonzero()[:, 0]
    elif kept is not None and (
        kept.ndim != 1 or kept.is_floating_point() or ((kept < 0) | (kept >= model.count)).any()
    ):
        raise InputError(f"densify: `kept` must be a mask, or a list of indices from 0 to {model.count - 1}")
    for key, array in model.arrays().items():
        if (added := result.added.get(key) if result.added else array[:0]) is None:
            raise InputError(f"densify: `added` lacks {key}")
        rows = len(next(iter(changes.values()))[1] if changes else added)
        if added.shape != (shape := (rows, *array.shape[1:])):
            raise InputError(
                f"densify: the added {key} must have the shape {shape}, not {tuple(added.shape)}"
            )
        changes[key] = slice(None) if kept is None else kept, added.to(array)
    if kept is not None and not len(kept) + rows:
        raise InputError("densify: leaves no primitive")
    return changes


def _identities(scene: Scene) -> list[tuple[int, int]]:
    return [
        (id(array), array.data_ptr())
        for _, model in scene.objects.items()
        for array in model.arrays().values()
    ]


def _hash(seed: int, step: int) -> int:
    """A step's seed. The kernel adds multiples of another odd number to it, so no two steps share samples."""
    return (seed << 32 | step) * 0xD1342543DE82EF95 % 2**64
