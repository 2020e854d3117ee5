"""Turns a pair of kernels into a differentiable torch op.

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

# Through `torch.library`, through an `autograd.Function`, or straight to the kernels.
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
    """Returns `op(inputs, options) -> outputs`. `options` is in torch's schema syntax.

    An input whose name ends in `?` may be None; the first may not. So may an output but the first.
    `forward(*inputs, *options)` returns the outputs and then the tensors saved for the backward pass, and
    `allocate` returns the same unfilled. `backward(wanted, *output_grads, *saved, *inputs, *options)` returns
    the inputs' gradients, of which those that are not `wanted` may be None. An output that the loss does not
    use has None for its gradient. Every tensor that they get is contiguous, provided that `op`'s inputs are.
    """
    input_count, output_count = len(inputs), len(outputs)
    result_count = output_count + len(saved)

    def wanted_grads(wanted: Sequence[bool], *arguments: Any) -> list[Tensor | None]:
        return [grad for grad, keep in zip(backward(wanted, *arguments), wanted, strict=True) if keep]

    def allocate_grads(wanted: Sequence[bool], *arguments: Any) -> list[Tensor]:
        tensors = arguments[result_count:][:input_count]
        return [tensor.new_empty(tensor.shape) for tensor, keep in zip(tensors, wanted, strict=True) if keep]

    results = ", ".join(["Tensor"] * result_count)
    traced = _register(f"{name}({_tensors(inputs)}, {options}) -> ({results})", forward, allocate)
    backward_inputs = _tensors([*(f"grad_{output}?" for output in outputs), *saved, *inputs])
    traced_backward = _register(
        f"{name}_backward(bool[] wanted, {backward_inputs}, {options}) -> Tensor[]",
        wanted_grads,
        allocate_grads,
    )

    def remember(ctx: Any, inputs: Sequence[Any], output: Tensors) -> None:
        ctx.save_for_backward(*_as_tuple(output)[output_count:], *inputs[:input_count])
        ctx.options = inputs[input_count:]

    def differentiate(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        wanted = list(ctx.needs_input_grad[:input_count])
        used = [
            grad if grad is not None and grad.is_floating_point() else None for grad in grads[:output_count]
        ]
        found = iter(traced_backward(wanted, *used, *ctx.saved_tensors, *ctx.options))
        return (*(next(found) if keep else None for keep in wanted), *[None] * len(ctx.options))

    torch.library.register_autograd(traced, differentiate, setup_context=remember, lib=_LIBRARY)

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
            upstream = upstream_of(name, grads)
            if all(grad is None for grad in upstream):
                return (None,) * (1 + input_count)
            return None, *backward(ctx.needs_input_grad[1:], *upstream, *ctx.saved_tensors, *ctx.options)

    apply = bare_apply(Eager)

    def op(tensors: Any, options: tuple[Any, ...]) -> Tensors:
        route = route_of(tensors)
        if route == RECORDED:
            return tuple(apply(options, *tensors))
        results = _as_tuple((traced if route == TRACED else forward)(*tensors, *options))
        return results[:output_count]

    return op


def define_plain_op(
    name: str,
    *,
    inputs: Sequence[str],
    options: str,
    outputs: int,
    allocate: Callable[..., Tensors],
    forward: Callable[..., Tensors],
) -> Callable[[MaybeTensors, tuple[Any, ...]], Tensors]:
    """As `define_op`, for an op whose outputs have no gradient. It makes its inputs contiguous."""
    results = ", ".join(["Tensor"] * outputs)
    traced = _register(f"{name}({_tensors(inputs)}, {options}) -> ({results})", forward, allocate)

    def op(tensors: MaybeTensors, options: tuple[Any, ...]) -> Tensors:
        if route_of(tensors, differentiable=False) == TRACED:
            return _as_tuple(traced(*(None if t is None else t.detach() for t in tensors), *options))
        return forward(*(None if t is None else t.contiguous() for t in tensors), *options)

    return op


def route_of(tensors: Sequence[Any], *, differentiable: bool = True) -> int:
    """Which way a call with these inputs goes."""
    if torch.compiler.is_compiling():
        return TRACED
    if differentiable and forward_ad._current_level >= 0:
        _refuse_tangents(tensors)
    if _under_functorch() or tensors[0].is_meta:
        return TRACED
    needs_grad = False
    for tensor in tensors:
        if tensor is not None:
            if type(tensor) not in _PLAIN_TYPES:
                return TRACED
            needs_grad = needs_grad or tensor.requires_grad
    return RECORDED if needs_grad and torch.is_grad_enabled() else DIRECT


def _refuse_tangents(tensors: MaybeTensors) -> None:
    """torch would take the result's tangent to be zero."""
    if any(tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise NotImplementedError("renderkit's ops have no forward-mode derivative; use backward()")


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """For the route RECORDED, on which `Function.apply` would only look for functorch again."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc, no-any-return]


def upstream_of(name: str, grads: MaybeTensors) -> list[Any]:
    """The gradients of an eager op's outputs, as its kernels take them."""
    if torch.is_grad_enabled():
        raise RuntimeError(f"{name} has no second derivative, so it cannot take create_graph=True")
    return [None if grad is None else grad.contiguous() for grad in grads]


def of_unknown_size(like: Tensor, dtype: torch.dtype) -> Tensor:
    """For `allocate`: a saved array whose length only the kernels know."""
    size = 0 if like.is_meta and type(like) is Tensor else torch.library.get_ctx().new_dynamic_size()
    return like.new_empty(size, dtype=dtype)


def _tensors(names: Sequence[str]) -> str:
    return ", ".join(f"Tensor? {name[:-1]}" if name.endswith("?") else f"Tensor {name}" for name in names)


def _as_tuple(results: Any) -> Tensors:
    """torch gives an op's only result bare."""
    return (results,) if isinstance(results, Tensor) else tuple(results)


def _register(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    def with_tensors(function: Callable[..., Any], *arguments: Any) -> Any:
        """Contiguous tensors go in, and an empty one stands for a result that is None."""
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
