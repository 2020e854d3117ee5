"""Registration of a forward and a backward kernel as a differentiable torch op.

The op is registered with `torch.library`, which is what `torch.compile`, fake tensors and `opcheck` see.
Plain eager calls go through an `autograd.Function` over the same kernels, which has less overhead.
`custom_op` is avoided because its first call imports dynamo, which takes seconds.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.autograd import forward_ad

_LIBRARY = torch.library.Library("renderkit", "DEF")

Tensors = tuple[Tensor, ...]
MaybeTensors = Sequence[Tensor | None]

# A call's routes: through `torch.library`, through an `autograd.Function`, or straight to the kernels.
TRACED, RECORDED, DIRECT = range(3)

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_under_functorch = torch._C._are_functorch_transforms_active


def define_op(
    name: str,
    *,
    inputs: Sequence[str],
    options: str,
    outputs: Sequence[str],
    saved: Sequence[str],
    allocate: Callable[..., MaybeTensors],
    forward: Callable[..., MaybeTensors],
    backward: Callable[..., MaybeTensors],
) -> Callable[[MaybeTensors, tuple[Any, ...]], Tensors]:
    """Registers an op, and returns `op(inputs, options) -> outputs`. `options` is in torch's schema syntax.

    An input whose name ends in `?` may be None; the first may not. So may an output but the first.
    `forward(*inputs, *options)` returns the outputs and then the tensors saved for the backward pass, and
    `allocate` returns the same uninitialised, as the op's fake implementation.
    `backward(needs_input_grad, *grad_outputs, *saved, *inputs, *options)` returns the inputs' gradients, of
    which those that are not needed may be None. An output that the loss does not use has None for its
    gradient. Every tensor that they get is contiguous, provided that `op`'s inputs are.
    """
    input_count, output_count = len(inputs), len(outputs)
    result_count = output_count + len(saved)

    def needed_grads(needs_input_grad: Sequence[bool], *arguments: Any) -> list[Tensor | None]:
        return [
            grad
            for grad, needed in zip(backward(needs_input_grad, *arguments), needs_input_grad, strict=True)
            if needed
        ]

    def allocate_grads(needs_input_grad: Sequence[bool], *arguments: Any) -> list[Tensor]:
        tensors = arguments[result_count:][:input_count]
        return [
            tensor.new_empty(tensor.shape)
            for tensor, needed in zip(tensors, needs_input_grad, strict=True)
            if needed
        ]

    results = ", ".join(["Tensor"] * result_count)
    traced = _register(f"{name}({_tensor_schema(inputs)}, {options}) -> ({results})", forward, allocate)
    backward_inputs = _tensor_schema([*(f"grad_{output}?" for output in outputs), *saved, *inputs])
    traced_backward = _register(
        f"{name}_backward(bool[] needs_input_grad, {backward_inputs}, {options}) -> Tensor[]",
        needed_grads,
        allocate_grads,
    )

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensors) -> None:
        ctx.save_for_backward(*_as_tuple(output)[output_count:], *inputs[:input_count])
        ctx.options = inputs[input_count:]

    def autograd_backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # torch would only warn, and take the second derivative to be zero
            raise RuntimeError(
                f"{name} has no second derivative when traced, so it cannot take create_graph=True"
            )
        needs_input_grad = list(ctx.needs_input_grad[:input_count])
        used = [
            grad if grad is not None and grad.is_floating_point() else None for grad in grads[:output_count]
        ]
        grad_inputs = iter(traced_backward(needs_input_grad, *used, *ctx.saved_tensors, *ctx.options))
        return (
            *(next(grad_inputs) if needed else None for needed in needs_input_grad),
            *[None] * len(ctx.options),
        )

    torch.library.register_autograd(traced, autograd_backward, setup_context=setup_context, lib=_LIBRARY)

    # A small op's time is mostly Python's, so the eager path makes as few calls as it can.
    class Eager(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, options: tuple[Any, ...], *tensors: Tensor | None) -> Any:
            results = forward(*tensors, *options)
            ctx.save_for_backward(*results[output_count:], *tensors)
            ctx.set_materialize_grads(False)
            ctx.options = options
            return tuple(results[:output_count])

        @staticmethod
        def backward(ctx: Any, *grads: Tensor | None) -> Any:
            grad_outputs = contiguous_grad_outputs(name, grads)
            if all(grad is None for grad in grad_outputs):
                return (None,) * (1 + input_count)
            return None, *backward(ctx.needs_input_grad[1:], *grad_outputs, *ctx.saved_tensors, *ctx.options)

    apply = bare_apply(Eager)

    def op(tensors: Any, options: tuple[Any, ...]) -> Tensors:
        route = dispatch_route(tensors)
        if route == RECORDED:
            return tuple(apply(options, *tensors))
        results = _as_tuple((traced if route == TRACED else forward)(*tensors, *options))
        return results[:output_count]

    return op


def define_nondifferentiable_op(
    name: str,
    *,
    inputs: Sequence[str],
    options: str,
    outputs: int,
    allocate: Callable[..., Tensors],
    forward: Callable[..., Tensors],
) -> Callable[[MaybeTensors, tuple[Any, ...]], Tensors]:
    """Registers an op whose outputs have no gradient, as `define_op` does. It makes its inputs contiguous."""
    results = ", ".join(["Tensor"] * outputs)
    traced = _register(f"{name}({_tensor_schema(inputs)}, {options}) -> ({results})", forward, allocate)

    def op(tensors: MaybeTensors, options: tuple[Any, ...]) -> Tensors:
        if dispatch_route(tensors, differentiable=False) == TRACED:
            return _as_tuple(traced(*(None if t is None else t.detach() for t in tensors), *options))
        return forward(*(None if t is None else t.contiguous() for t in tensors), *options)

    return op


def dispatch_route(tensors: Sequence[Any], *, differentiable: bool = True) -> int:
    """The route that a call with these inputs takes: TRACED, RECORDED or DIRECT."""
    if torch.compiler.is_compiling():
        return TRACED
    if differentiable and forward_ad._current_level >= 0:
        _check_no_tangents(tensors)
    if _under_functorch() or tensors[0].is_meta:
        return TRACED
    needs_grad = False
    for tensor in tensors:
        if tensor is not None:
            if type(tensor) not in _PLAIN_TYPES:
                return TRACED
            needs_grad = needs_grad or tensor.requires_grad
    return RECORDED if needs_grad and torch.is_grad_enabled() else DIRECT


def _check_no_tangents(tensors: MaybeTensors) -> None:
    """Raises under forward-mode AD, where torch would take the result's tangent to be zero."""
    if any(tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise NotImplementedError("renderkit's ops have no forward-mode derivative; use backward()")


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its functorch checks, which the route RECORDED has already made."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc, no-any-return]


def contiguous_grad_outputs(name: str, grads: MaybeTensors) -> list[Any]:
    """Makes an eager op's output gradients contiguous for its kernels. Double backward is an error."""
    if torch.is_grad_enabled():
        raise RuntimeError(f"{name} has no second derivative, so it cannot take create_graph=True")
    return [None if grad is None else contiguous_grad(grad) for grad in grads]


def contiguous_grad(grad: Tensor) -> Tensor:
    """A gradient that a kernel can read. The backward pass of sgn() gives a zero tensor with no memory."""
    return (grad.clone() if grad._is_zerotensor() else grad).contiguous()


def empty_dynamic(like: Tensor, dtype: torch.dtype) -> Tensor:
    """A fake 1D tensor of data-dependent size, for a saved array whose length only the kernels know."""
    size = 0 if like.is_meta and type(like) is Tensor else torch.library.get_ctx().new_dynamic_size()
    return like.new_empty(size, dtype=dtype)


def _tensor_schema(names: Sequence[str]) -> str:
    return ", ".join(f"Tensor? {name[:-1]}" if name.endswith("?") else f"Tensor {name}" for name in names)


def _as_tuple(results: Any) -> Tensors:
    """Wraps a single result, which torch returns bare, in a tuple."""
    return (results,) if isinstance(results, Tensor) else tuple(results)


def _register(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Defines an op from its schema, with `run` on the CPU and CUDA and `fake` for tracing."""

    def with_tensors(function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls it with contiguous tensors, and replaces each None result with an empty tensor."""
        results = function(
            *(value.contiguous() if isinstance(value, Tensor) else value for value in arguments)
        )
        if schema.endswith("(Tensor)"):
            return results[0]
        return type(results)(results[0].new_empty(0) if result is None else result for result in results)

    name = _LIBRARY.define(schema)
    for backend in ("CPU", "CUDA"):
        # After a graph break, dynamo would trace into the kernels' calls. The public torch.compiler.disable
        # would import it here and now.
        _LIBRARY.impl(name, _disable_dynamo(lambda *arguments: with_tensors(run, *arguments)), backend)
    torch.library.register_fake(f"renderkit::{name}", partial(with_tensors, fake), lib=_LIBRARY)
    return getattr(torch.ops.renderkit, name).default
