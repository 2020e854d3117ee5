"""The two differentiable steps of drawing 3D Gaussians. Their callers have checked the arguments.

Between them lies a splat for each Gaussian in each picture; csrc/gaussians3d/splat.h says what it holds.
The cameras' leading axes are the pictures'. The Gaussians' are the first few of those, or none.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from renderkit.ops import room
from renderkit.ops.camera import VIEWMAT_SIZE, gradient_parts, summed_parts
from renderkit.ops.frame import background_gradient
from renderkit.ops.native import kernels, maybe_view, maybe_workspace, place_of, view, workspace
from renderkit.ops.registry import (
    RECORDED,
    MaybeTensors,
    Tensors,
    bare_apply,
    define_op,
    define_plain_op,
    of_unknown_size,
    route_of,
    upstream_of,
)

_native = kernels.gaussians3d
_SPLAT_SIZE: int = _native.splat_size
DEPTH_COLUMN: int = _native.depth_column
OPACITY_COLUMN: int = _native.opacity_column
_STATE_PLANES: int = _native.state_planes

# The degree of plain colours, which have no harmonics.
PLAIN = -1


class Sources(NamedTuple):
    """What `project` takes. `ProjectInputs` in csrc/gaussians3d/project.h explains these and the options."""

    means: Tensor
    quats: Tensor | None
    scales: Tensor
    opacities: Tensor
    bases: Tensor | None
    harmonics: Tensor | None
    viewmats: Tensor
    intrinsics: Tensor


class ProjectOptions(NamedTuple):
    width: int
    height: int
    lens: int
    degree: int
    antialiased: bool
    near: float
    far: float
    blur: float
    radius_clip: float = 0.0
    with_extras: bool = False


def _named(arguments: Sequence[Any]) -> tuple[Sources, ProjectOptions]:
    count = len(Sources._fields)
    return Sources(*arguments[:count]), ProjectOptions(*arguments[count:])


def _allocate_splats(sources: Sources, options: ProjectOptions) -> list[Any]:
    rows, new = (*sources.viewmats.shape[:-2], sources.means.shape[-2]), sources.means.new_empty
    results = [new((*rows, _SPLAT_SIZE)), None if sources.harmonics is None else new((*rows, 3))]
    if options.with_extras:
        return [*results, new((*rows, 2)), new((*rows, 2), dtype=torch.int32), new((*rows, 3))]
    return [*results, None, None, None]


def _projector(sources: Sources, options: ProjectOptions) -> Any:
    *lead, count, _ = sources.means.shape
    scenes = math.prod(lead)
    views = sources.viewmats.numel() // (VIEWMAT_SIZE * scenes) if scenes else 1
    row_size = 0 if sources.harmonics is None else 3 * sources.harmonics.shape[-2]
    place, arrays = place_of(sources.means.device), map(maybe_view, sources)
    return _native.Project(place, *arrays, scenes, views, count, row_size, *options)


def _project(sources: Sources, options: ProjectOptions) -> list[Any]:
    results = _allocate_splats(sources, options)
    _projector(sources, options).forward(*map(maybe_view, results))
    return results


def _unproject(
    wanted: Sequence[bool], upstream: MaybeTensors, sources: Sources, options: ProjectOptions
) -> list[Any]:
    """`upstream` is the gradients of the splats, the colours and the centres."""
    *gaussians, viewmats, _ = sources
    *wanted, wants_viewmats, wants_intrinsics = wanted
    call, parts = _projector(sources, options), None
    new: Any = torch.empty_like if viewmats.numel() else torch.zeros_like  # with no pictures, no kernel runs
    grads = [new(tensor) if keep else None for tensor, keep in zip(gaussians, wanted, strict=True)]
    if wants_viewmats or wants_intrinsics:
        parts = gradient_parts(viewmats, call.camera_parts())
    call.backward(*map(maybe_view, (*upstream, *grads, parts)))
    return [*grads, *summed_parts(parts)]


def _project_backward(
    wanted: Sequence[bool], splats: Any, colors: Any, centres: Any, _radii: Any, _conics: Any, *arguments: Any
) -> MaybeTensors:
    sources, options = _named(arguments)
    if splats is None:
        splats = _allocate_splats(sources, options)[0].zero_()
    # In a traced graph, the outputs that were not made have empty gradients.
    upstream = splats, None if sources.harmonics is None else colors, centres if options.with_extras else None
    return _unproject(wanted, upstream, sources, options)


# `colors` comes with `harmonics`, and the last three `with_extras`. Of those only `centres` passes a
# gradient, which stands for that of the splats' x and y.
project = define_op(
    "gaussians3d_project",
    inputs=("means", "quats?", "scales", "opacities", "bases?", "harmonics?", "viewmats", "intrinsics"),
    options="SymInt width, SymInt height, int lens, int degree, bool antialiased, float near, float far, "
    "float blur, float radius_clip, bool with_extras",
    outputs=("splats", "colors", "centres", "radii", "conics"),
    saved=(),
    allocate=lambda *arguments: _allocate_splats(*_named(arguments)),
    forward=lambda *arguments: _project(*_named(arguments)),
    backward=_project_backward,
)


def _allocate_frame(splats: Tensor, colors: Tensor, width: int, height: int) -> Tensors:
    plane, new = (*splats.shape[:-2], height, width), splats.new_empty
    return new((*plane, colors.shape[-1])), new(plane), new(plane), new((_STATE_PLANES, *plane))


def _allocate_blend(
    splats: Tensor,
    colors: Tensor,
    _backgrounds: Any,
    _centres: Any,
    _probe: Any,
    width: int,
    height: int,
    _: bool,
) -> Tensors:
    return *_allocate_frame(splats, colors, width, height), of_unknown_size(splats, torch.int32)


def _blender(splats: Tensor, colors: Tensor, backgrounds: Any, limits: Any, *options: Any) -> Any:
    *lead, count, _ = splats.shape
    *color_lead, _, channels = colors.shape
    pictures, sharing = math.prod(lead), math.prod(lead[len(color_lead) :]) or 1
    arrays = view(splats), view(colors), maybe_view(backgrounds), maybe_view(limits)
    return _native.Blend(place_of(splats.device), *arrays, pictures, sharing, count, channels, *options)


def _tile_lists(call: Any, splats: Tensor) -> Tensor:
    nearest_first, given = workspace(call.survey_bytes(), splats.device), room.in_use.get()
    capacity = given.capacity if given else call.survey(view(nearest_first))
    room.check_pairs(capacity)
    size, scratch_bytes = call.list_sizes(capacity)
    lists = splats.new_empty(size, dtype=torch.int32)
    arrays = view(nearest_first), view(workspace(scratch_bytes, splats.device)), view(lists)
    if given:
        call.list_within(*arrays, view(given.most_pairs))
    else:
        call.list(*arrays)
    return lists


# The lists that `blend` makes, for splats that are blended several times or that MVP interleaves.
tile_lists = define_plain_op(
    "gaussians3d_tile_lists",
    inputs=("splats", "colors"),
    options="SymInt width, SymInt height",
    outputs=1,
    allocate=lambda splats, *_: (of_unknown_size(splats, torch.int32),),
    forward=lambda splats, colors, *size: (
        _tile_lists(_blender(splats.detach(), colors.detach(), None, None, *size, False), splats),
    ),
)


def _blend(
    splats: Tensor,
    colors: Tensor,
    backgrounds: Any,
    _centres: Any,
    _probe: Any,
    width: int,
    height: int,
    raw: bool,
) -> Tensors:
    call = _blender(splats, colors, backgrounds, None, width, height, raw)
    lists = _tile_lists(call, splats)
    frame = _allocate_frame(splats, colors, width, height)
    call.forward(view(lists), *map(view, frame))
    return *frame, lists


def _unblend(
    wanted: Sequence[bool], grad_color: Any, grad_alpha: Any, grad_depth: Any, states: Tensor, lists: Tensor,
    splats: Tensor, colors: Tensor, backgrounds: Any, _centres: Any, probe: Any, *options: Any,
) -> MaybeTensors:  # fmt: skip
    _, wants_colors, wants_backgrounds, wants_centres, wants_pulls = wanted
    call = _blender(splats, colors, backgrounds, None, *options)
    scratch = maybe_workspace(call.backward_bytes(view(lists)), splats.device)
    grad_splats, grad_colors, grad_backgrounds = torch.empty_like(splats), None, None
    if wants_colors:
        grad_colors = torch.empty_like(colors) if splats.numel() else torch.zeros_like(colors)
    pulls = splats.new_empty(probe.shape) if wants_pulls else None
    upstream = grad_color, grad_alpha, grad_depth
    call.backward(scratch, *map(maybe_view, (*upstream, states, lists, grad_splats, grad_colors, pulls)))
    if wants_backgrounds and grad_color is None:
        grad_backgrounds = torch.zeros_like(backgrounds)
    elif wants_backgrounds:
        transmittance = states[0, ..., None]
        grad_backgrounds = background_gradient(grad_color, transmittance)
    grad_centres = grad_splats[..., :2].clone() if wants_centres else None
    return grad_splats, grad_colors, grad_backgrounds, grad_centres, pulls


# `centres` and `probe`, both `(..., N, 2)`, are not read. The first gets the gradient of the splats' x and y,
# and the second the sum of the magnitudes of what each pixel gives to that.
# `raw_colors` skips the splats whose colours are not finite.
blend = define_op(
    "gaussians3d_blend",
    inputs=("splats", "colors", "backgrounds?", "centres?", "probe?"),
    options="SymInt width, SymInt height, bool raw_colors",
    outputs=("color", "alpha", "depth"),
    saved=("states", "lists"),
    allocate=_allocate_blend,
    forward=_blend,
    backward=_unblend,
)


def _blend_listed(splats: Tensor, colors: Tensor, lists: Tensor, limits: Any, *size: int) -> Tensors:
    frame = _allocate_frame(splats, colors, *size)
    _blender(splats, colors, None, limits, *size, False).forward(view(lists), *map(view, frame))
    return frame


def _blend_listed_backward(wanted: Sequence[bool], *arguments: Any) -> MaybeTensors:
    color, alpha, depth, states, splats, colors, lists, _limits, *size = arguments
    wants = True, wanted[1], False, False, False
    grads = _unblend(
        wants, color, alpha, depth, states, lists, splats, colors, None, None, None, *size, False
    )
    return *grads[:2], None, None


# `blend` over given `tile_lists`. With `limits`, `(..., H, W)`, a pixel blends only the splats that are
# nearer. They must need no gradient.
blend_listed = define_op(
    "gaussians3d_blend_listed",
    inputs=("splats", "colors", "lists", "limits?"),
    options="SymInt width, SymInt height",
    outputs=("color", "alpha", "depth"),
    saved=("states",),
    allocate=lambda splats, colors, _lists, _limits, *size: _allocate_frame(splats, colors, *size),
    forward=_blend_listed,
    backward=_blend_listed_backward,
)


def draw(sources: Sources, colors: Tensor | None, backgrounds: Any, options: ProjectOptions) -> Tensors:
    """Both steps. `colors` is for Gaussians with no harmonics."""
    tensors = *sources, colors, backgrounds
    if route_of(tensors) == RECORDED:
        frame: Tensors = _draw_as_one(options, *tensors)
        return frame
    splats, shades, *_ = project(sources, options)
    inputs = splats, shades if colors is None else colors, backgrounds, None, None
    return blend(inputs, (options.width, options.height, colors is not None))


class _Draw(torch.autograd.Function):
    """Both steps as one node of the graph, which takes a fifth off a small scene's time on a GPU."""

    @staticmethod
    def forward(ctx: Any, options: ProjectOptions, *tensors: Any) -> Any:
        *arrays, colors, backgrounds = tensors
        splats, shades, *_ = _project(Sources(*arrays), options)
        inputs = splats, shades if colors is None else colors, backgrounds
        ctx.options, ctx.blend_options = options, (options.width, options.height, colors is not None)
        color, alpha, depth, states, lists = _blend(*inputs, None, None, *ctx.blend_options)
        ctx.save_for_backward(states, lists, *inputs, *arrays)
        ctx.set_materialize_grads(False)
        return color, alpha, depth

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        _, *wanted, wants_colors, wants_backgrounds = ctx.needs_input_grad
        states, lists, splats, colors, backgrounds, *arrays = ctx.saved_tensors
        sources, shaded = Sources(*arrays), ctx.options.degree != PLAIN
        blend_wants = True, shaded or wants_colors, wants_backgrounds, False, False
        grad_splats, grad_colors, grad_backgrounds, *_ = _unblend(
            blend_wants, *upstream_of("gaussians3d", grads),
            states, lists, splats, colors, backgrounds, None, None, *ctx.blend_options,
        )  # fmt: skip
        # Unless the graph is retained, the blend's memory is free for the Gaussians' gradients.
        del states, lists, splats, colors
        ctx.maybe_clear_saved_tensors()
        results = _unproject(
            wanted, (grad_splats, grad_colors if shaded else None, None), sources, ctx.options
        )
        return None, *results, None if shaded else grad_colors, grad_backgrounds


_draw_as_one = bare_apply(_Draw)
