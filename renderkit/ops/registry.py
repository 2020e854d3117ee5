"""Turns a pair of kernels into a differentiable torch op.

The op is registered with `torch.library`, which is what `torch.compile`, fake tensors and `opcheck` see.
Plain eager calls go through an `autograd.Function` over the same kernels, at a quarter of the overhead.
`custom_op` is avoided because its first call imports dynamo, which takes seconds.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("renderkit", "DEF")

Tensors = tuple[Tensor, ...]


def define_op(
    name: str,
    *,
    inputs: Sequence[str],
    options: str,
    outputs: Sequence[str],
    saved: Sequence[str],
    allocate: Callable[..., Tensors],
    forward: Callable[..., None],
    backward: Callable[..., None],
) -> Callable[..., Tensors]:
    """Returns `op(*inputs, *options) -> outputs`. `options` is in torch's schema syntax.

    `allocate(*inputs, *options)` makes the outputs and then the tensors saved for the backward pass.
    `forward(those, *inputs, *options)` fills them. `backward(input_grads, output_grads, saved, *inputs,
    *options)` fills `input_grads`. Inputs must be contiguous; gradients are made so.
    """
    input_count, output_count, saved_count = len(inputs), len(outputs), len(saved)

    def run_forward(*arguments: Any) -> Tensors:
        results = allocate(*arguments)
        forward(results, *arguments)
        return results

    def allocate_grads(*arguments: Any) -> Tensors:
        tensors = arguments[output_count + saved_count :][:input_count]
        return tuple(tensor.new_empty(tensor.shape) for tensor in tensors)

    def run_backward(*arguments: Any) -> Tensors:
        input_grads = allocate_grads(*arguments)
        output_grads = [grad.contiguous() for grad in arguments[:output_count]]
        rest = arguments[output_count:]
        backward(input_grads, output_grads, rest[:saved_count], *rest[saved_count:])
        return input_grads

    def remember(ctx: Any, inputs: Sequence[Any], output: Tensors) -> None:
        ctx.save_for_backward(*output[output_count:], *inputs[:input_count])
        ctx.options = inputs[input_count:]

    def differentiate(run: Callable[..., Tensors], ctx: Any, grads: Tensors) -> tuple[Tensor | None, ...]:
        return (*run(*grads[:output_count], *ctx.saved_tensors, *ctx.options), *[None] * len(ctx.options))

    grad_names = [f"grad_{output}" for output in outputs]
    traced = _register(name, inputs, options, output_count + saved_count, run_forward, allocate)
    traced_backward = _register(
        f"{name}_backward", [*grad_names, *saved, *inputs], options, input_count, run_backward, allocate_grads
    )
    torch.library.register_autograd(
        traced,
        lambda ctx, *grads: differentiate(traced_backward, ctx, grads),
        setup_context=remember,
        lib=_LIBRARY,
    )

    class Eager(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *arguments: Any) -> Tensors:
            results = run_forward(*arguments)
            remember(ctx, arguments, results)
            return results[:output_count]

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> Any:
            if torch.is_grad_enabled():
                raise RuntimeError(f"{name} has no second derivative, so it cannot take create_graph=True")
            return differentiate(run_backward, ctx, grads)

    def op(*arguments: Any) -> Tensors:
        tensors = arguments[:input_count]
        results: Tensors
        if torch.compiler.is_compiling() or not all(map(_is_plain, tensors)):
            results = traced(*arguments)
        elif torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            results = Eager.apply(*arguments)
        else:
            results = run_forward(*arguments)
        return results[:output_count]

    return op


def _is_plain(tensor: Tensor) -> bool:
    """Whether the tensor owns memory that a kernel can read: not fake, meta, or wrapped by vmap."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and not tensor.is_meta
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def _register(
    name: str, tensors: Sequence[str], options: str, results: int, run: Callable[..., Tensors], fake: Any
) -> Any:
    def run_contiguous(*arguments: Any) -> Tensors:
        return run(*(value.contiguous() if isinstance(value, Tensor) else value for value in arguments))

    parameters = ", ".join([*(f"Tensor {tensor}" for tensor in tensors), options])
    _LIBRARY.define(f"{name}({parameters}) -> ({', '.join(['Tensor'] * results)})")
    for backend in ("CPU", "CUDA"):
        _LIBRARY.impl(name, run_contiguous, backend)
    torch.library.register_fake(f"renderkit::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.renderkit, name).default
