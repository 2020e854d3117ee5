"""Turns a pair of kernels into a differentiable torch op.

The op is registered with `torch.library`, which is what `torch.compile`, fake tensors and `opcheck` see.
Plain eager calls go through an `autograd.Function` over the same kernels, which has less overhead.
`custom_op` is avoided because its first call imports dynamo, which takes seconds.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("renderkit", "DEF")

Tensors = tuple[Tensor, ...]


_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_under_functorch = torch._C._are_functorch_transforms_active


def define_op(
    name: str,
    *,
    inputs: Sequence[str],
    options: str,
    outputs: Sequence[str],
    saved: Sequence[str],
    allocate: Callable[..., Tensors],
    forward: Callable[..., Tensors],
    backward: Callable[..., Tensors],
) -> Callable[[Sequence[Tensor], tuple[Any, ...]], Tensors]:
    """Returns `op(inputs, options) -> outputs`. `options` is in torch's schema syntax.

    `forward(*inputs, *options)` returns the outputs and then the tensors saved for the backward pass, and
    `allocate` returns the same unfilled. `backward(*output_grads, *saved, *inputs, *options)` returns the
    inputs' gradients. Every tensor that they get is contiguous, provided that `op`'s inputs are.
    """
    input_count, output_count = len(inputs), len(outputs)
    result_count = output_count + len(saved)

    def allocate_grads(*arguments: Any) -> Tensors:
        return tuple(tensor.new_empty(tensor.shape) for tensor in arguments[result_count:][:input_count])

    traced = _register(name, inputs, options, result_count, forward, allocate)
    backward_inputs = [*(f"grad_{output}" for output in outputs), *saved, *inputs]
    traced_backward = _register(
        f"{name}_backward", backward_inputs, options, input_count, backward, allocate_grads
    )

    def remember(ctx: Any, inputs: Sequence[Any], output: Tensors) -> None:
        ctx.save_for_backward(*output[output_count:], *inputs[:input_count])
        ctx.options = inputs[input_count:]

    def differentiate(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        input_grads = traced_backward(*grads[:output_count], *ctx.saved_tensors, *ctx.options)
        return (*input_grads, *[None] * len(ctx.options))

    torch.library.register_autograd(traced, differentiate, setup_context=remember, lib=_LIBRARY)

    # A small op's time is mostly Python's, so the eager path makes as few calls as it can.
    class Eager(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, options: tuple[Any, ...], *tensors: Tensor) -> Tensors:
            results = forward(*tensors, *options)
            ctx.save_for_backward(*results[output_count:], *tensors)
            ctx.options = options
            return results[:output_count]

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> Any:
            if torch.is_grad_enabled():
                raise RuntimeError(f"{name} has no second derivative, so it cannot take create_graph=True")
            return None, *backward(*map(Tensor.contiguous, grads), *ctx.saved_tensors, *ctx.options)

    def op(tensors: Sequence[Tensor], options: tuple[Any, ...]) -> Tensors:
        results: Tensors
        plain = not (torch.compiler.is_compiling() or _under_functorch() or tensors[0].is_meta)
        needs_grad = False
        for tensor in tensors:
            plain = plain and type(tensor) in _PLAIN_TYPES
            needs_grad = needs_grad or tensor.requires_grad
        if not plain:
            results = traced(*tensors, *options)
        elif needs_grad and torch.is_grad_enabled():
            results = Eager.apply(options, *tensors)
        else:
            results = forward(*tensors, *options)
        return results[:output_count]

    return op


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
