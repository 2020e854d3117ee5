"""3D Gaussian splats in memory, as NumPy arrays."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from renderkit.io import DEFAULT_BLUR
from renderkit.io.aabb import compute_aabb
from renderkit.io.images.buffer import Floats

MAX_SH_DEGREE = 3
SH_C0 = 0.5 / math.sqrt(math.pi)
"""The SH basis function of degree 0: a base colour is 0.5 + SH_C0 * f_dc."""
MIN_SCALE = np.finfo(np.float32).tiny
# The third scale given to a 2D Gaussian, as a fraction of the smaller of its two.
_DISC_THICKNESS = 1e-5

Vector = tuple[float, float, float]
DEFAULT_UP: Vector = (0.0, -1.0, 0.0)


def sh_rest_count(degree: int) -> int:
    """The number of SH coefficients in a channel, without the DC term."""
    return (degree + 1) ** 2 - 1


def sh_degree_of(rest_count: int) -> int:
    """The highest degree that this many SH coefficients in a channel complete, without the DC term."""
    return math.isqrt(rest_count + 1) - 1


def clamp_sh_degree(degree: int, path: object) -> int:
    """The SH degree to keep of a file's, with a warning if that is lower."""
    if degree > MAX_SH_DEGREE:
        warnings.warn(
            f"{path}: has spherical harmonics of degree {degree}; keeping those up to {MAX_SH_DEGREE}",
            stacklevel=2,
        )
    return min(degree, MAX_SH_DEGREE)


@dataclass(frozen=True)
class Splats:
    """3D Gaussians as contiguous, writable float32 arrays, with the activations applied.

    A file's NaNs and infinities are passed through.
    """

    means: Floats
    """`(N, 3)`."""
    quats: Floats
    """`(N, 4)`, wxyz, not normalised."""
    scales: Floats
    """`(N, 3)`, standard deviations, above 0."""
    opacities: Floats
    """`(N,)`, from 0 to 1."""
    colors: Floats
    """`(N, 3)`, the base colour from the SH DC term, not clamped."""
    harmonics: Floats
    """`(N, 0 | 3 | 8 | 15, 3)`, the SH coefficients after the DC term: `f_rest`, or gsplat's `shN`."""
    antialiased: bool = False
    """Whether they were trained with antialiasing, which lowers opacity to compensate for `blur`."""
    blur: float = DEFAULT_BLUR
    """The variance of the screen-space low-pass filter, in square pixels: gsplat's `eps2d`."""
    up: Vector = DEFAULT_UP
    """The up direction, of unit length."""

    @classmethod
    def empty(cls, count: int, degree: int) -> "Splats":
        """Uninitialised arrays for `count` splats with SH of that degree."""
        shapes = [(3,), (4,), (3,), (), (3,), (sh_rest_count(degree), 3)]
        means, quats, scales, opacities, colors, harmonics = (
            np.empty((count, *s), np.float32) for s in shapes
        )
        return cls(means, quats, scales, opacities, colors, harmonics)

    @classmethod
    def concatenate(cls, parts: Sequence["Splats"], antialiased: bool, blur: float) -> "Splats":
        """The parts in order, with their SH zero-padded to the highest degree."""
        splats, start = cls.empty(sum(part.count for part in parts), max(part.degree for part in parts)), 0
        splats.harmonics[:] = 0
        for part in parts:
            for key, array in part.arrays().items():
                splats.arrays()[key][start:][tuple(map(slice, array.shape))] = array
            start += part.count
        return replace(splats, antialiased=antialiased, blur=blur)

    @property
    def count(self) -> int:
        return len(self.means)

    @property
    def degree(self) -> int:
        return sh_degree_of(self.harmonics.shape[1])

    def arrays(self) -> dict[str, Floats]:
        return {field.name: getattr(self, field.name) for field in fields(self) if field.type is Floats}

    def finite(self) -> NDArray[np.bool_]:
        """`(N,)`, a mask of the splats that have no NaN and no infinity."""
        rows = [np.isfinite(array).all(tuple(range(1, array.ndim))) for array in self.arrays().values()]
        return np.asarray(np.all(rows, 0))

    def bounds(self) -> list[list[float]] | None:
        return compute_aabb(self.means)

    def select(self, rows: slice | NDArray[Any]) -> "Splats":
        """A subset of the splats: views for a slice, and copies for a mask or indices."""
        arrays: dict[str, Any] = {name: array[rows] for name, array in self.arrays().items()}
        return replace(self, **arrays)

    def flatten_to_discs(self) -> None:
        """Makes each a 2D Gaussian in the plane of its first two axes, in place."""
        self.scales[:, 2] = np.maximum(_DISC_THICKNESS * self.scales[:, :2].min(1), MIN_SCALE)

    def with_culled_transparent(self) -> "Splats":
        """The splats, with no opacity where a zero quaternion culls one, which most formats cannot say."""
        return replace(self, opacities=self.opacities * self.quats.any(1))

    def truncate_sh(self, degree: int) -> "Splats":
        """The splats without the SH bands above `degree`."""
        return replace(self, harmonics=np.ascontiguousarray(self.harmonics[:, : sh_rest_count(degree)]))
