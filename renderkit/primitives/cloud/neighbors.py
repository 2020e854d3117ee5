"""Point spacing and normal estimation from k-nearest neighbours. All of it runs on the CPU."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from renderkit import ops
from renderkit.primitives.cloud.pca import covariances, pca_normal, sphericity

# A disc that reaches this many neighbours overlaps enough others to close a surface.
_K_SPACING = 8
# The neighbours through which PCA fits a plane.
_K_PCA = 12
# A point's spacing is at most this multiple of its neighbours' median, so that an outlier is no larger.
_MAX_LOCAL_RATIO = 1.25
# It is also at most these multiples of the whole cloud's median: on a surface, and in a volumetric scatter,
# where there is no surface to close.
_MAX_SURFACE_RATIO, _MAX_SCATTER_RATIO = 2.5, 0.75
# The sphericity up to which a neighbourhood is a surface, and that from which it is a scatter.
_SURFACE_SPHERICITY, _SCATTER_SPHERICITY = 0.03, 0.2
# A wall far from a scanner is sparse, and yet no outlier. Where every neighbourhood has under this
# sphericity, the spacing may be this larger multiple of the cloud's median.
_PLANE_SPHERICITY, _MAX_PLANE_RATIO = 0.003, 16.0
# The min and max spacing, in units of the radius that holds 90% of the cloud, are interpolated between these
# counts: a few points outline no surface, and show best as dots of much the same size.
_COUNTS, _MIN_SPACINGS, _MAX_SPACINGS = (100, 400), (0.025, 0.0), (0.05, 0.14)
# The spacing of a cloud whose points all coincide, so that it has no scale.
_DEFAULT_SPACING = 1.0
_MAX_SAMPLES = 65_536
# The rows processed at a time, to stay in the cache.
_CHUNK = 4096
# Multipliers that hash a position's bits: odd, with bits that look random.
_HASH = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9], np.uint64)


def subsample(rows: Tensor) -> Tensor:
    """A strided subsample, with enough rows for a median or a percentile."""
    return rows[:: len(rows) // _MAX_SAMPLES + 1]


class Neighbors:
    """The k-NN graph of a cloud, with duplicate points merged. The search runs once, on first use."""

    def __init__(self, positions: Tensor) -> None:
        self.positions = positions

    @cached_property
    def _unique(self) -> tuple[Tensor, Tensor]:
        """The unique positions, and each point's index into them."""
        rows = self.positions.numpy() + np.float32(0)  # -0 becomes 0
        order = np.argsort(rows.view(np.uint32).astype(np.uint64) @ _HASH)
        ordered = rows[order]
        first = np.ones(len(rows), bool)
        first[1:] = (ordered[1:] != ordered[:-1]).any(1)
        if first.all():
            return self.positions, torch.arange(len(rows))
        inverse = np.empty(len(rows), np.int64)
        inverse[order] = first.cumsum() - 1
        return torch.from_numpy(ordered[first]), torch.from_numpy(inverse)

    @cached_property
    def _knn(self) -> tuple[Tensor, Tensor]:
        """The neighbours' indices and distances for each unique position, beginning with itself."""
        unique, _ = self._unique
        index, distance = ops.knn(unique, unique, min(_K_PCA + 1, len(unique)))
        return index, distance

    @cached_property
    def _pca(self) -> Tensor:
        """`(U, 4)`: the normal and then the sphericity of each unique position's neighbourhood."""
        unique, chunks = self._unique[0].contiguous().numpy(), []
        for rows in self._knn[0].split(_CHUNK):
            matrices = covariances(unique.take(rows.T.numpy(), 0))
            chunks.append(np.vstack([pca_normal(matrices), sphericity(matrices)], dtype=np.float32).T)
        return torch.from_numpy(np.concatenate(chunks))

    def spacings(self) -> Tensor:
        """`(N,)`: the radius at which soft discs close the surface."""
        unique, inverse = self._unique
        if len(unique) < 2:
            return torch.full((len(inverse),), _DEFAULT_SPACING)
        index, distance = (values[:, : _K_SPACING + 1] for values in self._knn)
        kth_distance = distance[:, -1].contiguous()
        local = _neighborhood_median(self._pca[:, 3], index)
        scatter = ((local - _SURFACE_SPHERICITY) / (_SCATTER_SPHERICITY - _SURFACE_SPHERICITY)).clamp(0, 1)
        ratios = _MAX_SURFACE_RATIO * (_MAX_SCATTER_RATIO / _MAX_SURFACE_RATIO) ** scatter
        on_plane = torch.from_numpy((self._pca[:, 3] < _PLANE_SPHERICITY).numpy().take(index.numpy()).all(1))
        global_cap = subsample(kth_distance).median() * torch.where(on_plane, _MAX_PLANE_RATIO, ratios)
        local_cap = _MAX_LOCAL_RATIO * _neighborhood_median(kth_distance, index)
        spacings = kth_distance.minimum(local_cap).minimum(global_cap)
        sample = subsample(unique).double()
        from_center = (sample - sample.quantile(0.5, dim=0)).norm(dim=1)
        radius = from_center.quantile(0.9, interpolation="lower").item()
        low = radius * float(np.interp(len(unique), _COUNTS, _MIN_SPACINGS))
        high = radius * float(np.interp(len(unique), _COUNTS, _MAX_SPACINGS))
        return spacings.clamp(low, high)[inverse]

    def normals(self) -> Tensor:
        """`(N, 3)`: unoriented unit normals; zero if there are too few points for a plane."""
        unique, inverse = self._unique
        if len(unique) < 3:
            return torch.zeros_like(self.positions)
        return self._pca[inverse, :3]


def _neighborhood_median(values: Tensor, index: Tensor) -> Tensor:
    """The median of `values` over each row of neighbour indices."""
    table, middle = values.contiguous().numpy(), index.shape[1] // 2
    medians = [np.sort(table.take(rows.numpy()))[:, middle].copy() for rows in index.split(_CHUNK)]
    return torch.from_numpy(np.concatenate(medians))
