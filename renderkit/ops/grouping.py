"""Gathering rows of features by index."""

import math
from typing import Any

import torch
from torch import Tensor

from renderkit.ops.checks import TensorChecker
from renderkit.ops.native import kernels, launch_context, maybe_to_dlpack, maybe_workspace, to_dlpack
from renderkit.ops.packing import check_integer_tensor, check_rows
from renderkit.ops.registry import Tensors, define_op


def group(features: Tensor, index: Tensor) -> Tensor:
    """Gathers `features[index]`, with a row of zeros where the index is -1, as in `knn`'s empty slots.

    Any other index outside `[0, N)` is a `ValueError`. Gradients reach the features. On CUDA their last
    bits vary from run to run, but not under `torch.use_deterministic_algorithms(True)`.

    Args:
        features: `([B,] N, C)`. Packed clouds need no offsets, as their indices count from the array's start.
        index: integers of any shape, such as `(M, k)`. If `features` has the batch axis, so has this.

    Returns:
        `(*index.shape, C)`, float32.
    """
    features = TensorChecker().check("features", features, ("N", "channels"))
    index = check_index("index", index, features.device)
    if features.ndim == 3 and index.shape[:1] != features.shape[:1]:
        raise ValueError(f"index: expected a batch of {features.shape[0]}, got shape {tuple(index.shape)}")
    return group_op((features, index), (False,))[0]


def check_index(name: str, index: Any, device: torch.device) -> Tensor:
    """Validates an integer index tensor on the features' device, and makes it contiguous."""
    tensor = check_integer_tensor(name, index)
    if tensor.device != device:
        raise ValueError(f"{name}: is on {tensor.device}, but the features are on {device}")
    return tensor.contiguous()


def _allocate(features: Tensor, index: Tensor, *_: Any) -> Tensors:
    return (features.new_empty((*index.shape, features.shape[-1])),)


def _native_call(features: Tensor, index: Tensor) -> tuple[Any, Any]:
    """Returns the native call and its workspace."""
    *batch, rows, channels = features.shape
    *lists, k = index.shape[len(batch) :] or (1,)
    if index.dtype != torch.int32:
        index = index.long().clamp(-2, rows).int()  # so that one out of range cannot wrap into it
    tables = batch[0] if batch else 1
    call = kernels.pointops.Grouper(
        launch_context(features.device), to_dlpack(index), tables, rows, channels, math.prod(lists), k
    )
    return call, maybe_workspace(call.workspace_bytes(), features.device)


def _forward(features: Tensor, index: Tensor, as_pointops: bool) -> Tensors:
    check_rows("input" if as_pointops else "features", features.shape[:-1])
    (grouped,) = _allocate(features, index)
    call, scratch = _native_call(features, index)
    flag = torch.empty(1, dtype=torch.int32, device="cpu", pin_memory=True) if features.is_cuda else None
    min_index = 0 if as_pointops else -1
    if not call.forward(scratch, to_dlpack(features), min_index, to_dlpack(grouped), maybe_to_dlpack(flag)):
        lowest, highest = map(int, index.aminmax())
        invalid = lowest if lowest < min_index else highest
        raise ValueError(
            f"{'idx' if as_pointops else 'index'}: {invalid} is out of range for {features.shape[-2]} rows"
        )
    return (grouped,)


def group_vjp(features: Tensor, index: Tensor, grad: Tensor) -> Tensor:
    """The gradient of the features: the scatter-add of `grad`, which is that of `group`'s result."""
    grad_features = torch.empty_like(features)
    call, scratch = _native_call(features, index)
    call.backward(
        scratch,
        maybe_workspace(call.accumulator_bytes(), features.device),
        to_dlpack(grad),
        to_dlpack(grad_features),
    )
    return grad_features


# `as_pointops` makes -1 an error too, and names the arguments as pointops does.
group_op = define_op(
    "group",
    inputs=("features", "index"),
    options="bool as_pointops",
    outputs=("grouped",),
    saved=(),
    allocate=_allocate,
    forward=_forward,
    backward=lambda _, grad, features, index, *__: (group_vjp(features, index, grad), None),
)
