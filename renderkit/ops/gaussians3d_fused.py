"""All the stages of 3D Gaussian splatting in one call, for eager code.

As one autograd node they take a fifth off a small scene's time on a GPU. Projection can then also write the
depth keys of tile binning, and leave out the culled splats, which no one else sees.
"""

from typing import Any

import torch
from torch import Tensor

from renderkit.ops.gaussians3d_pipeline import (
    NO_SH,
    OPACITY_COLUMN,
    ProjectInputs,
    ProjectOptions,
    project,
    project_backward,
    project_forward,
    rasterize,
    rasterize_backward,
    rasterize_forward,
)
from renderkit.ops.registry import (
    DIRECT,
    RECORDED,
    Tensors,
    bare_apply,
    contiguous_grad_outputs,
    dispatch_route,
)
from renderkit.ops.sh import is_fused, sh_colors


def project_and_rasterize(
    inputs: ProjectInputs, colors: Tensor | None, backgrounds: Any, options: ProjectOptions, capacity: int
) -> Tensors:
    """Returns the outputs of `rasterize`. `colors` is for Gaussians with no SH."""
    is_sh_separate = _is_sh_separate(inputs, options)
    if not is_sh_separate:
        tensors = *inputs, colors, backgrounds
        route = dispatch_route(tensors)
        if route == RECORDED:
            outputs: Tensors = _apply((options, capacity), *tensors)
            return outputs
        if route == DIRECT:
            return _forward(inputs, colors, backgrounds, options, capacity, for_backward=False)[:4]
    raster_inputs = *project_with_colors(inputs, colors, options), backgrounds
    raw_colors = colors is not None or is_sh_separate
    return rasterize(raster_inputs, (options.width, options.height, raw_colors, capacity))


def project_with_colors(
    inputs: ProjectInputs, colors: Tensor | None, options: ProjectOptions
) -> tuple[Tensor, Tensor]:
    """The splats, and their colours: the ones given, or else those of the SH."""
    if not _is_sh_separate(inputs, options):
        splats, own_colors, *_ = project(inputs, options)
        return splats, own_colors if colors is None else colors
    assert inputs.sh is not None
    splats = project(inputs._replace(sh=None), options._replace(sh_degree=NO_SH))[0]
    visible = splats[..., OPACITY_COLUMN] > 0
    return splats, sh_colors(options.sh_degree, inputs.means, inputs.sh, inputs.viewmats, visible)


def _is_sh_separate(inputs: ProjectInputs, options: ProjectOptions) -> bool:
    """Whether there are SH that projection cannot evaluate, which need an op of their own."""
    return inputs.sh is not None and not is_fused(options.sh_degree, inputs.sh)


def _forward(
    inputs: ProjectInputs, colors: Tensor | None, backgrounds: Any, options: ProjectOptions, capacity: int,
    *, for_backward: bool,
) -> tuple[Any, ...]:  # fmt: skip
    """Returns the results of `rasterize_forward`, and then its tensor inputs."""
    splats, own_colors, *_, binning = project_forward(inputs, options, for_binning=True, skips_culled=True)
    raster_inputs = splats, own_colors if colors is None else colors, backgrounds
    results = rasterize_forward(
        *raster_inputs, options.width, options.height, colors is not None, capacity,
        binning=binning, for_backward=for_backward,
    )  # fmt: skip
    return *results, *raster_inputs


class _ProjectAndRasterize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: tuple[ProjectOptions, int], *tensors: Any) -> Any:
        *arrays, colors, backgrounds = tensors
        results = _forward(ProjectInputs(*arrays), colors, backgrounds, *settings, for_backward=True)
        ctx.options = settings[0]
        ctx.save_for_backward(*results[4:], *arrays)
        ctx.set_materialize_grads(False)
        return results[:4]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        _, *needs_input_grad, needs_colors, needs_backgrounds = ctx.needs_input_grad
        saved, options = ctx.saved_tensors, ctx.options
        inputs, has_sh = saved[6:], options.sh_degree != NO_SH
        grad_splats, grad_colors, grad_backgrounds = rasterize_backward(
            (True, has_sh or needs_colors, needs_backgrounds), *contiguous_grad_outputs("gaussians3d", grads),
            *saved[:6], options.width, options.height,
        )  # fmt: skip
        # Unless the graph is retained, the rasteriser's memory is freed for the Gaussians' gradients.
        del saved
        ctx.maybe_clear_saved_tensors()
        grad_outputs = grad_splats, grad_colors if has_sh else None, None
        results = project_backward(needs_input_grad, grad_outputs, inputs, options)
        return None, *results, None if has_sh else grad_colors, grad_backgrounds


_apply = bare_apply(_ProjectAndRasterize)
