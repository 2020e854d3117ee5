"""Gaussian splats in memory."""

import math
import warnings
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from renderkit.io import DEFAULT_BLUR
from renderkit.io.boxes import bounds_of
from renderkit.io.picture import Floats

MAX_DEGREE = 3
Y0 = 0.5 / math.sqrt(math.pi)
"""The constant harmonic: a base colour is 0.5 + Y0 * f_dc."""
MIN_SCALE = np.finfo(np.float32).tiny
# The thickness of a 2D Gaussian, as a fraction of its narrower width.
_DISC_THICKNESS = 1e-5

Vector = tuple[float, float, float]
DEFAULT_UP: Vector = (0.0, -1.0, 0.0)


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
    """Whether they were trained with antialiasing, which dims each by as much as `blur` widens it."""
    blur: float = DEFAULT_BLUR
    """The variance of the screen-space filter, in square pixels."""
    up: Vector = DEFAULT_UP
    """The direction that is up, of unit length."""

    @classmethod
    def empty(cls, count: int, degree: int) -> "Splats":
        """With values still to be filled in."""
        shapes = [(3,), (4,), (3,), (), (3,), (coefficients(degree), 3)]
        means, quats, scales, opacities, colors, harmonics = (
            np.empty((count, *s), np.float32) for s in shapes
        )
        return cls(means, quats, scales, opacities, colors, harmonics)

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

    def bounds(self) -> list[list[float]] | None:
        return bounds_of(self.means)

    def select(self, rows: slice | NDArray[Any]) -> "Splats":
        """A slice gives views; a mask or indices give copies."""
        arrays: dict[str, Any] = {name: array[rows] for name, array in self.arrays().items()}
        return replace(self, **arrays)

    def flatten(self) -> None:
        """Makes each a disc across its first two axes, in place."""
        self.scales[:, 2] = np.maximum(_DISC_THICKNESS * self.scales[:, :2].min(1), MIN_SCALE)

    def up_to_degree(self, degree: int) -> "Splats":
        return replace(self, harmonics=np.ascontiguousarray(self.harmonics[:, : coefficients(degree)]))
