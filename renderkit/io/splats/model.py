"""Gaussian splats in memory."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from renderkit.io.boxes import bounds_of, in_box
from renderkit.io.picture import Floats

MAX_DEGREE = 3
Y0 = 0.5 / math.sqrt(math.pi)
"""The constant harmonic: a base colour is 0.5 + Y0 * f_dc."""
MIN_SCALE = np.finfo(np.float32).tiny


def coefficients(degree: int) -> int:
    """How many harmonics a channel has above its base colour."""
    return (degree + 1) ** 2 - 1


def kept_degree(degree: int, path: Path) -> int:
    if degree > MAX_DEGREE:
        warnings.warn(
            f"{path}: has harmonics of degree {degree}; keeping those up to {MAX_DEGREE}", stacklevel=2
        )
    return min(degree, MAX_DEGREE)


@dataclass(frozen=True)
class Splats:
    """Contiguous, writable float32 arrays in plain units. A file's NaNs and infinities are passed on."""

    means: Floats
    """`(N, 3)`."""
    quats: Floats
    """`(N, 4)`, wxyz, of any length."""
    scales: Floats
    """`(N, 3)`, standard deviations, above 0."""
    opacities: Floats
    """`(N,)`, from 0 to 1."""
    colors: Floats
    """`(N, 3)`, the base colour, not clamped."""
    harmonics: Floats
    """`(N, 0 | 3 | 8 | 15, 3)`, the coefficients above the base."""
    antialiased: bool = False
    """Whether the file says that they were trained with antialiasing. Only SPZ can."""

    @classmethod
    def empty(cls, count: int, degree: int, antialiased: bool = False) -> "Splats":
        """With values still to be filled in."""
        shapes = [(3,), (4,), (3,), (), (3,), (coefficients(degree), 3)]
        means, quats, scales, opacities, colors, harmonics = (
            np.empty((count, *s), np.float32) for s in shapes
        )
        return cls(means, quats, scales, opacities, colors, harmonics, antialiased)

    @property
    def count(self) -> int:
        return len(self.means)

    @property
    def degree(self) -> int:
        return math.isqrt(self.harmonics.shape[1] + 1) - 1

    def arrays(self) -> dict[str, Floats]:
        return {field.name: getattr(self, field.name) for field in fields(self) if field.type is Floats}

    def finite(self) -> NDArray[np.bool_]:
        """`(N,)`: which splats have no NaN and no infinity."""
        rows = [np.isfinite(array).all(tuple(range(1, array.ndim))) for array in self.arrays().values()]
        return np.asarray(np.all(rows, 0))

    def within(self, lowest: Sequence[float], highest: Sequence[float]) -> NDArray[np.bool_]:
        return in_box(self.means, lowest, highest)

    def bounds(self) -> list[list[float]] | None:
        return bounds_of(self.means)

    def select(self, rows: slice | NDArray[Any]) -> "Splats":
        """A slice gives views; a mask or indices give copies."""
        arrays: dict[str, Any] = {name: array[rows] for name, array in self.arrays().items()}
        return replace(self, **arrays)

    def up_to_degree(self, degree: int) -> "Splats":
        return replace(self, harmonics=np.ascontiguousarray(self.harmonics[:, : coefficients(degree)]))
