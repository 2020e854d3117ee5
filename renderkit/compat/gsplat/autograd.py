"""Projection and rasterisation as two autograd nodes, with gsplat's `means2d` between them, and packing.

Trainers read the gradient of `means2d`, so it must be a tensor that the image's gradient passes through. A
small call's time is mostly Python's, so only the tensors that carry a gradient are the nodes' inputs and
outputs.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from renderkit.ops.gaussians3d_pipeline import (
    NO_CAPACITY,
    NO_SH,
    ProjectInputs,
    ProjectOptions,
    project_backward,
    project_forward,
    rasterize_backward,
    rasterize_forward,
)
from renderkit.ops.registry import DIRECT, TRACED, bare_apply, contiguous_grad_outputs, dispatch_route

# The flat indices of the visible (camera, Gaussian) pairs that packed arrays hold. None if not packed.
VisibleIds = Tensor | None


class RenderState:
    """What one call's two nodes share, besides the tensors that carry a gradient."""

    # Projection sets these.
    radii: Tensor
    conics: Tensor
    binning: Tensor | None
    # The caller sets these before it rasterises.
    visible: VisibleIds
    absgrad: bool
    with_depth: bool

    def __init__(self, options: ProjectOptions) -> None:
        self.options = options


def project_splats(state: RenderState, inputs: ProjectInputs) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the splats, their colours if there is SH, and `means2d`."""
    route = dispatch_route(inputs)
    if route == DIRECT:
        return _project(state, inputs)
    outputs: tuple[Tensor, Tensor, Tensor] = (_Project.apply if route == TRACED else _apply_project)(
        state, *inputs
    )
    return outputs


def rasterize_splats(
    state: RenderState, splats: Tensor, colors: Tensor, backgrounds: Tensor | None, means2d: Tensor
) -> tuple[Tensor, ...]:
    """Returns the image, alpha and, if the state asks for it, the expected depth, with channel axes.

    `means2d`, which may be packed, is not read. It gets the gradient of the splats' x and y.
    """
    route = dispatch_route((splats, colors, backgrounds))
    if route == DIRECT:
        return _rasterize(state, splats, colors, backgrounds, for_backward=False)[:3]
    apply = _Rasterize.apply if route == TRACED else _apply_rasterize
    outputs: tuple[Tensor, ...] = apply(state, splats, colors, backgrounds, means2d)
    return outputs


def pack(tensor: Tensor, visible: VisibleIds) -> Tensor:
    """Selects the rows of the visible (camera, Gaussian) pairs, if the output is packed."""
    return tensor if visible is None else tensor.flatten(0, -2).index_select(0, visible)


def pair_ids(visible: Tensor, splats: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The batch, camera and Gaussian of each visible pair."""
    cameras, count = splats.shape[-3:-1]
    image_ids = visible // count
    return image_ids // cameras, image_ids % cameras, visible % count


def with_sparse_gradient(tensor: Tensor) -> Tensor:
    """The same tensor, with a gradient that is sparse in its rows."""
    result: Tensor = _SparseGradient.apply(tensor)
    return result


def _project(state: RenderState, inputs: ProjectInputs) -> tuple[Tensor, Tensor, Tensor]:
    splats, colors, means2d, state.radii, state.conics, state.binning = project_forward(
        inputs, state.options, for_binning=True
    )
    return splats, colors, means2d


def _rasterize(
    state: RenderState, splats: Tensor, colors: Tensor, backgrounds: Tensor | None, *, for_backward: bool
) -> tuple[Any, ...]:
    options = state.options
    return rasterize_forward(
        splats, colors, backgrounds, options.width, options.height, options.sh_degree == NO_SH, NO_CAPACITY,
        binning=state.binning, for_backward=for_backward, with_depth=state.with_depth, keepdim=True,
    )  # fmt: skip


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: RenderState, *inputs: Any) -> Any:
        outputs = _project(state, ProjectInputs(*inputs))
        ctx.options = state.options
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad_splats: Any, grad_colors: Any, grad_means2d: Any) -> Any:
        if grad_means2d is not None and grad_splats is not None:
            # Unless a loss or a hook changed it, it is still the view of `grad_splats` that `_Rasterize`
            # gave.
            grad_means2d = None if grad_means2d.data_ptr() == grad_splats.data_ptr() else grad_means2d
        grad_outputs = contiguous_grad_outputs("rasterization", (grad_splats, grad_colors, grad_means2d))
        return None, *project_backward(ctx.needs_input_grad[1:], grad_outputs, ctx.saved_tensors, ctx.options)


class _Rasterize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, state: RenderState, splats: Tensor, colors: Tensor, backgrounds: Any, means2d: Tensor
    ) -> Any:
        results = _rasterize(state, splats, colors, backgrounds, for_backward=True)
        ctx.settings = state.options, state.visible, weakref.ref(means2d) if state.absgrad else None
        ctx.save_for_backward(*results[4:], splats, colors, backgrounds)
        ctx.set_materialize_grads(False)
        return results[:3]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        _, *needs_input_grad, needs_means2d = ctx.needs_input_grad
        (options, visible, means2d_ref), saved = ctx.settings, ctx.saved_tensors
        means2d = means2d_ref() if means2d_ref and needs_means2d else None
        absgrad = None if means2d is None else means2d.new_empty((*saved[3].shape[:-1], 2))
        grad_splats, grad_colors, grad_backgrounds = rasterize_backward(
            needs_input_grad, *contiguous_grad_outputs("rasterization", grads), None, *saved,
            options.width, options.height, absgrad=absgrad,
        )  # fmt: skip
        if absgrad is not None:
            means2d.absgrad = pack(absgrad, visible)  # type: ignore[union-attr]
        grad_means2d = pack(grad_splats.narrow(-1, 0, 2), visible) if needs_means2d else None
        return None, grad_splats, grad_colors, grad_backgrounds, grad_means2d


class _SparseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad.to_sparse(1)


_apply_project, _apply_rasterize = bare_apply(_Project), bare_apply(_Rasterize)
