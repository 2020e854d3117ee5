"""A point cloud in memory, as NumPy arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from renderkit.io.aabb import compute_aabb, in_aabb

_MIN_MAP_COORDINATE, _MAP_SAMPLES = 1e4, 1000


@dataclass(frozen=True)
class Cloud:
    """A point cloud as contiguous, writable arrays. A file's NaNs and infinities are passed through."""

    positions: NDArray[np.float64]
    """`(N, 3)`, in the file's own coordinates. Subtract an origin before going to float32."""
    colors: NDArray[np.float32] | None = None
    """`(N, 3)`, from 0 to 1, with no gamma applied."""
    normals: NDArray[np.float32] | None = None
    """`(N, 3)`, not normalised; `None` also if the file's are all zero."""
    radii: NDArray[np.float32] | None = None
    """`(N,)`."""
    up: str = "y"
    """The up axis that the file's comments or column names give, or else its format's convention."""
    ignored_columns: tuple[str, ...] = ()
    """The names of the file's other columns."""
    ignored_elements: Mapping[str, int] = field(default_factory=dict)
    """The count of each other kind of element in the file, such as a mesh's faces."""

    @property
    def count(self) -> int:
        return len(self.positions)

    def arrays(self) -> dict[str, NDArray[Any]]:
        """The arrays that are present, by name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    def finite(self) -> NDArray[np.bool_]:
        """`(N,)`, a mask of the points that have a finite position."""
        return np.asarray(np.isfinite(self.positions).all(1))

    def looks_georeferenced(self) -> bool:
        """Whether x and y are far from zero, as eastings and northings are, and z is a height on Earth."""
        samples = self.positions[:: self.count // _MAP_SAMPLES + 1]
        x, y, z = np.abs(samples[np.isfinite(samples).all(1)]).T
        return bool(((np.minimum(x, y) > _MIN_MAP_COORDINATE) & (z < _MIN_MAP_COORDINATE)).sum() > len(z) / 2)

    def compact_positions(self) -> NDArray[np.floating]:
        """The positions in float32 if that is lossless, and else in float64."""
        with np.errstate(over="ignore"):
            single = self.positions.astype(np.float32)
        return single if np.array_equal(single, self.positions, equal_nan=True) else self.positions

    def in_box(self, lowest: Sequence[float], highest: Sequence[float]) -> NDArray[np.bool_]:
        """`(N,)`, a mask of the points in or on an axis-aligned box."""
        return in_aabb(self.compact_positions(), lowest, highest)

    def bounds(self) -> list[list[float]] | None:
        return compute_aabb(self.positions)

    def select(self, rows: slice | NDArray[Any]) -> "Cloud":
        arrays: dict[str, Any] = {name: array[rows] for name, array in self.arrays().items()}
        return replace(self, **arrays)
