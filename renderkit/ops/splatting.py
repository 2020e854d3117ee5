"""The two differentiable steps of drawing 3D Gaussians. Their callers have checked the arguments.

They are two ops so that the blend's lists are freed before the Gaussians' gradients take their memory, and so
that a trainer can read the gradients between them. csrc/gaussians3d/splat.h says what a splat holds.

The cameras' leading axes are the pictures'. The Gaussians' are the first few of those, or none.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from renderkit.errors import InputError
from renderkit.ops.native import kernels, maybe_view, place_of, view, workspace
from renderkit.ops.registry import MaybeTensors, Tensors, alert_unordered_sums, define_op

_native = kernels.gaussians3d
_SPLAT_SIZE: int = _native.splat_size
_STATE_PLANES: int = _native.state_planes

# The degree of plain colours, which have no harmonics.
PLAIN = -1


class Projection(NamedTuple):
    """The options of `project`, as `ProjectInputs` in csrc/gaussians3d/project.h has them."""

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


# means, quats, scales, opacities, bases, harmonics, viewmats and Ks
_PROJECT_INPUTS = 8


def _allocate_splats(*arguments: Any) -> MaybeTensors:
    means, *_, harmonics, viewmats, _ = arguments[:_PROJECT_INPUTS]
    rows, new = (*viewmats.shape[:-2], means.shape[-2]), means.new_empty
    extras = (
        (new((*rows, 2)), new((*rows, 2), dtype=torch.int32), new((*rows, 3)))
        if arguments[-1]
        else [None] * 3
    )
    return new((*rows, _SPLAT_SIZE)), None if harmonics is None else new((*rows, 3)), *extras


def _projector(arguments: Sequence[Any]) -> Any:
    means, *_, harmonics, viewmats, _ = tensors = arguments[:_PROJECT_INPUTS]
    scenes, count = math.prod(means.shape[:-2]), means.shape[-2]
    views = viewmats.numel() // (16 * scenes) if scenes else 1
    row_size = 0 if harmonics is None else 3 * harmonics.shape[-2]
    arrays = map(maybe_view, tensors)
    return _native.Project(
        place_of(means.device), *arrays, scenes, views, count, row_size, *arguments[_PROJECT_INPUTS:-1]
    )


def _project(*arguments: Any) -> MaybeTensors:
    results = _allocate_splats(*arguments)
    _projector(arguments).forward(*map(maybe_view, results))
    return results


def _new_gradient(tensor: Tensor, pictures: Tensor) -> Tensor:
    """With no pictures, no kernel will fill it."""
    return torch.empty_like(tensor) if pictures.numel() else torch.zeros_like(tensor)


def _unproject(wanted: Sequence[bool], *given: Any) -> MaybeTensors:
    (grad_splats, grad_colors, grad_centres, _, _), arguments = given[:5], given[5:]
    *gaussians, viewmats, intrinsics = arguments[:_PROJECT_INPUTS]
    call, lead = _projector(arguments), viewmats.shape[:-2]
    if grad_splats is None:
        grad_splats = viewmats.new_zeros((*lead, gaussians[0].shape[-2], _SPLAT_SIZE))
    # In a traced graph, the outputs that were not made have empty gradients.
    upstream = (
        grad_splats,
        None if gaussians[-1] is None else grad_colors,
        grad_centres if arguments[-1] else None,
    )
    grads = [
        _new_gradient(tensor, viewmats) if keep else None
        for tensor, keep in zip(gaussians, wanted, strict=False)
    ]
    parts = (
        viewmats.new_zeros((*lead, call.camera_parts(), kernels.camera_size)) if any(wanted[-2:]) else None
    )
    call.backward(*map(maybe_view, (*upstream, *grads, parts)))
    if parts is None:
        return *grads, None, None
    # In float64, the order that torch's threads add in is lost in rounding to float32.
    grad_viewmats, grad_intrinsics = parts.sum(-2, dtype=torch.float64).split([16, 9], -1)
    return *grads, grad_viewmats.float().view(viewmats.shape), grad_intrinsics.float().view(intrinsics.shape)


# Without `quats`, `scales` is the upper triangle of the covariance. `colors` comes only with `harmonics`.
# The last three come `with_extras`. Of those only `centres` passes a gradient, for the splats' x and y.
project = define_op(
    "gaussians3d_project",
    inputs=("means", "quats?", "scales", "opacities", "bases?", "harmonics?", "viewmats", "Ks"),
    options="SymInt width, SymInt height, int lens, int degree, bool antialiased, float near, float far, "
    "float blur, float radius_clip, bool with_extras",
    outputs=("splats", "colors", "centres", "radii", "conics"),
    saved=(),
    allocate=_allocate_splats,
    forward=_project,
    backward=_unproject,
)


def _allocate_frame(splats: Tensor, colors: Tensor, width: int, height: int) -> Tensors:
    plane, new = (*splats.shape[:-2], height, width), splats.new_empty
    return new((*plane, colors.shape[-1])), new(plane), new(plane), new((_STATE_PLANES, *plane))


def _allocate_blend(splats: Tensor, colors: Tensor, *others: Any) -> Tensors:
    *_, width, height, _ = others
    size = 0 if splats.is_meta and type(splats) is Tensor else torch.library.get_ctx().new_dynamic_size()
    return *_allocate_frame(splats, colors, width, height), splats.new_empty(size, dtype=torch.int32)


def _blender(splats: Tensor, colors: Tensor, backgrounds: Tensor | None, *options: Any) -> Any:
    *lead, count, _ = splats.shape
    *color_lead, _, channels = colors.shape
    pictures, sharing = math.prod(lead), math.prod(lead[len(color_lead) :]) or 1
    arrays = view(splats), view(colors), maybe_view(backgrounds)
    return _native.Blend(place_of(splats.device), *arrays, pictures, sharing, count, channels, *options)


def _blend(splats: Tensor, colors: Tensor, backgrounds: Tensor | None, *others: Any) -> Tensors:
    *_, width, height, raw = others
    call, device = _blender(splats, colors, backgrounds, width, height, raw), splats.device
    nearest_first = workspace(call.survey_bytes(), device)
    pairs, list_size, scratch_bytes = call.survey(view(nearest_first))
    if pairs > kernels.most_pairs:
        raise InputError(
            f"the Gaussians overlap {pairs:,} tiles of {kernels.tile_width}x{kernels.tile_height} pixels in "
            f"all, and one call takes at most {kernels.most_pairs:,}; draw fewer or smaller Gaussians, or "
            "fewer pixels"
        )
    lists = splats.new_empty(list_size, dtype=torch.int32)
    call.list(view(nearest_first), view(workspace(scratch_bytes, device)), view(lists))
    del nearest_first
    frame = _allocate_frame(splats, colors, width, height)
    call.forward(view(lists), *map(view, frame))
    return *frame, lists


def _unblend(wanted: Sequence[bool], *arguments: Any) -> MaybeTensors:
    *grad_frame, states, lists, splats, colors, backgrounds, _, probe = arguments[:10]
    call, scratch = _blender(splats, colors, backgrounds, *arguments[10:]), None
    if splats.is_cuda:
        alert_unordered_sums("gaussians3d")
    else:
        scratch = view(workspace(call.backward_bytes(view(lists)), splats.device))
    grad_splats = torch.empty_like(splats)
    grad_colors = _new_gradient(colors, splats) if wanted[1] else None
    pulls = splats.new_empty(probe.shape) if wanted[4] else None
    results = view(grad_splats), maybe_view(grad_colors), maybe_view(pulls)
    call.backward(scratch, *map(maybe_view, grad_frame), view(states), view(lists), *results)
    grad_backgrounds = None
    if wanted[2] and grad_frame[0] is None:
        grad_backgrounds = torch.zeros_like(backgrounds)
    elif wanted[2]:
        grad_backgrounds = (grad_frame[0] * states[0, ..., None]).sum((-3, -2), dtype=torch.float64).float()
    grad_centres = grad_splats[..., :2].clone() if wanted[3] else None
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
