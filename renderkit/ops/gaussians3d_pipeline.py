"""The stages of 3D Gaussian splatting as ops: projection, tile binning and rasterisation.

Projection gives a 2D splat for each Gaussian in each image; csrc/gaussians3d/splat.h says what it holds. The
cameras' leading axes are the images'. The Gaussians' are the first few of those, or none. The callers have
validated the arguments.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from renderkit.ops.camera import VIEWMAT_SIZE, camera_grad_partials, reduce_camera_grads
from renderkit.ops.capacity import active_capacity, check_intersection_count
from renderkit.ops.frame import background_gradient
from renderkit.ops.native import (
    kernels,
    launch_context,
    maybe_to_dlpack,
    maybe_workspace,
    to_dlpack,
    workspace,
)
from renderkit.ops.registry import (
    RECORDED,
    MaybeTensors,
    Tensors,
    bare_apply,
    contiguous_grad_outputs,
    define_nondifferentiable_op,
    define_op,
    dispatch_route,
    empty_dynamic,
)

_native = kernels.gaussians3d
_SPLAT_SIZE: int = _native.splat_size
DEPTH_COLUMN: int = _native.depth_column
OPACITY_COLUMN: int = _native.opacity_column
_STATE_PLANES: int = _native.state_planes

# The SH degree that stands for plain colours.
NO_SH = -1


class ProjectInputs(NamedTuple):
    """The tensors that `project` takes, explained with the options in csrc/gaussians3d/project.h."""

    means: Tensor
    quats: Tensor | None
    scales: Tensor
    opacities: Tensor
    base_colors: Tensor | None
    sh: Tensor | None
    viewmats: Tensor
    intrinsics: Tensor


class ProjectOptions(NamedTuple):
    """The scalar arguments of `project`, in the order of its schema."""

    width: int
    height: int
    camera_model: int
    sh_degree: int
    antialiased: bool
    near: float
    far: float
    blur: float
    radius_clip: float = 0.0
    with_extras: bool = False


def _unpack(arguments: Sequence[Any]) -> tuple[ProjectInputs, ProjectOptions]:
    count = len(ProjectInputs._fields)
    return ProjectInputs(*arguments[:count]), ProjectOptions(*arguments[count:])


def _allocate_splats(inputs: ProjectInputs, options: ProjectOptions) -> list[Any]:
    rows, new = (*inputs.viewmats.shape[:-2], inputs.means.shape[-2]), inputs.means.new_empty
    results = [new((*rows, _SPLAT_SIZE)), None if inputs.sh is None else new((*rows, 3))]
    if options.with_extras:
        return [*results, new((*rows, 2)), new((*rows, 2), dtype=torch.int32), new((*rows, 3))]
    return [*results, None, None, None]


def _native_projector(inputs: ProjectInputs, options: ProjectOptions) -> kernels.gaussians3d.Projector:
    *batch, count, _ = inputs.means.shape
    scenes = math.prod(batch)
    views = inputs.viewmats.numel() // (VIEWMAT_SIZE * scenes) if scenes else 1
    row_size = 0 if inputs.sh is None else 3 * inputs.sh.shape[-2]
    arguments: tuple[Any, ...] = *map(maybe_to_dlpack, inputs), scenes, views, count, row_size, *options
    return _native.Projector(launch_context(inputs.means.device), *arguments)


def _project_forward(inputs: ProjectInputs, options: ProjectOptions) -> list[Any]:
    results = _allocate_splats(inputs, options)
    _native_projector(inputs, options).forward(*map(maybe_to_dlpack, results))
    return results


def _project_backward(
    needs_input_grad: Sequence[bool],
    grad_outputs: MaybeTensors,
    inputs: ProjectInputs,
    options: ProjectOptions,
) -> list[Any]:
    """The projection's backward pass. `grad_outputs` are those of the splats, the colours and `means2d`."""
    *gaussians, viewmats, _ = inputs
    *needs_input_grad, needs_viewmats, needs_intrinsics = needs_input_grad
    call, partials = _native_projector(inputs, options), None
    new: Any = torch.empty_like if viewmats.numel() else torch.zeros_like  # with no images, no kernel runs
    grads = [
        new(tensor) if needed else None for tensor, needed in zip(gaussians, needs_input_grad, strict=True)
    ]
    if needs_viewmats or needs_intrinsics:
        partials = camera_grad_partials(viewmats, call.num_camera_partials())
    call.backward(*map(maybe_to_dlpack, (*grad_outputs, *grads, partials)))
    return [*grads, *reduce_camera_grads(partials)]


def _project_op_backward(
    needs_input_grad: Sequence[bool],
    grad_splats: Any,
    grad_colors: Any,
    grad_means2d: Any,
    _grad_radii: Any,
    _grad_conics: Any,
    *arguments: Any,
) -> MaybeTensors:
    inputs, options = _unpack(arguments)
    if grad_splats is None:
        grad_splats = _allocate_splats(inputs, options)[0].zero_()
    # In a traced graph, the outputs that were not made have empty gradients.
    grad_outputs = (
        grad_splats,
        None if inputs.sh is None else grad_colors,
        grad_means2d if options.with_extras else None,
    )
    return _project_backward(needs_input_grad, grad_outputs, inputs, options)


# `colors` is output only with `sh`, and the last three only `with_extras`. Of those three only `means2d`
# passes a gradient, which stands for that of the splats' x and y.
project = define_op(
    "gaussians3d_project",
    inputs=("means", "quats?", "scales", "opacities", "base_colors?", "sh?", "viewmats", "intrinsics"),
    options="SymInt width, SymInt height, int camera_model, int sh_degree, bool antialiased, "
    "float near, float far, float blur, float radius_clip, bool with_extras",
    outputs=("splats", "colors", "means2d", "radii", "conics"),
    saved=(),
    allocate=lambda *arguments: _allocate_splats(*_unpack(arguments)),
    forward=lambda *arguments: _project_forward(*_unpack(arguments)),
    backward=_project_op_backward,
)


def _allocate_frame(splats: Tensor, colors: Tensor, width: int, height: int) -> Tensors:
    image_shape, new = (*splats.shape[:-2], height, width), splats.new_empty
    return (
        new((*image_shape, colors.shape[-1])),
        new(image_shape),
        new(image_shape),
        new((_STATE_PLANES, *image_shape)),
    )


def _allocate_rasterize(
    splats: Tensor,
    colors: Tensor,
    _backgrounds: Any,
    _means2d: Any,
    _absgrad_sink: Any,
    width: int,
    height: int,
    _: bool,
) -> Tensors:
    segments, lists = (empty_dynamic(splats, dtype) for dtype in (torch.uint8, torch.int32))
    return *_allocate_frame(splats, colors, width, height), segments, lists


def _native_rasterizer(
    splats: Tensor, colors: Tensor, backgrounds: Any, depth_limits: Any, *options: Any
) -> kernels.gaussians3d.Rasterizer:
    *batch, count, _ = splats.shape
    *color_batch, _, channels = colors.shape
    n_images, images_per_color_set = math.prod(batch), math.prod(batch[len(color_batch) :]) or 1
    arrays = to_dlpack(splats), to_dlpack(colors), maybe_to_dlpack(backgrounds), maybe_to_dlpack(depth_limits)
    return _native.Rasterizer(
        launch_context(splats.device), *arrays, n_images, images_per_color_set, count, channels, *options
    )


def _bin_splats(call: kernels.gaussians3d.Rasterizer, splats: Tensor) -> Tensor:
    """Builds the depth-sorted tile lists. Counting the intersections syncs, unless a capacity is active."""
    depth_order, preset = workspace(call.count_bytes(), splats.device), active_capacity.get()
    capacity = preset.capacity if preset else call.count_intersections(to_dlpack(depth_order))
    check_intersection_count(capacity)
    size, scratch_bytes = call.bin_sizes(capacity)
    lists = splats.new_empty(size, dtype=torch.int32)
    arrays = to_dlpack(depth_order), to_dlpack(workspace(scratch_bytes, splats.device)), to_dlpack(lists)
    if preset:
        call.bin_with_capacity(*arrays, to_dlpack(preset.max_intersections))
    else:
        call.bin(*arrays)
    return lists


# The binning of `rasterize` alone, for splats that are rasterised several times or that MVP interleaves.
bin_splats = define_nondifferentiable_op(
    "gaussians3d_bin",
    inputs=("splats", "colors"),
    options="SymInt width, SymInt height",
    outputs=1,
    allocate=lambda splats, *_: (empty_dynamic(splats, torch.int32),),
    forward=lambda splats, colors, *size: (
        _bin_splats(_native_rasterizer(splats.detach(), colors.detach(), None, None, *size, False), splats),
    ),
)


def _rasterize_forward(
    splats: Tensor,
    colors: Tensor,
    backgrounds: Any,
    _means2d: Any,
    _absgrad_sink: Any,
    width: int,
    height: int,
    raw_colors: bool,
    *,
    for_backward: bool = False,
) -> Tensors:
    call = _native_rasterizer(splats, colors, backgrounds, None, width, height, raw_colors)
    lists = _bin_splats(call, splats)
    frame = _allocate_frame(splats, colors, width, height)
    for_backward = for_backward or splats.requires_grad or colors.requires_grad
    segments = workspace(call.segment_bytes() if for_backward else 0, splats.device)
    call.forward(*map(maybe_to_dlpack, (lists, *frame, segments if len(segments) else None)))
    return *frame, segments, lists


def _rasterize_backward(
    needs_input_grad: Sequence[bool], grad_color: Any, grad_alpha: Any, grad_depth: Any, states: Tensor,
    segments: Any, lists: Tensor, splats: Tensor, colors: Tensor, backgrounds: Any, _means2d: Any,
    absgrad_sink: Any, *options: Any,
) -> MaybeTensors:  # fmt: skip
    _, needs_colors, needs_backgrounds, needs_means2d, needs_absgrad = needs_input_grad
    call = _native_rasterizer(splats, colors, backgrounds, None, *options)
    scratch = maybe_workspace(call.backward_bytes(to_dlpack(lists)), splats.device)
    grad_splats, grad_colors, grad_backgrounds = torch.empty_like(splats), None, None
    if needs_colors:
        grad_colors = torch.empty_like(colors) if splats.numel() else torch.zeros_like(colors)
    absgrad = splats.new_empty(absgrad_sink.shape) if needs_absgrad else None
    grad_outputs = grad_color, grad_alpha, grad_depth
    saved = states, segments if segments is not None and len(segments) else None, lists
    call.backward(scratch, *map(maybe_to_dlpack, (*grad_outputs, *saved, grad_splats, grad_colors, absgrad)))
    if needs_backgrounds and grad_color is None:
        grad_backgrounds = torch.zeros_like(backgrounds)
    elif needs_backgrounds:
        transmittance = states[0, ..., None]
        grad_backgrounds = background_gradient(grad_color, transmittance)
    grad_means2d = grad_splats[..., :2].clone() if needs_means2d else None
    return grad_splats, grad_colors, grad_backgrounds, grad_means2d, absgrad


# `means2d` and `absgrad_sink`, both `(..., N, 2)`, are not read. The first gets the gradient of the splats' x
# and y, and the second gsplat's absgrad: the sum over pixels of that gradient's absolute value. `raw_colors`
# skips the splats whose colours are not finite.
rasterize = define_op(
    "gaussians3d_rasterize",
    inputs=("splats", "colors", "backgrounds?", "means2d?", "absgrad_sink?"),
    options="SymInt width, SymInt height, bool raw_colors",
    outputs=("color", "alpha", "depth"),
    saved=("states", "segments", "lists"),
    allocate=_allocate_rasterize,
    forward=_rasterize_forward,
    backward=_rasterize_backward,
)


def _rasterize_binned_forward(
    splats: Tensor, colors: Tensor, lists: Tensor, depth_limits: Any, *size: int
) -> Tensors:
    frame = _allocate_frame(splats, colors, *size)
    _native_rasterizer(splats, colors, None, depth_limits, *size, False).forward(
        *map(maybe_to_dlpack, (lists, *frame, None))
    )
    return frame


def _rasterize_binned_backward(needs_input_grad: Sequence[bool], *arguments: Any) -> MaybeTensors:
    grad_color, grad_alpha, grad_depth, states, splats, colors, lists, _depth_limits, *size = arguments
    needs = True, needs_input_grad[1], False, False, False
    grads = _rasterize_backward(
        needs,
        grad_color,
        grad_alpha,
        grad_depth,
        states,
        None,
        lists,
        splats,
        colors,
        None,
        None,
        None,
        *size,
        False,
    )
    return *grads[:2], None, None


# `rasterize` over the lists of `bin_splats`. With `depth_limits`, `(..., H, W)`, a pixel composites only the
# splats that are nearer. The limits must need no gradient.
rasterize_binned = define_op(
    "gaussians3d_rasterize_binned",
    inputs=("splats", "colors", "lists", "depth_limits?"),
    options="SymInt width, SymInt height",
    outputs=("color", "alpha", "depth"),
    saved=("states",),
    allocate=lambda splats, colors, _lists, _depth_limits, *size: _allocate_frame(splats, colors, *size),
    forward=_rasterize_binned_forward,
    backward=_rasterize_binned_backward,
)


def project_and_rasterize(
    inputs: ProjectInputs, colors: Tensor | None, backgrounds: Any, options: ProjectOptions
) -> Tensors:
    """Runs all the stages, and returns colour, alpha and depth. `colors` is for Gaussians with no SH."""
    tensors = *inputs, colors, backgrounds
    if dispatch_route(tensors) == RECORDED:
        frame: Tensors = _apply_fused(options, *tensors)
        return frame
    splats, sh_colors, *_ = project(inputs, options)
    raster_inputs = splats, sh_colors if colors is None else colors, backgrounds, None, None
    return rasterize(raster_inputs, (options.width, options.height, colors is not None))


class _ProjectAndRasterize(torch.autograd.Function):
    """All the stages as one autograd node, which takes a fifth off a small scene's time on a GPU."""

    @staticmethod
    def forward(ctx: Any, options: ProjectOptions, *tensors: Any) -> Any:
        *arrays, colors, backgrounds = tensors
        splats, sh_colors, *_ = _project_forward(ProjectInputs(*arrays), options)
        raster_inputs = splats, sh_colors if colors is None else colors, backgrounds
        ctx.options, ctx.raster_options = options, (options.width, options.height, colors is not None)
        color, alpha, depth, *saved = _rasterize_forward(
            *raster_inputs, None, None, *ctx.raster_options, for_backward=True
        )
        ctx.save_for_backward(*saved, *raster_inputs, *arrays)
        ctx.set_materialize_grads(False)
        return color, alpha, depth

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        _, *needs_input_grad, needs_colors, needs_backgrounds = ctx.needs_input_grad
        states, segments, lists, splats, colors, backgrounds, *arrays = ctx.saved_tensors
        inputs, has_sh = ProjectInputs(*arrays), ctx.options.sh_degree != NO_SH
        raster_needs = True, has_sh or needs_colors, needs_backgrounds, False, False
        grad_splats, grad_colors, grad_backgrounds, *_ = _rasterize_backward(
            raster_needs, *contiguous_grad_outputs("gaussians3d", grads),
            states, segments, lists, splats, colors, backgrounds, None, None, *ctx.raster_options,
        )  # fmt: skip
        # Unless the graph is retained, the rasteriser's memory is freed for the Gaussians' gradients.
        del states, segments, lists, splats, colors
        ctx.maybe_clear_saved_tensors()
        results = _project_backward(
            needs_input_grad, (grad_splats, grad_colors if has_sh else None, None), inputs, ctx.options
        )
        return None, *results, None if has_sh else grad_colors, grad_backgrounds


_apply_fused = bare_apply(_ProjectAndRasterize)
