"""A sparse truncated signed distance field: allocation, fusion (csrc/tsdf) and marching cubes."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from renderkit.extras import import_optional
from renderkit.geometry.sim3 import Float64Array
from renderkit.io.meshes import Mesh
from renderkit.ops.native import kernels, to_dlpack
from renderkit.reconstruct.mesh.depth_maps import DepthMap

BRICK_CELLS: int = kernels.tsdf.brick_cells
_SIDE = BRICK_CELLS + 1
# Three coordinates in half voxels, of this many bits with their sign, make one int64 key.
_KEY_BITS = 21
MAX_COORDINATE = 2 ** (_KEY_BITS - 2) - 2 * BRICK_CELLS
"""The furthest that a voxel may be from the origin, in voxels."""

# A voxel has two sides if each has this fraction of its weight. Their sheet is then this many voxels thick,
# if that moves neither side by more than this many truncations.
_MIN_SIDE_WEIGHT, _MIN_THICKNESS, _MAX_THICKENING = 0.1, 2.0, 0.35
# What a view that sees past a voxel says of its distance, in truncations. At 1, those that look along a sheet
# or past an edge would outvote those that face it.
_FREE_DISTANCE = 0.2

# Marching cubes takes this many bricks at a time, stacked along x. Its float32 vertices then resolve 2e-4 of
# a voxel, and no distance is left so near zero that its vertex would round onto a corner.
_BRICKS_PER_CALL, _MIN_DISTANCE = 128, 2e-3


def find_bricks(points: Iterable[Tensor], box: Float64Array, voxel_size: float, limit: int) -> Tensor | None:
    """`(N, 3)` in int32: the bricks within two voxels of any point in the box; None if over `limit`."""
    cells: Tensor | None = None
    for part in points:
        low, high = part.new_tensor(box)
        part = part[((low <= part) & (part <= high)).all(1)]
        # Cells of half a brick, whose centres are on the bricks' faces and middles.
        keys = _pack((part / (voxel_size * BRICK_CELLS / 2)).round().long()).unique_consecutive()
        cells = (keys if cells is None else torch.cat([cells, keys])).unique()
        if len(cells) > 2**3 * limit:
            return None
    assert cells is not None
    corners = cells.new_tensor([*itertools.product((-1, 0), repeat=3)])
    bricks = _unpack(_pack((_unpack(cells)[:, None] + corners) >> 1).unique())
    return bricks.int() if len(bricks) <= limit else None


@dataclass(frozen=True)
class TSDF:
    """The field in some bricks, whose layout csrc/tsdf/tsdf.h describes."""

    bricks: Tensor
    voxels: Tensor
    """`(N, 9, 9, 9, 6)`: a `Voxel` of that file."""
    voxel_size: float
    truncation: float

    @classmethod
    def empty(cls, bricks: Tensor, voxel_size: float, truncation: float) -> "TSDF":
        voxels = torch.zeros(
            len(bricks),
            _SIDE,
            _SIDE,
            _SIDE,
            kernels.tsdf.voxel_floats,
            dtype=torch.float32,
            device=bricks.device,
        )
        return cls(bricks, voxels, voxel_size, truncation)

    def integrate(self, depth_map: DepthMap) -> None:
        depth_map.native(self.truncation).integrate(
            to_dlpack(self.bricks), self.voxel_size, to_dlpack(self.voxels)
        )

    def extract(self, min_weight: float, progress: Callable[[float], None]) -> Mesh:
        """The zero level set, in the cells whose corners all have `min_weight`."""
        parts = []
        for first in range(0, len(self.bricks), _BRICKS_PER_CALL):
            progress(first / len(self.bricks))
            rows = slice(first, first + _BRICKS_PER_CALL)
            distances, weights = self._resolve(self.voxels[rows])
            arrays = self.bricks[rows], distances, weights >= min_weight
            parts.append(_march(*(array.cpu().numpy() for array in arrays)))
        starts = np.cumsum([0, *(len(part.vertices) for part in parts)])
        vertices = np.concatenate([np.zeros((0, 3)), *(part.vertices for part in parts)])
        faces = np.concatenate(
            [np.zeros((0, 3), int), *(part.faces + start for part, start in zip(parts, starts, strict=False))]
        )
        # Two bricks share the vertices on their common face. Each lies on its own edge of the grid.
        edges = torch.from_numpy((np.floor(vertices) + np.ceil(vertices)).astype(np.int64))
        _, rows_kept, inverse = np.unique(_pack(edges).numpy(), return_index=True, return_inverse=True)
        return Mesh(vertices[rows_kept] * self.voxel_size, inverse[faces])

    def _resolve(self, voxels: Tensor) -> tuple[Tensor, Tensor]:
        """The voxels' distances, in truncations, and their weights.

        With two sides, the solid is what lies behind both, made thick enough for marching cubes to find.
        """
        first_sum, second_sum, first_weight, second_weight, free_weight, _ = voxels.unbind(-1)
        near_weight, voxel = first_weight + second_weight, self.voxel_size / self.truncation
        first, second = first_sum / first_weight, second_sum / second_weight
        thickening = ((first + second + _MIN_THICKNESS * voxel) / 2).clamp(0, _MAX_THICKENING)
        is_two_sided = first_weight.minimum(second_weight) > _MIN_SIDE_WEIGHT * near_weight
        sums = torch.where(
            is_two_sided, (first.maximum(second) - thickening) * near_weight, first_sum + second_sum
        )
        weights = near_weight + free_weight
        return ((sums + _FREE_DISTANCE * free_weight) / weights).nan_to_num(1), weights


def _march(bricks: NDArray[np.int32], distances: NDArray[np.float32], is_known: NDArray[np.bool_]) -> Mesh:
    """Marching cubes on some bricks. The vertices are in voxels from the origin."""
    distances = np.copysign(np.abs(distances).clip(min=_MIN_DISTANCE), distances)
    is_crossed = _all_corners(is_known) & ~_all_corners(distances > 0) & ~_all_corners(distances < 0)
    if not is_crossed.any():
        return Mesh(np.zeros((0, 3)), np.zeros((0, 3), np.int64))
    # scikit-image's mask stands for the cell that ends at a voxel, so no cell spans two bricks.
    mask = np.pad(is_crossed, ((0, 0), (1, 0), (1, 0), (1, 0)))
    measure = import_optional("skimage.measure", "a mesh")
    stacked, faces, *_ = measure.marching_cubes(
        distances.reshape(-1, _SIDE, _SIDE), 0, mask=mask.reshape(-1, _SIDE, _SIDE)
    )
    rows, vertices = (stacked[:, 0] // _SIDE).astype(int), stacked.astype(np.float64)
    vertices[:, 0] -= rows * _SIDE
    return Mesh(vertices + bricks[rows] * BRICK_CELLS, faces.astype(np.int64))


def _all_corners(voxels: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """For each cell of each brick, whether all its eight corners are true."""
    voxels = voxels[:, 1:] & voxels[:, :-1]
    voxels = voxels[:, :, 1:] & voxels[:, :, :-1]
    return voxels[..., 1:] & voxels[..., :-1]


def _pack(coordinates: Tensor) -> Tensor:
    x, y, z = (coordinates + 2 ** (_KEY_BITS - 1)).unbind(-1)
    keys: Tensor = x << 2 * _KEY_BITS | y << _KEY_BITS | z
    return keys


def _unpack(keys: Tensor) -> Tensor:
    fields = torch.stack([keys >> 2 * _KEY_BITS, keys >> _KEY_BITS, keys], -1)
    return (fields & (1 << _KEY_BITS) - 1) - (1 << _KEY_BITS - 1)
