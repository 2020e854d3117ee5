"""Checks on an op's arguments, made before any kernel runs and worded with the argument's name."""

import contextlib
import math
import operator
from typing import Any

import torch
from torch import Tensor

from renderkit.errors import InputError
from renderkit.ops.native import kernels

# Pixel coordinates stay exact in float32 well past this.
MAX_SIDE = 2**20
# Items and rows are counted in 32 bits.
MAX_ITEMS = 2**31 - 2**16

_TILE_WIDTH: int = kernels.tile_width
_TILE_HEIGHT: int = kernels.tile_height
_MOST_TILES: int = kernels.most_tiles
_MOST_SORTED: int = kernels.most_pairs

# An axis has a fixed size, or a name. N counts the items, and may be 0. B is the batch.
Axes = tuple[int | str, ...]


class Arguments:
    """Takes an op's tensors one by one, and holds each to the device and the named sizes of those before."""

    def __init__(self, *, batch: bool = True) -> None:
        """With `batch`, any tensor may have the axis B before its own."""
        self.sizes: dict[int | str, int] = {}
        self.taken: list[Tensor] = []
        self._batch = batch

    def take(self, name: str, tensor: Any, axes: Axes, *, move: bool = False) -> Tensor:
        """Returns it as contiguous float32. With `move`, it may be on any device, or be a list."""
        if not isinstance(tensor, Tensor):
            tensor = _as_tensor(name, tensor, move)
        if tensor.shape != tuple(map(self.sizes.get, axes, axes)):
            self._check_shape(name, tensor.shape, axes)
        if not self.taken:
            self._first, self._device = name, tensor.device
            if not (tensor.is_cuda or tensor.is_cpu or tensor.is_meta):
                raise ValueError(f"{name}: is on {tensor.device}; renderkit runs on the CPU and on CUDA")
        elif tensor.device != self._device:
            if not move:
                raise ValueError(f"{name}: is on {tensor.device}, but {self._first} is on {self._device}")
            tensor = tensor.to(self._device)
        if tensor.dtype != torch.float32:
            if tensor.is_complex():
                raise TypeError(f"{name}: expected real numbers, got {tensor.dtype}")
            tensor = tensor.float()
        self.taken.append(tensor.contiguous())
        return self.taken[-1]

    def batched(self, tensor: Any, axes: int) -> Any:
        """A tensor with that many axes of its own, or None, repeated along the batch if there is one."""
        if tensor is None or "B" not in self.sizes or tensor.ndim > axes:
            return tensor
        return tensor.expand(self.sizes["B"], *tensor.shape).contiguous()

    def _check_shape(self, name: str, shape: torch.Size, axes: Axes) -> None:
        """Learns the sizes that are new."""
        full = ("B", *axes) if self._batch and len(shape) > len(axes) else axes
        sizes = self.sizes.copy()
        wrong = [
            (axis, size)
            for axis, size in zip(full, shape, strict=False)
            if size != (sizes.setdefault(axis, size) if isinstance(axis, str) else axis)
        ]
        if len(shape) != len(full) or sizes.get("C") == 0 or any(axis not in ("N", "B") for axis, _ in wrong):
            own = ", ".join(str(axis if axis == "N" else self.sizes.get(axis, axis)) for axis in axes)
            shapes = f"({own}{',' * (len(axes) == 1)})" + f" or (B, {own})" * self._batch
            raise ValueError(f"{name}: expected shape {shapes}, got {tuple(shape)}")
        for axis, size in wrong:
            what = (
                f"a batch of {sizes[axis]}" if axis == "B" else f"{sizes[axis]} rows to match {self._first}"
            )
            reading = "" if full is axes else f", reading {tuple(shape)} as ({', '.join(map(str, full))})"
            hint = "; drop its last axis" if reading and shape[-1] == 1 else ""
            raise ValueError(f"{name}: expected {what}, got {size}{reading}{hint}")
        self.sizes = sizes


def _as_tensor(name: str, value: Any, allowed: bool) -> Tensor:
    if allowed:
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            return torch.tensor(value, dtype=torch.float32)
    raise TypeError(f"{name}: expected a torch.Tensor, got {type(value).__name__}")


def item_arrays(**arrays: tuple[Tensor, int | None]) -> list[Tensor]:
    """Takes `name=(tensor, columns)` for arrays of shape `([B,] N, columns)`; None allows any columns.

    Returns them as contiguous float32, with the batch axis on all if any had it.
    """
    arguments = Arguments()
    for name, (tensor, columns) in arrays.items():
        arguments.take(name, tensor, ("N", columns or "C"))
    if arguments.sizes["N"] * arguments.sizes.get("B", 1) > MAX_ITEMS:
        raise ValueError(
            f"{next(iter(arrays))}: one call takes at most {MAX_ITEMS:,} rows, the batch included"
        )
    return [arguments.batched(tensor, 2) for tensor in arguments.taken]


def check_tiles(pictures: int, count: int, width: int, height: int) -> None:
    """The limits of csrc/core/tiles.h that are known before anything is drawn."""
    if pictures * count > _MOST_SORTED:
        raise InputError(
            f"one call takes at most {_MOST_SORTED:,} items times cameras, got {pictures * count:,}"
        )
    if pictures * -(-width // _TILE_WIDTH) * -(-height // _TILE_HEIGHT) > _MOST_TILES:
        raise InputError(
            f"one call draws at most {_MOST_TILES:,} tiles of {_TILE_WIDTH}x{_TILE_HEIGHT} pixels, "
            f"and {pictures} picture(s) of {width}x{height} have more"
        )


def number(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> float:
    try:
        real = float(value)
    except (TypeError, ValueError):
        raise TypeError(f"{name}: expected a number, got {value!r}") from None
    if not least <= real <= most:
        wanted = f" from {least:g} to {most:g}" if most < math.inf else f" of at least {least:g}"
        raise ValueError(f"{name}: expected a number{wanted * (least > -math.inf)}, got {real}")
    return real


def whole(name: str, value: Any, least: int, most: int, unit: str = "") -> int:
    try:
        count = value if type(value) is int else operator.index(value)  # index() pins a traced size
    except TypeError:
        raise TypeError(f"{name}: expected a whole number, got {value!r}") from None
    if not least <= count <= most:
        raise ValueError(f"{name}: expected {least} to {most:,}{unit}, got {count}")
    return count


def side(name: str, value: Any, least: int = 1) -> int:
    """A picture's width or height."""
    return whole(name, value, least, MAX_SIDE, " pixels")
