"""What the ops of spheres and of points share. csrc/surfaces/op.h explains their arguments."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from renderkit.ops.camera import Camera, check_camera, gradient_parts, summed_parts, take_matrices
from renderkit.ops.checks import Arguments, check_tiles
from renderkit.ops.native import maybe_view, place_of, view, workspace
from renderkit.ops.registry import DIRECT, MaybeTensors, Tensors, define_op, of_unknown_size, route_of

# Of the items that a pixel lists. Each takes memory in every pixel for the backward pass.
MAX_SLOTS = 1024

_INPUTS = "positions", "radii", "features", "opacities?", "backgrounds?", "viewmats", "intrinsics"
_OWN_AXES = 2, 1, 2, 1, 1, 2, 2
_OPTIONS = "SymInt width, SymInt height, int lens, int slots, float near, float far, bool for_backward"
# Among the arguments, which are the inputs, these options, the family's own, and whether to give a listing.
_SLOTS = len(_INPUTS) + 3


class Family:
    """The differentiable op over one family's kernels."""

    def __init__(self, name: str, native: Any, settings: str, *, means_over_slots: bool) -> None:
        """With `means_over_slots`, an item's gradient is its mean over the pixels that list it."""
        self._native, self._means_over_slots = native, means_over_slots
        self._op: Callable[[MaybeTensors, tuple[Any, ...]], Tensors] = define_op(
            name,
            inputs=_INPUTS,
            options=f"{_OPTIONS}, {settings}, bool listed",
            outputs=("color", "alpha", "depth", "items", "depths", "details"),
            saved=("kept",),
            allocate=lambda *given: (*self._outputs(given), of_unknown_size(given[0], torch.uint8)),
            forward=self._forward,
            backward=self._backward,
        )

    def draw(
        self, arrays: Sequence[Any], camera: Camera, slots: int, near: float, far: float, *settings: Any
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
        return self._op(tensors, (width, height, lens, slots, near, far, for_backward, *settings))

    def _outputs(self, given: Sequence[Any]) -> list[Any]:
        features, (width, height, _, slots) = given[2], given[len(_INPUTS) : _SLOTS + 1]
        *batch, _, channels = features.shape
        plane, new = (*batch, height, width), features.new_empty
        frame = [new((*plane, channels)), new(plane), new(plane)]
        if not given[-1]:
            return [*frame, None, None, None]
        details = self._native.details_for(slots)
        return [*frame, new((*plane, slots), dtype=torch.int32), new((*plane, slots)), new((*plane, details))]

    def _call(self, given: Sequence[Any]) -> Any:
        *batch, count, channels = given[2].shape
        place, arrays = place_of(given[0].device), map(maybe_view, given[: len(_INPUTS)])
        return self._native.Call(place, *arrays, math.prod(batch), count, channels, *given[len(_INPUTS) : -1])

    def _forward(self, *given: Any) -> MaybeTensors:
        call, device = self._call(given), given[0].device
        kept_bytes, scratch_bytes = call.forward_bytes()
        results = [*self._outputs(given), workspace(kept_bytes, device)]
        call.forward(view(workspace(scratch_bytes, device)), *map(maybe_view, results))
        return results

    def _backward(self, wanted: Sequence[bool], *arguments: Any) -> MaybeTensors:
        color, alpha, depth, _, depths, details, kept, *given = arguments
        # In a traced graph, the outputs that were not made have empty gradients.
        upstream = (color, alpha, depth, depths, details) if given[-1] else (color, alpha, depth, None, None)
        if not (self._means_over_slots and given[_SLOTS]):
            return self._gradients(wanted, upstream, kept, given)

        # The background and the camera still get their true gradients, from all the hits.
        reached = torch.empty_like(given[1])
        sums = self._gradients([*wanted[:4], False, False, False], upstream, kept, given, reached)[:4]
        reached.clamp_(min=1)
        divisors = reached[..., None], reached, reached[..., None], reached
        means = [None if grad is None else grad.div_(by) for grad, by in zip(sums, divisors, strict=True)]
        if not any(wanted[4:]):
            return [*means, None, None, None]
        given[_SLOTS] = 0
        return [*means, *self._gradients([False] * 4 + list(wanted[4:]), upstream, kept, given)[4:]]

    def _gradients(
        self, wanted: Sequence[bool], upstream: Any, kept: Tensor, given: Sequence[Any], reached: Any = None
    ) -> list[Any]:
        *_, features, _, backgrounds, viewmats, _, width, height = given[: len(_INPUTS) + 2]
        call, exposure, parts, grad_backgrounds = self._call(given), None, None, None
        grads = [torch.empty_like(given[k]) if wanted[k] else None for k in range(4)]
        if wanted[4] and upstream[0] is not None:
            exposure = features.new_empty((*features.shape[:-2], height, width, 1))
        if wanted[5] or wanted[6]:
            parts = gradient_parts(viewmats, -(-features.shape[-2] // self._native.items_per_part))
        scratch = workspace(call.backward_bytes(), kept.device)
        call.backward(*map(maybe_view, (scratch, kept, *upstream, *grads, exposure, parts, reached)))
        if exposure is not None:
            grad_backgrounds = (upstream[0] * exposure).sum((-3, -2), dtype=torch.float64).float()
        elif wanted[4]:
            grad_backgrounds = torch.zeros_like(backgrounds)
        return [*grads, grad_backgrounds, *summed_parts(parts)]


def _per_item(arguments: Arguments, name: str, value: Any, positions: Tensor) -> Tensor:
    """One number serves all the items."""
    if isinstance(value, Tensor):
        if value.ndim == 0:
            value = value.to(positions.device).expand(arguments.sizes["N"])
    elif isinstance(value, numbers.Real):
        value = positions.new_full((arguments.sizes["N"],), float(value))
    return arguments.take(name, value, ("N",))
