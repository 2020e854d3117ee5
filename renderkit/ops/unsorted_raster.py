"""The unsorted rasteriser that spheres and points share. csrc/unsorted_raster/op.h explains its arguments."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from renderkit.ops.camera import (
    Camera,
    camera_grad_partials,
    check_camera,
    check_matrices,
    reduce_camera_grads,
)
from renderkit.ops.checks import TensorChecker, check_tile_limits
from renderkit.ops.frame import background_gradient
from renderkit.ops.native import launch_context, maybe_to_dlpack, to_dlpack, workspace
from renderkit.ops.registry import DIRECT, MaybeTensors, Tensors, define_op, dispatch_route, empty_dynamic

# The most hits that a pixel may record. Each takes memory in every pixel for the backward pass.
MAX_SLOTS = 1024


class RasterInputs(NamedTuple):
    """The op's tensors, in the order of its schema."""

    positions: Tensor
    radii: Tensor
    features: Tensor
    opacities: Tensor | None
    backgrounds: Tensor | None
    viewmats: Tensor
    intrinsics: Tensor


class RasterOptions(NamedTuple):
    """The op's scalar arguments, in the order of its schema."""

    width: int
    height: int
    camera_model: int
    slots: int
    near: float
    far: float
    for_backward: bool
    settings: list[float]
    """The primitive type's own `Settings`, as in csrc/spheres/settings.h and csrc/points/settings.h."""
    return_hits: bool
    """Whether to output each pixel's `slots` nearest hits."""


_UNBATCHED_NDIMS = 2, 1, 2, 1, 1, 2, 2
# The inputs with a row for each primitive come first.
_PER_PRIMITIVE = RasterInputs._fields.index("backgrounds")


def _unpack(arguments: Sequence[Any]) -> tuple[RasterInputs, RasterOptions]:
    return RasterInputs(*arguments[: len(_UNBATCHED_NDIMS)]), RasterOptions(
        *arguments[len(_UNBATCHED_NDIMS) :]
    )


class UnsortedRasterizer:
    """The differentiable op over the kernels of one primitive type."""

    def __init__(self, name: str, native: Any, *, average_grads: bool) -> None:
        """`average_grads` makes a primitive's gradient its mean over the pixels that record it."""
        self._native, self._average_grads = native, average_grads
        self._op: Callable[[MaybeTensors, tuple[Any, ...]], Tensors] = define_op(
            name,
            inputs=("positions", "radii", "features", "opacities?", "backgrounds?", "viewmats", "intrinsics"),
            options="SymInt width, SymInt height, int camera_model, int slots, float near, float far, "
            "bool for_backward, float[] settings, bool return_hits",
            outputs=("color", "alpha", "depth", "indices", "depths", "details"),
            saved=("saved",),
            allocate=lambda *given: (
                *self._allocate_outputs(*_unpack(given)),
                empty_dynamic(given[0], torch.uint8),
            ),
            forward=self._forward,
            backward=self._backward,
        )

    def render(
        self,
        arrays: Sequence[Any],
        camera: Camera,
        slots: int,
        near: float,
        far: float,
        settings: list[float],
        return_hits: bool,
    ) -> Tensors:
        """Validates `arrays` (positions, radii, features, opacities, background), and returns all outputs."""
        width, height, camera_model = check_camera(camera)
        positions, radii, features, opacities, background = arrays
        checker = TensorChecker()
        positions = checker.check("positions", positions, ("N", 3))
        radii = _check_per_primitive(checker, "radii", radii, positions)
        features = checker.check("features", features, ("N", "C"))
        if opacities is not None:
            opacities = _check_per_primitive(checker, "opacities", opacities, positions)
        if background is not None:
            background = checker.check("background", background, ("C",), move=True)
        tensors = [positions, radii, features, opacities, background, *check_matrices(checker, camera)]
        check_tile_limits(checker.sizes.get("B", 1), checker.sizes["N"], width, height)
        if "B" in checker.sizes:
            tensors = [*map(checker.expand_batch, tensors, _UNBATCHED_NDIMS)]
        for_backward = dispatch_route(tensors) != DIRECT
        return self._op(
            tensors, (width, height, camera_model, slots, near, far, for_backward, settings, return_hits)
        )

    def _allocate_outputs(self, inputs: RasterInputs, options: RasterOptions) -> list[Any]:
        *batch, _, channels = inputs.features.shape
        image_shape, new = (*batch, options.height, options.width), inputs.features.new_empty
        frame = [new((*image_shape, channels)), new(image_shape), new(image_shape)]
        if not options.return_hits:
            return [*frame, None, None, None]
        slots, details = (
            (*image_shape, options.slots),
            (*image_shape, self._native.num_details(options.slots)),
        )
        return [*frame, new(slots, dtype=torch.int32), new(slots), new(details)]

    def _native_call(self, inputs: RasterInputs, options: RasterOptions) -> Any:
        *batch, count, channels = inputs.features.shape
        *common, settings, _ = options
        launch_ctx, arrays = launch_context(inputs.positions.device), map(maybe_to_dlpack, inputs)
        return self._native.Rasterizer(
            launch_ctx, *arrays, math.prod(batch), count, channels, *common, *settings
        )

    def _forward(self, *arguments: Any) -> MaybeTensors:
        inputs, options = _unpack(arguments)
        call, device = self._native_call(inputs, options), inputs.positions.device
        saved_bytes, scratch_bytes = call.forward_bytes()
        results = [*self._allocate_outputs(inputs, options), workspace(saved_bytes, device)]
        call.forward(to_dlpack(workspace(scratch_bytes, device)), *map(maybe_to_dlpack, results))
        return results

    def _backward(self, needs_input_grad: Sequence[bool], *arguments: Any) -> MaybeTensors:
        grad_color, grad_alpha, grad_depth, _, grad_depths, grad_details, saved, *given = arguments
        inputs, options = _unpack(given)
        # In a traced graph, the outputs that were not made have empty gradients.
        grad_outputs = (
            grad_color,
            grad_alpha,
            grad_depth,
            *((grad_depths, grad_details) if options.return_hits else (None, None)),
        )
        primitive_needs, scene_needs = needs_input_grad[:_PER_PRIMITIVE], needs_input_grad[_PER_PRIMITIVE:]
        if not (self._average_grads and options.slots):
            return self._gradients(primitive_needs, scene_needs, grad_outputs, saved, inputs, options)

        pixel_counts = torch.empty_like(inputs.radii)
        grads = self._gradients(
            primitive_needs, [False] * len(scene_needs), grad_outputs, saved, inputs, options, pixel_counts
        )
        pixel_counts.clamp_(min=1)
        for grad in grads:
            if grad is not None:
                grad /= pixel_counts if grad.ndim == pixel_counts.ndim else pixel_counts[..., None]
        if any(scene_needs):  # the background and the camera get their true gradients, from all the hits
            all_hits = options._replace(slots=0)
            full_grads = self._gradients(
                [False] * _PER_PRIMITIVE, scene_needs, grad_outputs, saved, inputs, all_hits
            )
            grads[_PER_PRIMITIVE:] = full_grads[_PER_PRIMITIVE:]
        return grads

    def _gradients(
        self, primitive_needs: Sequence[bool], scene_needs: Sequence[bool], grad_outputs: Any, saved: Tensor,
        inputs: RasterInputs, options: RasterOptions, pixel_counts: Tensor | None = None,
    ) -> list[Any]:  # fmt: skip
        needs_backgrounds, *camera_needs = scene_needs
        call, grad_color = self._native_call(inputs, options), grad_outputs[0]
        transmittance = partials = grad_backgrounds = None
        arrays: Any = inputs
        grads = [
            torch.empty_like(array) if needed else None
            for array, needed in zip(arrays, primitive_needs, strict=False)
        ]
        if needs_backgrounds and grad_color is not None:
            transmittance = grad_color.new_empty((*grad_color.shape[:-1], 1))
        if any(camera_needs):
            partials = camera_grad_partials(
                inputs.viewmats, -(-inputs.radii.shape[-1] // self._native.primitives_per_partial)
            )
        scratch = workspace(call.backward_bytes(), saved.device)
        call.backward(
            *map(
                maybe_to_dlpack,
                (scratch, saved, *grad_outputs, *grads, transmittance, partials, pixel_counts),
            )
        )
        if transmittance is not None:
            grad_backgrounds = background_gradient(grad_color, transmittance)
        elif needs_backgrounds:
            grad_backgrounds = torch.zeros_like(arrays.backgrounds)
        return [*grads, grad_backgrounds, *reduce_camera_grads(partials)]


def _check_per_primitive(checker: TensorChecker, name: str, value: Any, positions: Tensor) -> Tensor:
    """Validates an `([B,] N)` array. A scalar is broadcast to all the primitives."""
    if isinstance(value, Tensor):
        if value.ndim == 0:
            value = value.to(positions.device).expand(checker.sizes["N"])
    elif isinstance(value, numbers.Real):
        value = positions.new_full((checker.sizes["N"],), float(value))
    return checker.check(name, value, ("N",))
