"""The hash encoding's kernels as autograd nodes, which are differentiable in turn.

Each kernel is a partial derivative of one scalar, `S = sum(grad * features(x, table))`. With respect to
`grad` it is the features, and with respect to `x` and `table` it is their gradients. Given a `direction` for
each point, the kernels take S to be that sum's derivative along it.

S is linear in all but `x`. So the dot product of a partial derivative with its own gradient is S again, with
that gradient in the argument's place, or for `x` as the direction. A node's backward pass is therefore more
nodes of the same kind.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from renderkit.ops.native import kernels, launch_context, maybe_to_dlpack, maybe_workspace, to_dlpack
from renderkit.ops.registry import (
    DIRECT,
    TRACED,
    MaybeTensors,
    Tensors,
    bare_apply,
    contiguous_grad,
    define_op,
    dispatch_route,
)

# The arguments of S, in order. That of a partial derivative is None, unless it is `x`.
_X, _TABLE, _GRAD, _DIRECTION = range(4)


class _Grid(NamedTuple):
    """What the kernels need besides the tensors, among which the table may not be."""

    shape: torch.Size
    dtype: torch.dtype
    options: tuple[Any, ...]


def interpolate(x: Tensor, table: Tensor, options: tuple[Any, ...]) -> Tensor:
    """The features of validated inputs. `options` are offsets, growth, base_resolution and tiled."""
    route = dispatch_route((x, table))
    if route == TRACED:
        return _traced_op((x, table), options)[0]
    run = _run_kernel if route == DIRECT else _record
    return run(x, table, None, None, _GRAD, _Grid(table.shape, table.dtype, options))


def _run_kernel(x: Tensor, table: Any, grad: Any, direction: Any, argument: int, grid: _Grid) -> Tensor:
    """Computes the partial derivative of S with respect to `argument`."""
    one_table, device = len(grid.shape) == 2, x.device
    tables, count, dims = (1, math.prod(x.shape[:-1]), x.shape[-1]) if one_table else x.shape
    call = kernels.hashgrid.Encoder(
        launch_context(device), to_dlpack(x), maybe_to_dlpack(direction), tables, count, dims, grid.shape[-1],
        one_table, *grid.options,
    )  # fmt: skip
    if argument == _GRAD:
        (result,) = _allocate(x, table, *grid.options)
        call.forward(to_dlpack(table), to_dlpack(result))
    elif argument == _X:
        result = torch.empty_like(x)
        call.backward_points(to_dlpack(table), to_dlpack(grad), to_dlpack(result))
    else:
        result = x.new_zeros(grid.shape)
        scratch = maybe_workspace(call.scratch_bytes(), device)
        call.backward_tables(scratch, to_dlpack(grad), to_dlpack(result))
        if grid.dtype != torch.float32:
            result = result.to(grid.dtype)
    return result


def _wanted_inputs(ctx: Any) -> list[int]:
    """The inputs whose gradients this backward pass uses.

    `needs_input_grad` is fixed in the forward pass, so it names the table under `autograd.grad(sdf, x)` too.
    """
    inputs = [index for index, needed in enumerate(ctx.needs_input_grad) if needed]
    if len(inputs) == 1:
        return inputs
    nodes = [node for node, _ in ctx.next_functions if node is not None]
    return [index for index, node in zip(inputs, nodes, strict=True) if _is_reached(node)]


def _is_reached(node: Any) -> bool:
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # its answer for a leaf whose gradient `autograd.grad` returns
        return True


class _PartialDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        *tensors, ctx.argument, ctx.grid = inputs
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return _run_kernel(*inputs)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> Any:
        grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if grad_output is None:
            return tuple(grads)
        grad_output, saved = contiguous_grad(grad_output), ctx.saved_tensors
        place = _DIRECTION if ctx.argument == _X else ctx.argument
        for index in _wanted_inputs(ctx):
            tensors = list(saved)
            if index != _X:
                tensors[index] = None
            if tensors[place] is not None:
                raise RuntimeError(
                    "hashgrid has no third derivative: its Hessian in x cannot be differentiated"
                )
            tensors[place] = grad_output
            run: Callable[..., Tensor] = _run_kernel if dispatch_route(tensors) == DIRECT else _record
            grads[index] = run(*tensors, _X if index == _DIRECTION else index, ctx.grid)
        return tuple(grads)


_record: Callable[..., Tensor] = bare_apply(_PartialDerivative)


def _allocate(x: Tensor, table: Tensor, offsets: Sequence[int], *_: Any) -> Tensors:
    return (x.new_empty((*x.shape[:-1], (len(offsets) - 1) * table.shape[-1])),)


def _forward(x: Tensor, table: Tensor, *options: Any) -> Tensors:
    return (_run_kernel(x, table, None, None, _GRAD, _Grid(table.shape, table.dtype, options)),)


def _backward(
    needs_input_grad: Sequence[bool], grad: Tensor, x: Tensor, table: Tensor, *options: Any
) -> MaybeTensors:
    grid = _Grid(table.shape, table.dtype, options)
    return [
        _run_kernel(x, table, grad, None, argument, grid) if needs_input_grad[argument] else None
        for argument in (_X, _TABLE)
    ]


# What torch.compile and fake tensors see, which has first derivatives only.
_traced_op = define_op(
    "hashgrid",
    inputs=("x", "table"),
    options="int[] offsets, float growth, float base_resolution, bool tiled",
    outputs=("features",),
    saved=(),
    allocate=_allocate,
    forward=_forward,
    backward=_backward,
)
