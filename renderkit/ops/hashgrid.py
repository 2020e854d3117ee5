"""The multi-resolution hash encoding (Müller et al., 2022), in StyleNeRF's conventions."""

import math
import operator
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor

from renderkit.errors import InputError, suggestion
from renderkit.ops.checks import MAX_COUNT, TensorChecker, check_float
from renderkit.ops.hashgrid_autograd import interpolate

MODES = ("fast_hash", "grid_hash")
# Cells are counted in 32 bits.
MAX_RESOLUTION = 2**30
_NAMES = "table", "growth", "base_resolution"


def hashgrid(
    x: Tensor,
    table: Tensor,
    offsets: Tensor | Sequence[int],
    growth: float = 2.0,
    base_resolution: float = 16,
    mode: str = "fast_hash",
) -> Tensor:
    """Interpolates features at each point, on each of L grids of rising resolution.

    Level l has the scale `s = base_resolution * growth ** l - 1`, and a point lies at `x * s + 0.5` on it.
    Below 0 the first cell is extrapolated, and above 1 the grid goes on. A point that is not finite gets
    zeros, and no gradient.

    Gradients reach the points and the table, and only those two are saved for the backward pass. On CUDA the
    last bits of the table's vary from run to run, but not under `torch.use_deterministic_algorithms(True)`.
    With `create_graph=True` both gradients are differentiable in turn, as an eikonal loss needs.

    Args:
        x: `([B,] N, D)`, from 0 to 1, with D being 2 or 3. For a table without the batch axis, any
            `(..., D)`.
        table: `([B,] rows, C)`, with the levels one after another. float16 and bfloat16 are read in
            place, and give the result of `table.float()`.
        offsets: the L + 1 rows at which the levels begin and the last one ends. Reading them from a tensor on
            a GPU waits for it.
        mode: `fast_hash` indexes a level directly if its vertices fit in its rows, and hashes them if not.
            `grid_hash` repeats a tile whose side is the cube root of the rows.

    Returns:
        `(..., L * C)`, float32, with channel c of level l at `l * C + c`.
    """
    return encode(x, table, offsets, growth, base_resolution, mode, _NAMES)


def encode(
    x: Any, table: Any, offsets: Any, growth: float, base_resolution: float, mode: str, names: Sequence[str]
) -> Tensor:
    """Validates and runs `hashgrid`. `names` are the caller's for table, growth and base_resolution."""
    if mode not in MODES:
        raise ValueError(f"mode: unknown mode {mode!r}{suggestion(str(mode), MODES)}")
    checker = TensorChecker()
    table = checker.check(names[0], table, ("rows", "C"), half=True)
    if isinstance(x, Tensor) and (x.ndim == 0 or x.shape[-1] not in (2, 3)):
        raise ValueError(f"x: expected points of shape (..., 2) or (..., 3), got {tuple(x.shape)}")
    if table.ndim == 3:
        x = checker.expand_batch(checker.check("x", x, ("N", "D")), 2)
    else:
        x = checker.check("x", x, tuple(f"axis {k}" for k in range(getattr(x, "ndim", 0))))
    starts = _level_starts(offsets, table.shape[-2], names[0])
    levels = len(starts) - 1
    growth, base_resolution = (
        check_float(names[1], growth, 1, MAX_RESOLUTION),
        check_float(names[2], base_resolution, 1, MAX_RESOLUTION),
    )
    if math.log2(base_resolution) + (levels - 1) * math.log2(growth) > math.log2(MAX_RESOLUTION):
        raise ValueError(
            f"{names[1]}: {growth:g} takes the last of {levels} levels "
            f"past a resolution of {MAX_RESOLUTION:,}"
        )
    if x.numel() // x.shape[-1] > MAX_COUNT:
        raise InputError(f"x: one call takes at most {MAX_COUNT:,} points, the batch included")
    return interpolate(x, table, (starts, growth, base_resolution, str(mode) == "grid_hash"))


def _level_starts(offsets: Any, rows: int, table_name: str) -> list[int]:
    try:
        starts = [*map(operator.index, offsets.tolist() if hasattr(offsets, "tolist") else offsets)]
    except TypeError:
        raise TypeError("offsets: expected a list or a tensor of whole numbers, with one axis") from None
    if len(starts) < 2 or starts[0] < 0 or any(low >= high for low, high in pairwise(starts)):
        raise ValueError(f"offsets: expected two or more rows that rise, from 0 on, got {starts}")
    if starts[-1] != rows:
        raise ValueError(f"offsets: end at {starts[-1]}, but {table_name} has {rows} rows")
    if rows > MAX_COUNT:
        raise InputError(f"{table_name}: has at most {MAX_COUNT:,} rows")
    return starts
