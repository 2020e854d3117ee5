"""Checks on an op's arguments, made before any kernel runs and worded with the argument's name."""

import operator
from typing import Any

import torch
from torch import Tensor

# Pixel coordinates stay exact in float32 well past this.
MAX_SIDE = 2**20
# Items and rows are counted in 32 bits.
MAX_ITEMS = 2**31 - 2**16


def item_arrays(**arrays: tuple[Tensor, int | None]) -> list[Tensor]:
    """Takes `name=(tensor, columns)` for arrays of shape `([B,] N, columns)`; None allows any columns.

    Returns them as contiguous float32, with the batch axis on all if any had it.
    """
    first_name = next(iter(arrays))
    rows = batch = device = None
    tensors = []
    for name, (tensor, columns) in arrays.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name}: expected a torch.Tensor, got {type(tensor).__name__}")
        shape = tensor.shape
        if len(shape) not in (2, 3) or shape[-1] != (columns or shape[-1] or 1):
            wanted = columns or "C"
            raise ValueError(f"{name}: expected shape (N, {wanted}) or (B, N, {wanted}), got {tuple(shape)}")
        if rows is None:
            rows, device = shape[-2], tensor.device
        elif shape[-2] != rows:
            raise ValueError(f"{name}: expected {rows} rows to match {first_name}, got {shape[-2]}")
        elif tensor.device != device:
            raise ValueError(f"{name}: is on {tensor.device}, but {first_name} is on {device}")
        if len(shape) == 3:
            if batch is not None and shape[0] != batch:
                raise ValueError(f"{name}: expected a batch of {batch}, got {shape[0]}")
            batch = shape[0]
        if tensor.dtype != torch.float32:
            if tensor.is_complex():
                raise TypeError(f"{name}: expected real numbers, got {tensor.dtype}")
            tensor = tensor.float()
        tensors.append(tensor.contiguous())
    first = tensors[0]
    if not (first.is_cuda or first.is_cpu or first.is_meta):
        raise ValueError(f"{first_name}: is on {device}; renderkit runs on the CPU and on CUDA")
    if (rows or 0) * (batch or 1) > MAX_ITEMS:
        raise ValueError(f"{first_name}: one call takes at most {MAX_ITEMS:,} rows, the batch included")
    if batch is None:
        return tensors
    return [tensor if tensor.ndim == 3 else tensor.expand(batch, -1, -1).contiguous() for tensor in tensors]


def side(name: str, value: Any, least: int = 1) -> int:
    """A picture's width or height."""
    try:
        pixels = operator.index(value)
    except TypeError:
        raise TypeError(f"{name}: expected a whole number, got {value!r}") from None
    if not least <= pixels <= MAX_SIDE:
        raise ValueError(f"{name}: expected {least} to {MAX_SIDE:,} pixels, got {pixels}")
    return pixels
