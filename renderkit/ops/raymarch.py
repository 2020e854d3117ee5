"""The differentiable ray-marching op over MVP's kernels. csrc/mvp/op.h explains its arguments."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from renderkit.errors import InputError
from renderkit.ops.camera import camera_grad_partials, reduce_camera_grads
from renderkit.ops.checks import MAX_COUNT
from renderkit.ops.native import kernels, launch_context, maybe_to_dlpack, to_dlpack, workspace
from renderkit.ops.registry import MaybeTensors, Tensors, define_op, empty_dynamic

MAX_BOXES: int = kernels.mvp.max_primitives
MAX_STEPS: int = kernels.mvp.max_steps
MAX_STRIDE: int = kernels.mvp.max_stride
# Up to this, float32 coordinates along a grid's axis are exact to a small fraction of a voxel.
MAX_GRID_SIDE = 2**16
_MAX_BOXES_IN_BATCH: int = kernels.max_isects
_RAYS_PER_PARTIAL: int = kernels.mvp.rays_per_partial
# The GPU reads a voxel in one access.
_VOXEL_BYTES = 16


class MarchInputs(NamedTuple):
    """The op's tensors: the boxes, either rays or cameras, and those that only a mixed medium has."""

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
    depth_limits: Any
    layouts: Any = None
    splats: Any = None
    splat_colors: Any = None
    tile_lists: Any = None

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """`(B,)`, or `()` for a single image."""
        return tuple(self.viewmats.shape[:-2] if self.origins is None else self.origins.shape[:-3])


class MarchOptions(NamedTuple):
    """The op's scalar arguments, in the order of its schema."""

    width: int
    height: int
    camera_model: int
    step: float
    fade_scale: float
    fade_exponent: float
    volume_radius: float
    near: float
    far: float
    for_backward: bool


# The number of axes of each input, without the batch axis.
BOX_NDIMS, RAY_SOURCE_NDIMS = (2, 3, 2, 5, 5), (3, 3, 3, 2, 2, 2)
_OPTION_COUNT, _UNIFORM_INPUT_COUNT = len(MarchOptions._fields), MarchInputs._fields.index("layouts")
_POSES, _GRIDS, _RAYS, _CAMERAS = slice(0, 3), slice(3, 5), slice(5, 8), slice(8, 10)
_SPLATS = slice(12, 14)


def _unpack(arguments: Sequence[Any]) -> tuple[MarchInputs, MarchOptions]:
    return MarchInputs(*arguments[:-_OPTION_COUNT]), MarchOptions._make(arguments[-_OPTION_COUNT:])


def march(inputs: MarchInputs, options: MarchOptions) -> Tensors:
    """Marches the rays through the boxes, and returns colour, alpha and depth. Takes validated arguments."""
    for what, count, maximum in (
        ("rays", math.prod(inputs.batch_shape) * options.width * options.height, MAX_COUNT),
        ("boxes", inputs.positions.numel() // 3, _MAX_BOXES_IN_BATCH),
        ("voxels of templates", inputs.template.numel() // 4, MAX_COUNT),
        ("voxels of warps", 0 if inputs.warp is None else inputs.warp.numel() // 3, MAX_COUNT),
    ):
        if count > maximum:
            raise InputError(f"one call takes at most {maximum:,} {what}, the batch included, got {count:,}")
    return (
        _uniform_op(inputs[:_UNIFORM_INPUT_COUNT], options)
        if inputs.layouts is None
        else _mixed_op(inputs, options)
    )


def _allocate_outputs(inputs: MarchInputs, options: MarchOptions) -> list[Tensor]:
    image_shape, new = (*inputs.batch_shape, options.height, options.width), inputs.positions.new_empty
    return [new((*image_shape, 3)), new(image_shape), new(image_shape)]


def _native_call(inputs: MarchInputs, options: MarchOptions) -> kernels.mvp.RayMarcher:
    *scenes, count, _ = inputs.positions.shape
    if inputs.template.data_ptr() % _VOXEL_BYTES:
        inputs = inputs._replace(template=inputs.template.clone())
    sizes = math.prod(scenes), count, math.prod(inputs.batch_shape)
    arguments: tuple[Any, ...] = *map(maybe_to_dlpack, inputs), *sizes, *options
    return kernels.mvp.RayMarcher(launch_context(inputs.positions.device), *arguments)


def _allocate(*arguments: Any) -> MaybeTensors:
    inputs, options = _unpack(arguments)
    return [*_allocate_outputs(inputs, options), empty_dynamic(inputs.positions, torch.uint8)]


def _forward(*arguments: Any) -> MaybeTensors:
    inputs, options = _unpack(arguments)
    call, device = _native_call(inputs, options), inputs.positions.device
    saved_bytes, scratch_bytes = call.forward_bytes()
    results = [*_allocate_outputs(inputs, options), workspace(saved_bytes, device)]
    call.forward(to_dlpack(workspace(scratch_bytes, device)), *map(to_dlpack, results))
    return results


def _backward(
    needs_input_grad: Sequence[bool],
    grad_color: Any,
    grad_alpha: Any,
    grad_depth: Any,
    saved: Tensor,
    *arguments: Any,
) -> MaybeTensors:
    inputs, options = _unpack(arguments)
    needs_poses, needs_rays, needs_cameras = (
        any(needs_input_grad[_POSES]),
        any(needs_input_grad[_RAYS]),
        any(needs_input_grad[_CAMERAS]),
    )
    grads = [
        *(torch.empty_like(array) if needs_poses else None for array in inputs[_POSES]),
        *(
            torch.zeros_like(grid) if needed else None
            for grid, needed in zip(inputs[_GRIDS], needs_input_grad[_GRIDS], strict=True)
        ),
        *(torch.empty_like(array) if needs_rays else None for array in inputs[_RAYS]),
    ]
    rays = options.width * options.height
    partials = camera_grad_partials(inputs.viewmats, -(-rays // _RAYS_PER_PARTIAL)) if needs_cameras else None
    # The camera decides where a splat falls among a ray's steps, so its gradient needs the splats' pass.
    needs_splats = inputs.splats is not None and (needs_cameras or any(needs_input_grad[_SPLATS]))
    splat_grads = [torch.zeros_like(array) if needs_splats else None for array in inputs[_SPLATS]]
    call = _native_call(inputs, options)
    needs_template, needs_warp = needs_input_grad[_GRIDS]
    size = call.backward_bytes(
        needs_poses, needs_template, needs_warp, needs_rays, needs_cameras, needs_splats
    )
    scratch = workspace(size, saved.device)
    call.backward(
        *map(
            maybe_to_dlpack,
            (scratch, saved, grad_color, grad_alpha, grad_depth, *grads, partials, *splat_grads),
        )
    )
    return [*grads, *reduce_camera_grads(partials), None, None, *splat_grads, None][: len(needs_input_grad)]


def _define(name: str, inputs: Sequence[str]) -> Callable[[MaybeTensors, tuple[Any, ...]], Tensors]:
    return define_op(
        name,
        inputs=(*inputs[:4], *(f"{optional}?" for optional in inputs[4:])),
        options="SymInt width, SymInt height, int camera_model, float step, float fade_scale, "
        "float fade_exponent, float volume_radius, float near, float far, bool for_backward",
        outputs=("color", "alpha", "depth"),
        saved=("saved",),
        allocate=_allocate,
        forward=_forward,
        backward=_backward,
    )


_uniform_op = _define("mvp", MarchInputs._fields[:_UNIFORM_INPUT_COUNT])
_mixed_op = _define("mvp_mixed", MarchInputs._fields)
