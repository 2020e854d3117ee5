"""PyTorch3D's rules for batches: a value is a number, a list or a tensor, and a batch of one broadcasts."""

from typing import Any

import torch
from torch import Tensor

Device = str | torch.device


def as_batch(name: str, value: Any, shape: tuple[int, ...], device: Device) -> Tensor:
    """Converts a value to a float32 batch `(N, *shape)`. It may lack the batch axis, or be one number."""
    tensor = _stacked(value, device)
    if tensor.ndim and tensor.shape[1:] == shape:
        return tensor
    if not shape and tensor.shape[1:] == (1,):
        return tensor[:, 0]
    if tensor.ndim == 0 or tensor.shape == shape:
        return tensor.expand(1, *shape)
    axes = ", ".join(map(str, ("N", *shape)))
    raise ValueError(f"{name}: expected shape ({axes}), got {tuple(tensor.shape)}")


def as_pairs(name: str, value: Any, device: Device) -> Tensor:
    """Converts `(N, 2)`, or `(N, 1)`, `(N,)` or one number for both axes, to `(N, 2)`."""
    tensor = _stacked(value, device)
    if tensor.ndim < 2 or tensor.shape[1:] == (1,):
        return tensor.reshape(-1, 1).expand(-1, 2)
    return as_batch(name, tensor, (2,), device)


def batch_size(**batches: Tensor) -> int:
    """The size to which the batches broadcast."""
    sizes = {batch.shape[0] for batch in batches.values()} - {1}
    if len(sizes) > 1:
        found = ", ".join(f"{len(batch)} for {name}" for name, batch in batches.items() if len(batch) != 1)
        raise ValueError(f"expected batches of one size or of 1, got {found}")
    return sizes.pop() if sizes else 1


def broadcast_batches(**batches: Tensor) -> list[Tensor]:
    size = batch_size(**batches)
    return [
        batch if batch.shape[0] == size else batch.expand(size, *batch.shape[1:])
        for batch in batches.values()
    ]


def batch_indices(index: Any, size: int) -> list[int]:
    """The items that an int, a slice, a list, or a tensor of indices or of booleans selects from a batch."""
    if isinstance(index, slice):
        return list(range(size)[index])
    indices = torch.arange(size)[index.cpu() if isinstance(index, Tensor) else index]
    return indices.flatten().tolist()


def _is_list_with_tensors(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(
        isinstance(item, Tensor) or _is_list_with_tensors(item) for item in value
    )


def _stacked(value: Any, device: Device) -> Tensor:
    """`torch.as_tensor`, which keeps the gradients of the tensors in a list."""
    if isinstance(value, Tensor):
        return value.to(device, torch.float32)
    if _is_list_with_tensors(value):
        return torch.stack([_stacked(item, device) for item in value])
    return torch.as_tensor(value, dtype=torch.float32, device=device)
