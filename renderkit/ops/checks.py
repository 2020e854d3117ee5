"""Validation of an op's arguments before any kernel runs. Each error names the argument."""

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
# Primitives and rows are indexed in 32 bits.
MAX_COUNT = 2**31 - 2**16

# The kernels read tables and SH of these types in place.
HALF_DTYPES = (torch.float16, torch.bfloat16)

_TILE_WIDTH: int = kernels.tile_width
_TILE_HEIGHT: int = kernels.tile_height
_MAX_TILES: int = kernels.max_tiles
_MAX_SORT_KEYS: int = kernels.max_isects

# An axis has a fixed size, or a name. N counts the primitives, and may be 0. B is the batch.
Axes = tuple[int | str, ...]


class TensorChecker:
    """Validates an op's tensors in turn, against the device and the named axis sizes of the earlier ones."""

    def __init__(self, *, batch: bool = True) -> None:
        """`batch` lets any tensor have a leading batch axis B."""
        self.sizes: dict[int | str, int] = {}
        self.tensors: list[Tensor] = []
        self._batch = batch

    def check(self, name: str, tensor: Any, axes: Axes, *, move: bool = False, half: bool = False) -> Tensor:
        """Returns the tensor as contiguous float32.

        `move` lets it be on any device, or be a list. `half` leaves float16 and bfloat16 as they are.
        """
        if not isinstance(tensor, Tensor):
            tensor = as_tensor(name, tensor, move)
        if tensor.shape != tuple(map(self.sizes.get, axes, axes)):
            self._check_shape(name, tensor.shape, axes)
        if not self.tensors:
            self._first, self._device = name, tensor.device
            if not (tensor.is_cuda or tensor.is_cpu or tensor.is_meta):
                raise ValueError(f"{name}: is on {tensor.device}; renderkit runs on the CPU and on CUDA")
        elif tensor.device != self._device:
            if not move:
                raise ValueError(f"{name}: is on {tensor.device}, but {self._first} is on {self._device}")
            tensor = tensor.to(self._device)
        if tensor.dtype != torch.float32 and not (half and tensor.dtype in HALF_DTYPES):
            if tensor.is_complex():
                raise TypeError(f"{name}: expected real numbers, got {tensor.dtype}")
            tensor = tensor.float()
        self.tensors.append(tensor.contiguous())
        return self.tensors[-1]

    def expand_batch(self, tensor: Any, unbatched_ndim: int) -> Any:
        """Repeats an unbatched tensor along the batch axis, if the call has one. None passes through."""
        if tensor is None or "B" not in self.sizes or tensor.ndim > unbatched_ndim:
            return tensor
        return tensor.expand(self.sizes["B"], *tensor.shape).contiguous()

    def _check_shape(self, name: str, shape: torch.Size, axes: Axes) -> None:
        """Raises if the shape does not match `axes`, and records the named sizes that are new."""
        full = ("B", *axes) if self._batch and len(shape) > len(axes) else axes
        sizes = self.sizes.copy()
        mismatches = [
            (axis, size)
            for axis, size in zip(full, shape, strict=False)
            if size != (sizes.setdefault(axis, size) if isinstance(axis, str) else axis)
        ]
        if (
            len(shape) != len(full)
            or sizes.get("C") == 0
            or any(axis not in ("N", "B") for axis, _ in mismatches)
        ):
            unbatched = ", ".join(str(axis if axis == "N" else self.sizes.get(axis, axis)) for axis in axes)
            shapes = f"({unbatched}{',' * (len(axes) == 1)})" + f" or (B, {unbatched})" * self._batch
            raise ValueError(f"{name}: expected shape {shapes}, got {tuple(shape)}")
        for axis, size in mismatches:
            what = (
                f"a batch of {sizes[axis]}" if axis == "B" else f"{sizes[axis]} rows to match {self._first}"
            )
            reading = "" if full is axes else f", reading {tuple(shape)} as ({', '.join(map(str, full))})"
            hint = "; drop its last axis" if reading and shape[-1] == 1 else ""
            raise ValueError(f"{name}: expected {what}, got {size}{reading}{hint}")
        self.sizes = sizes


def as_tensor(name: str, value: Any, allowed: bool) -> Tensor:
    """Converts a list or an array to float32, if that is `allowed`."""
    if allowed:
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            return torch.tensor(value, dtype=torch.float32)
    raise TypeError(f"{name}: expected a torch.Tensor, got {type(value).__name__}")


def check_primitive_arrays(**arrays: tuple[Tensor, int | None]) -> list[Tensor]:
    """Validates `name=(tensor, columns)` arrays of shape `([B,] N, columns)`; None allows any columns.

    Returns them as contiguous float32, with the batch axis on all if any had it.
    """
    checker = TensorChecker()
    for name, (tensor, columns) in arrays.items():
        checker.check(name, tensor, ("N", columns or "C"))
    if checker.sizes["N"] * checker.sizes.get("B", 1) > MAX_COUNT:
        raise ValueError(
            f"{next(iter(arrays))}: one call takes at most {MAX_COUNT:,} rows, the batch included"
        )
    return [checker.expand_batch(tensor, 2) for tensor in checker.tensors]


def check_tile_limits(n_images: int, count: int, width: int, height: int) -> None:
    """Checks the limits of csrc/core/tile_binning.h that are known before anything is rendered."""
    if n_images * count > _MAX_SORT_KEYS:
        raise InputError(
            f"one call takes at most {_MAX_SORT_KEYS:,} primitives times cameras, got {n_images * count:,}"
        )
    if n_images * -(-width // _TILE_WIDTH) * -(-height // _TILE_HEIGHT) > _MAX_TILES:
        raise InputError(
            f"one call renders at most {_MAX_TILES:,} tiles of {_TILE_WIDTH}x{_TILE_HEIGHT} pixels, "
            f"and {n_images} image(s) of {width}x{height} have more"
        )


def check_float(name: str, value: Any, minimum: float = -math.inf, maximum: float = math.inf) -> float:
    """Returns the value as a float from `minimum` to `maximum`, both included. NaN is an error."""
    try:
        real = float(value)
    except (TypeError, ValueError):
        raise TypeError(f"{name}: expected a number, got {value!r}") from None
    if not minimum <= real <= maximum:
        bounds = f" from {minimum:g} to {maximum:g}" if maximum < math.inf else f" of at least {minimum:g}"
        raise ValueError(f"{name}: expected a number{bounds * (minimum > -math.inf)}, got {real}")
    return real


def check_int(name: str, value: Any, minimum: int, maximum: int, unit: str = "") -> int:
    """Returns the value as an int from `minimum` to `maximum`, both included."""
    try:
        count = value if type(value) is int else operator.index(value)  # index() pins a traced size
    except TypeError:
        raise TypeError(f"{name}: expected a whole number, got {value!r}") from None
    if not minimum <= count <= maximum:
        raise ValueError(f"{name}: expected {minimum} to {maximum:,}{unit}, got {count}")
    return count


def check_image_side(name: str, value: Any, minimum: int = 1) -> int:
    """Validates an image's width or height."""
    return check_int(name, value, minimum, MAX_SIDE, " pixels")
