"""What the ops of spheres and of points share. csrc/surfaces/op.h explains their arguments."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from renderkit.ops.camera import Camera, check_camera, gradient_parts, summed_parts, take_matrices
from renderkit.ops.checks import Arguments, check_tiles
from renderkit.ops.frame import background_gradient
from renderkit.ops.native import maybe_view, place_of, view, workspace
from renderkit.ops.registry import DIRECT, MaybeTensors, Tensors, define_op, of_unknown_size, route_of

# Of the items that a pixel lists. Each takes memory in every pixel for the backward pass.
MAX_SLOTS = 1024


class Inputs(NamedTuple):
    positions: Tensor
    radii: Tensor
    features: Tensor
    opacities: Tensor | None
    backgrounds: Tensor | None
    viewmats: Tensor
    intrinsics: Tensor


class Options(NamedTuple):
    width: int
    height: int
    lens: int
    slots: int
    near: float
    far: float
    for_backward: bool
    settings: list[float]
    """The family's own."""
    listed: bool
    """Whether to give each pixel's nearest items."""


_OWN_AXES = 2, 1, 2, 1, 1, 2, 2
# Of the inputs, those with a row for each item come first.
_PER_ITEM = Inputs._fields.index("backgrounds")


def _named(arguments: Sequence[Any]) -> tuple[Inputs, Options]:
    return Inputs(*arguments[: len(_OWN_AXES)]), Options(*arguments[len(_OWN_AXES) :])


class Family:
    """The differentiable op over one family's kernels."""

    def __init__(self, name: str, native: Any, *, means_over_slots: bool) -> None:
        """With `means_over_slots`, an item's gradient is its mean over the pixels that list it."""
        self._native, self._means_over_slots = native, means_over_slots
        self._op: Callable[[MaybeTensors, tuple[Any, ...]], Tensors] = define_op(
            name,
            inputs=("positions", "radii", "features", "opacities?", "backgrounds?", "viewmats", "intrinsics"),
            options="SymInt width, SymInt height, int lens, int slots, float near, float far, "
            "bool for_backward, float[] settings, bool listed",
            outputs=("color", "alpha", "depth", "items", "depths", "details"),
            saved=("kept",),
            allocate=lambda *given: (*self._outputs(*_named(given)), of_unknown_size(given[0], torch.uint8)),
            forward=self._forward,
            backward=self._backward,
        )

    def draw(
        self,
        arrays: Sequence[Any],
        camera: Camera,
        slots: int,
        near: float,
        far: float,
        settings: list[float],
        listed: bool,
    ) -> Tensors:
        """Checks the positions, radii, features, opacities and background, and gives all the outputs."""
        width, height, lens = check_camera(camera)
        positions, radii, features, opacities, background = arrays
        arguments = Arguments()
        positions = arguments.take("positions", positions, ("N", 3))
        radii = _per_item(arguments, "radii", radii, positions)
        features = arguments.take("features", features, ("N", "C"))
        if opacities is not None:
            opacities = _per_item(arguments, "opacities", opacities, positions)
        if background is not None:
            background = arguments.take("background", background, ("C",), move=True)
        tensors = [positions, radii, features, opacities, background, *take_matrices(arguments, camera)]
        check_tiles(arguments.sizes.get("B", 1), arguments.sizes["N"], width, height)
        if "B" in arguments.sizes:
            tensors = [*map(arguments.batched, tensors, _OWN_AXES)]
        for_backward = route_of(tensors) != DIRECT
        return self._op(tensors, (width, height, lens, slots, near, far, for_backward, settings, listed))

    def _outputs(self, inputs: Inputs, options: Options) -> list[Any]:
        *batch, _, channels = inputs.features.shape
        plane, new = (*batch, options.height, options.width), inputs.features.new_empty
        frame = [new((*plane, channels)), new(plane), new(plane)]
        if not options.listed:
            return [*frame, None, None, None]
        slots, details = (*plane, options.slots), (*plane, self._native.details_for(options.slots))
        return [*frame, new(slots, dtype=torch.int32), new(slots), new(details)]

    def _call(self, inputs: Inputs, options: Options) -> Any:
        *batch, count, channels = inputs.features.shape
        *common, settings, _ = options
        place, arrays = place_of(inputs.positions.device), map(maybe_view, inputs)
        return self._native.Call(place, *arrays, math.prod(batch), count, channels, *common, *settings)

    def _forward(self, *arguments: Any) -> MaybeTensors:
        inputs, options = _named(arguments)
        call, device = self._call(inputs, options), inputs.positions.device
        kept_bytes, scratch_bytes = call.forward_bytes()
        results = [*self._outputs(inputs, options), workspace(kept_bytes, device)]
        call.forward(view(workspace(scratch_bytes, device)), *map(maybe_view, results))
        return results

    def _backward(self, wanted: Sequence[bool], *arguments: Any) -> MaybeTensors:
        color, alpha, depth, _, depths, details, kept, *given = arguments
        inputs, options = _named(given)
        # In a traced graph, the outputs that were not made have empty gradients.
        upstream = color, alpha, depth, *((depths, details) if options.listed else (None, None))
        of_items, of_scene = wanted[:_PER_ITEM], wanted[_PER_ITEM:]
        if not (self._means_over_slots and options.slots):
            return self._gradients(of_items, of_scene, upstream, kept, inputs, options)

        reached = torch.empty_like(inputs.radii)
        grads = self._gradients(of_items, [False] * len(of_scene), upstream, kept, inputs, options, reached)
        reached.clamp_(min=1)
        for grad in grads:
            if grad is not None:
                grad /= reached if grad.ndim == reached.ndim else reached[..., None]
        if any(of_scene):  # the background and the camera get their true gradients, from all the hits
            every = options._replace(slots=0)
            whole = self._gradients([False] * _PER_ITEM, of_scene, upstream, kept, inputs, every)
            grads[_PER_ITEM:] = whole[_PER_ITEM:]
        return grads

    def _gradients(
        self, of_items: Sequence[bool], of_scene: Sequence[bool], upstream: Any, kept: Tensor,
        inputs: Inputs, options: Options, reached: Tensor | None = None,
    ) -> list[Any]:  # fmt: skip
        wants_backgrounds, *of_camera = of_scene
        call, grad_color = self._call(inputs, options), upstream[0]
        exposure = parts = grad_backgrounds = None
        arrays: Any = inputs
        grads = [
            torch.empty_like(array) if keep else None for array, keep in zip(arrays, of_items, strict=False)
        ]
        if wants_backgrounds and grad_color is not None:
            exposure = grad_color.new_empty((*grad_color.shape[:-1], 1))
        if any(of_camera):
            parts = gradient_parts(inputs.viewmats, -(-inputs.radii.shape[-1] // self._native.items_per_part))
        scratch = workspace(call.backward_bytes(), kept.device)
        call.backward(*map(maybe_view, (scratch, kept, *upstream, *grads, exposure, parts, reached)))
        if exposure is not None:
            grad_backgrounds = background_gradient(grad_color, exposure)
        elif wants_backgrounds:
            grad_backgrounds = torch.zeros_like(arrays.backgrounds)
        return [*grads, grad_backgrounds, *summed_parts(parts)]


def _per_item(arguments: Arguments, name: str, value: Any, positions: Tensor) -> Tensor:
    """One number serves all the items."""
    if isinstance(value, Tensor):
        if value.ndim == 0:
            value = value.to(positions.device).expand(arguments.sizes["N"])
    elif isinstance(value, numbers.Real):
        value = positions.new_full((arguments.sizes["N"],), float(value))
    return arguments.take(name, value, ("N",))
