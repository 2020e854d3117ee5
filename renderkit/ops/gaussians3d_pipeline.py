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
from renderkit.ops.capacity import active_capacity, check_intersection_count, check_not_capturing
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
    MaybeTensors,
    Tensors,
    define_nondifferentiable_op,
    define_op,
    empty_dynamic,
)

_native = kernels.gaussians3d
_SPLAT_SIZE: int = _native.splat_size
DEPTH_COLUMN: int = _native.depth_column
OPACITY_COLUMN: int = _native.opacity_column
_STATE_PLANES: int = _native.state_planes

# The SH degree that stands for plain colours, and the capacity that stands for counting the intersections.
NO_SH = NO_CAPACITY = -1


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


def _native_projector(inputs: Sequence[Any], options: ProjectOptions) -> kernels.gaussians3d.Projector:
    means, *_, sh, viewmats, _ = inputs
    *batch, count, _ = means.shape
    scenes = math.prod(batch)
    views = viewmats.numel() // (VIEWMAT_SIZE * scenes) if scenes else 1
    row_size = 0 if sh is None else 3 * sh.shape[-2]
    arguments: tuple[Any, ...] = *map(maybe_to_dlpack, inputs), scenes, views, count, row_size, *options
    return _native.Projector(launch_context(means.device), *arguments)


def project_forward(
    inputs: ProjectInputs, options: ProjectOptions, *, for_binning: bool = False, skips_culled: bool = False
) -> list[Any]:
    """Returns the outputs of `project`, and then the workspace to pass to `rasterize_forward`, or None.

    `for_binning` lets CUDA write the depth keys into that workspace as it goes, if the colours are its own.
    If nothing but that rasteriser reads the splats, `skips_culled` then leaves the culled ones unwritten.
    """
    results, call = _allocate_splats(inputs, options), _native_projector(inputs, options)
    means = inputs.means
    has_keys = for_binning and inputs.sh is not None and means.is_cuda
    results.append(workspace(call.binning_bytes(), means.device) if has_keys else None)
    arrays: list[Any] = [*map(maybe_to_dlpack, results), skips_culled]
    call.forward(*arrays)
    return results


def project_backward(
    needs_input_grad: Sequence[bool],
    grad_outputs: MaybeTensors,
    inputs: Sequence[Any],
    options: ProjectOptions,
) -> list[Any]:
    """The projection's backward pass. `grad_outputs` are those of the splats, the colours and `means2d`."""
    *gaussians, viewmats, _ = inputs
    *needs_input_grad, needs_viewmats, needs_intrinsics = needs_input_grad
    call, partials, sh = _native_projector(inputs, options), None, gaussians[-1]
    if grad_outputs[0] is None:
        rows = *viewmats.shape[:-2], gaussians[0].shape[-2]
        grad_outputs = viewmats.new_zeros((*rows, _SPLAT_SIZE)), *grad_outputs[1:]
    new: Any = torch.empty_like if viewmats.numel() else torch.zeros_like  # with no images, no kernel runs
    grads: list[Any] = [
        new(tensor, dtype=torch.float32) if needed else None
        for tensor, needed in zip(gaussians, needs_input_grad, strict=True)
    ]
    if needs_viewmats or needs_intrinsics:
        partials = camera_grad_partials(viewmats, call.num_camera_partials())
    call.backward(*map(maybe_to_dlpack, (*grad_outputs, *grads, partials)))
    if grads[-1] is not None and sh.dtype != torch.float32:
        grads[-1] = grads[-1].to(sh.dtype)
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
    # In a traced graph, the outputs that were not made have empty gradients.
    grad_outputs = (
        grad_splats,
        None if inputs.sh is None else grad_colors,
        grad_means2d if options.with_extras else None,
    )
    return project_backward(needs_input_grad, grad_outputs, inputs, options)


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
    forward=lambda *arguments: project_forward(*_unpack(arguments))[:-1],
    backward=_project_op_backward,
)


def splat_conics(splats: Tensor) -> Tensor:
    """The xx, xy and yy of the splats' inverse covariances, with a gradient."""
    a, b, c = splats[..., 2:5].unbind(-1)
    return torch.stack([a * a, a * b, b * b + c * c], -1) * (2 * math.log(2))


def allocate_frame(
    splats: Tensor, colors: Tensor, width: int, height: int, with_depth: bool = True, keepdim: bool = False
) -> list[Any]:
    """The colour, alpha and depth, and the pixels' states. `keepdim` gives alpha and depth a channel axis."""
    shape, new = (*splats.shape[:-2], height, width), splats.new_empty
    plane = (*shape, 1) if keepdim else shape
    depth = new(plane) if with_depth else None
    return [new((*shape, colors.shape[-1])), new(plane), depth, new((_STATE_PLANES, *shape))]


def _allocate_count(splats: Tensor, capacity: int) -> Any:
    """The count of intersections, which is None with no capacity."""
    return None if capacity == NO_CAPACITY else splats.new_zeros((), dtype=torch.int64)


def _allocate_rasterize(
    splats: Tensor, colors: Tensor, _backgrounds: Any, width: int, height: int, _raw_colors: bool,
    capacity: int,
) -> MaybeTensors:  # fmt: skip
    *images, states = allocate_frame(splats, colors, width, height)
    segments, lists = (empty_dynamic(splats, dtype) for dtype in (torch.uint8, torch.int32))
    return *images, _allocate_count(splats, capacity), states, segments, lists


def native_rasterizer(
    splats: Tensor, colors: Tensor, backgrounds: Any, depth_limits: Any, width: int, height: int,
    raw_colors: bool = False, has_depth_keys: bool = False,
) -> kernels.gaussians3d.Rasterizer:  # fmt: skip
    *batch, count, _ = splats.shape
    *color_batch, _, channels = colors.shape
    n_images, images_per_color_set = math.prod(batch), math.prod(batch[len(color_batch) :]) or 1
    return _native.Rasterizer(
        launch_context(splats.device), to_dlpack(splats), to_dlpack(colors), maybe_to_dlpack(backgrounds),
        maybe_to_dlpack(depth_limits), n_images, images_per_color_set, count, channels, width, height,
        raw_colors, has_depth_keys,
    )  # fmt: skip


def _bin_splats(
    call: kernels.gaussians3d.Rasterizer, splats: Tensor, capacity: int, binning: Tensor | None = None
) -> tuple[Tensor, Any]:
    """Builds the depth-sorted tile lists. With a capacity it also returns the intersections, a tensor.

    Counting them on the host synchronises, unless a capacity is given or active.
    """
    device, intersections = splats.device, _allocate_count(splats, capacity)
    if binning is None:
        binning = workspace(call.count_bytes(), device)
    record = intersections
    if record is None and (preset := active_capacity.get()):
        capacity, record = preset.capacity, preset.max_intersections
    elif record is None:
        check_not_capturing(splats)
        capacity = call.count_intersections(to_dlpack(binning))
    check_intersection_count(capacity)
    size, scratch_bytes = call.bin_sizes(capacity)
    lists = splats.new_empty(size, dtype=torch.int32)
    arrays = to_dlpack(binning), to_dlpack(workspace(scratch_bytes, device)), to_dlpack(lists)
    if record is None:
        call.bin(*arrays)
    else:
        call.bin_with_capacity(*arrays, to_dlpack(record))
    return lists, intersections


# The binning of `rasterize` alone, for splats that are rasterised several times or that MVP interleaves. It
# returns the lists, which are empty if they overflow the capacity, and with a capacity the intersections.
bin_splats = define_nondifferentiable_op(
    "gaussians3d_bin",
    inputs=("splats", "colors"),
    options="SymInt width, SymInt height, SymInt capacity",
    outputs=2,
    allocate=lambda splats, *others: (
        empty_dynamic(splats, torch.int32),
        _allocate_count(splats, others[-1]),
    ),
    forward=lambda splats, colors, width, height, capacity: _bin_splats(
        native_rasterizer(splats.detach(), colors.detach(), None, None, width, height), splats, capacity
    ),
)


def rasterize_forward(
    splats: Tensor, colors: Tensor, backgrounds: Any, width: int, height: int, raw_colors: bool,
    capacity: int, *, binning: Tensor | None = None, for_backward: bool = False, with_depth: bool = True,
    keepdim: bool = False,
) -> tuple[Any, ...]:  # fmt: skip
    """Returns the outputs of `rasterize`, and then what it saves. `binning` is from `project_forward`."""
    call = native_rasterizer(
        splats, colors, backgrounds, None, width, height, raw_colors, binning is not None
    )
    lists, intersections = _bin_splats(call, splats, capacity, binning)
    *images, states = allocate_frame(splats, colors, width, height, with_depth, keepdim)
    for_backward = for_backward or splats.requires_grad or colors.requires_grad
    segment_bytes = call.segment_bytes() if for_backward else 0
    segments = workspace(segment_bytes, splats.device) if segment_bytes else None
    call.forward(*map(maybe_to_dlpack, (lists, *images, states, segments)))
    if intersections is not None:
        overflowed = intersections > capacity
        for image in images:
            image.masked_fill_(overflowed, math.nan)
        if backgrounds is not None:  # with no transmittance, the loss's NaN does not reach them
            states[0].masked_fill_(overflowed, 0)
    return *images, intersections, states, segments, lists


def rasterize_backward(
    needs_input_grad: Sequence[bool], grad_color: Any, grad_alpha: Any, grad_depth: Any, _grad_count: Any,
    states: Tensor, segments: Any, lists: Tensor, splats: Tensor, colors: Tensor, backgrounds: Any,
    width: int, height: int, *_options: Any, absgrad: Tensor | None = None,
) -> tuple[Any, ...]:  # fmt: skip
    """The rasteriser's backward pass.

    It fills `absgrad`, `(..., N, 2)`, with the sum over pixels of the absolute gradient of each splat's x and
    y.
    """
    _, needs_colors, needs_backgrounds = needs_input_grad
    call = native_rasterizer(splats, colors, backgrounds, None, width, height)
    scratch = maybe_workspace(call.backward_bytes(to_dlpack(lists)), splats.device)
    grad_splats, grad_colors, grad_backgrounds = torch.empty_like(splats), None, None
    if needs_colors:
        grad_colors = torch.empty_like(colors) if splats.numel() else torch.zeros_like(colors)
    if segments is not None and not segments.numel():  # a traced graph's None
        segments = None
    arrays = grad_color, grad_alpha, grad_depth, states, segments, lists, grad_splats, grad_colors, absgrad
    call.backward(scratch, *map(maybe_to_dlpack, arrays))
    if needs_backgrounds and grad_color is None:
        grad_backgrounds = torch.zeros_like(backgrounds)
    elif needs_backgrounds:
        grad_backgrounds = background_gradient(grad_color, states[0, ..., None])
    return grad_splats, grad_colors, grad_backgrounds


def _rasterize_op_forward(*arguments: Any) -> MaybeTensors:
    *results, segments, lists = rasterize_forward(*arguments)
    return *results, workspace(0, lists.device) if segments is None else segments, lists


# `raw_colors` culls the splats whose colours are not finite. `capacity` is the size of the tile lists: the
# images are NaN if the intersections do not fit, and `intersections` is output only with one.
rasterize = define_op(
    "gaussians3d_rasterize",
    inputs=("splats", "colors", "backgrounds?"),
    options="SymInt width, SymInt height, bool raw_colors, SymInt capacity",
    outputs=("color", "alpha", "depth", "intersections"),
    saved=("states", "segments", "lists"),
    allocate=_allocate_rasterize,
    forward=_rasterize_op_forward,
    backward=rasterize_backward,
)


def _rasterize_binned_forward(
    splats: Tensor, colors: Tensor, lists: Tensor, depth_limits: Any, width: int, height: int
) -> Tensors:
    frame = allocate_frame(splats, colors, width, height)
    call = native_rasterizer(splats, colors, None, depth_limits, width, height)
    call.forward(*map(maybe_to_dlpack, (lists, *frame, None)))
    return tuple(frame)


def _rasterize_binned_backward(needs_input_grad: Sequence[bool], *arguments: Any) -> MaybeTensors:
    grad_color, grad_alpha, grad_depth, states, splats, colors, lists, _depth_limits, *size = arguments
    grads = rasterize_backward(
        (True, needs_input_grad[1], False), grad_color, grad_alpha, grad_depth, None,
        states, None, lists, splats, colors, None, *size,
    )  # fmt: skip
    return *grads[:2], None, None


# `rasterize` over the lists of `bin_splats`. With `depth_limits`, `(..., H, W)`, a pixel composites only the
# splats that are nearer. The limits must need no gradient.
rasterize_binned = define_op(
    "gaussians3d_rasterize_binned",
    inputs=("splats", "colors", "lists", "depth_limits?"),
    options="SymInt width, SymInt height",
    outputs=("color", "alpha", "depth"),
    saved=("states",),
    allocate=lambda splats, colors, _lists, _limits, *size: tuple(allocate_frame(splats, colors, *size)),
    forward=_rasterize_binned_forward,
    backward=_rasterize_binned_backward,
)
