"""The differentiable op over MVP's kernels. csrc/mvp/op.h explains its arguments."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from renderkit.errors import InputError
from renderkit.ops.camera import gradient_parts, summed_parts
from renderkit.ops.checks import MAX_ITEMS
from renderkit.ops.native import kernels, maybe_view, place_of, view, workspace
from renderkit.ops.registry import MaybeTensors, Tensors, define_op, of_unknown_size

MOST_BOXES: int = kernels.mvp.most_boxes
MOST_STEPS: int = kernels.mvp.most_steps
MAX_STRIDE: int = kernels.mvp.max_stride
# Places along it stay exact to a small share of a voxel in float32.
LONGEST_AXIS = 2**16
_MOST_BOXES_IN_BATCH: int = kernels.most_pairs
_RAYS_PER_PART: int = kernels.mvp.rays_per_part
# The GPU reads a voxel in one access.
_VOXEL_BYTES = 16


class Inputs(NamedTuple):
    """The boxes, then either the rays or the cameras, and then what only a mixed medium has."""

    positions: Tensor
    rotations: Tensor
    inverse_scales: Tensor
    template: Tensor
    warp: Any
    origins: Any
    directions: Any
    spans: Any
    viewmats: Any
    intrinsics: Any
    limits: Any
    layouts: Any = None
    splats: Any = None
    splat_colors: Any = None
    tile_lists: Any = None

    @property
    def pictures(self) -> tuple[int, ...]:
        """The batch axis, if there is one."""
        return tuple(self.viewmats.shape[:-2] if self.origins is None else self.origins.shape[:-3])


class Options(NamedTuple):
    width: int
    height: int
    lens: int
    step: float
    fade_scale: float
    fade_exponent: float
    volume_radius: float
    near: float
    far: float
    for_backward: bool


# How many axes each input has besides the batch's.
BOX_AXES, SIGHT_AXES = (2, 3, 2, 5, 5), (3, 3, 3, 2, 2, 2)
_OPTIONS, _UNIFORM_INPUTS = len(Options._fields), Inputs._fields.index("layouts")
_POSES, _GRIDS, _RAYS, _CAMERAS = slice(0, 3), slice(3, 5), slice(5, 8), slice(8, 10)
_SPLATS = slice(12, 14)


def _named(arguments: Sequence[Any]) -> tuple[Inputs, Options]:
    return Inputs(*arguments[:-_OPTIONS]), Options._make(arguments[-_OPTIONS:])


def march(inputs: Inputs, options: Options) -> Tensors:
    """Takes checked arguments. Gives colour, alpha and depth."""
    for what, count, most in (
        ("rays", math.prod(inputs.pictures) * options.width * options.height, MAX_ITEMS),
        ("boxes", inputs.positions.numel() // 3, _MOST_BOXES_IN_BATCH),
        ("voxels of templates", inputs.template.numel() // 4, MAX_ITEMS),
        ("voxels of warps", 0 if inputs.warp is None else inputs.warp.numel() // 3, MAX_ITEMS),
    ):
        if count > most:
            raise InputError(f"one call takes at most {most:,} {what}, the batch included, got {count:,}")
    return (
        _uniform_op(inputs[:_UNIFORM_INPUTS], options)
        if inputs.layouts is None
        else _mixed_op(inputs, options)
    )


def _outputs(inputs: Inputs, options: Options) -> list[Tensor]:
    plane, new = (*inputs.pictures, options.height, options.width), inputs.positions.new_empty
    return [new((*plane, 3)), new(plane), new(plane)]


def _call(inputs: Inputs, options: Options) -> Any:
    *scenes, count, _ = inputs.positions.shape
    if inputs.template.data_ptr() % _VOXEL_BYTES:
        inputs = inputs._replace(template=inputs.template.clone())
    sizes = math.prod(scenes), count, math.prod(inputs.pictures)
    return kernels.mvp.Call(place_of(inputs.positions.device), *map(maybe_view, inputs), *sizes, *options)


def _allocate(*arguments: Any) -> MaybeTensors:
    inputs, options = _named(arguments)
    return [*_outputs(inputs, options), of_unknown_size(inputs.positions, torch.uint8)]


def _forward(*arguments: Any) -> MaybeTensors:
    inputs, options = _named(arguments)
    call, device = _call(inputs, options), inputs.positions.device
    kept_bytes, scratch_bytes = call.forward_bytes()
    results = [*_outputs(inputs, options), workspace(kept_bytes, device)]
    call.forward(view(workspace(scratch_bytes, device)), *map(view, results))
    return results


def _backward(
    wanted: Sequence[bool], color: Any, alpha: Any, depth: Any, kept: Tensor, *arguments: Any
) -> MaybeTensors:
    inputs, options = _named(arguments)
    to_poses, to_rays, to_cameras = any(wanted[_POSES]), any(wanted[_RAYS]), any(wanted[_CAMERAS])
    grads = [
        *(torch.empty_like(array) if to_poses else None for array in inputs[_POSES]),
        *(
            torch.zeros_like(grid) if keep else None
            for grid, keep in zip(inputs[_GRIDS], wanted[_GRIDS], strict=True)
        ),
        *(torch.empty_like(array) if to_rays else None for array in inputs[_RAYS]),
    ]
    rays = options.width * options.height
    parts = gradient_parts(inputs.viewmats, -(-rays // _RAYS_PER_PART)) if to_cameras else None
    # The cameras place the splats among the steps, so their gradient comes with the splats'.
    to_splats = inputs.splats is not None and (to_cameras or any(wanted[_SPLATS]))
    of_splats = [torch.zeros_like(array) if to_splats else None for array in inputs[_SPLATS]]
    call = _call(inputs, options)
    size = call.backward_bytes(to_poses, *wanted[_GRIDS], to_rays, to_cameras, to_splats)
    scratch = workspace(size, kept.device)
    call.backward(*map(maybe_view, (scratch, kept, color, alpha, depth, *grads, parts, *of_splats)))
    return [*grads, *summed_parts(parts), None, None, *of_splats, None][: len(wanted)]


def _define(name: str, inputs: Sequence[str]) -> Callable[[MaybeTensors, tuple[Any, ...]], Tensors]:
    return define_op(
        name,
        inputs=(*inputs[:4], *(f"{optional}?" for optional in inputs[4:])),
        options="SymInt width, SymInt height, int lens, float step, float fade_scale, float fade_exponent, "
        "float volume_radius, float near, float far, bool for_backward",
        outputs=("color", "alpha", "depth"),
        saved=("kept",),
        allocate=_allocate,
        forward=_forward,
        backward=_backward,
    )


_uniform_op = _define("mvp", Inputs._fields[:_UNIFORM_INPUTS])
_mixed_op = _define("mvp_mixed", Inputs._fields)
