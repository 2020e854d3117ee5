"""Point spacing and normal estimation from k-nearest neighbours. All of it runs on the CPU."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from renderkit import ops
from renderkit.primitives.cloud import planes

# A disc that reaches this many neighbours overlaps enough others to close a surface.
_REACHED = 8
# The neighbours through which PCA fits a plane.
_FITTED = 12
# A point's spacing is at most this multiple of its neighbours' median, so that an outlier is no larger.
_OVER_NEIGHBOURS = 1.25
# It is also at most these multiples of the whole cloud's median: on a surface, and in a volumetric scatter,
# where there is no surface to close.
_ON_SURFACE, _IN_SCATTER = 2.5, 0.75
# The sphericity up to which a neighbourhood is a surface, and that from which it is a scatter.
_FLAT, _ROUND = 0.03, 0.2
# A wall far from a scanner is sparse, and yet no outlier. Where every neighbourhood has under this
# sphericity, the spacing may be this larger multiple of the cloud's median.
_PLANE, _ON_PLANE = 0.003, 16.0
# The min and max spacing, in units of the radius that holds 90% of the cloud, are interpolated between these
# counts: a few points outline no surface, and show best as dots of much the same size.
_COUNTS, _LEAST, _LARGEST = (100, 400), (0.025, 0.0), (0.05, 0.14)
# The spacing of a cloud whose points all coincide, and which so has no scale.
_LONE_SPACING = 1.0
_SAMPLES = 65_536
# The rows processed at a time, to stay in the cache.
_CHUNK = 4096
# Multipliers that hash a position's bits: odd, with bits that look random.
_HASH = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9], np.uint64)


def sample(rows: Tensor) -> Tensor:
    """A strided subsample, with enough rows for a median or a percentile."""
    return rows[:: len(rows) // _SAMPLES + 1]


class Neighbours:
    """The k-NN graph of a cloud, with duplicate points merged. The search runs once, on first use."""

    def __init__(self, positions: Tensor) -> None:
        self.positions = positions

    @cached_property
    def _places(self) -> tuple[Tensor, Tensor]:
        """The unique positions, and each point's index into them."""
        rows = self.positions.numpy() + np.float32(0)  # -0 becomes 0
        order = np.argsort(rows.view(np.uint32).astype(np.uint64) @ _HASH)
        ordered = rows[order]
        first = np.ones(len(rows), bool)
        first[1:] = (ordered[1:] != ordered[:-1]).any(1)
        if first.all():
            return self.positions, torch.arange(len(rows))
        place = np.empty(len(rows), np.int64)
        place[order] = first.cumsum() - 1
        return torch.from_numpy(ordered[first]), torch.from_numpy(place)

    @cached_property
    def _nearest(self) -> tuple[Tensor, Tensor]:
        """The neighbours' indices and distances for each unique position, beginning with itself."""
        places, _ = self._places
        index, distance = ops.knn(places, places, min(_FITTED + 1, len(places)))
        return index, distance

    @cached_property
    def _shapes(self) -> Tensor:
        """`(U, 4)`: the normal and then the sphericity of each unique position's neighbourhood."""
        places, shapes = self._places[0].contiguous().numpy(), []
        for rows in self._nearest[0].split(_CHUNK):
            spread = planes.covariances(places.take(rows.T.numpy(), 0))
            shapes.append(np.vstack([planes.flattest(spread), planes.bulk(spread)], dtype=np.float32).T)
        return torch.from_numpy(np.concatenate(shapes))

    def spacings(self) -> Tensor:
        """`(N,)`: the radius at which soft discs close the surface."""
        places, place = self._places
        if len(places) < 2:
            return torch.full((len(place),), _LONE_SPACING)
        index, distance = (values[:, : _REACHED + 1] for values in self._nearest)
        own = distance[:, -1].contiguous()
        scatter = ((_median_around(self._shapes[:, 3], index) - _FLAT) / (_ROUND - _FLAT)).clamp(0, 1)
        on_plane = torch.from_numpy((self._shapes[:, 3] < _PLANE).numpy().take(index.numpy()).all(1))
        factors = torch.where(on_plane, _ON_PLANE, _ON_SURFACE * (_IN_SCATTER / _ON_SURFACE) ** scatter)
        most = sample(own).median() * factors
        spacings = own.minimum(_OVER_NEIGHBOURS * _median_around(own, index)).minimum(most)
        few = sample(places).double()
        radius = (few - few.quantile(0.5, dim=0)).norm(dim=1).quantile(0.9, interpolation="lower").item()
        least, largest = (radius * float(np.interp(len(places), _COUNTS, at)) for at in (_LEAST, _LARGEST))
        return spacings.clamp(least, largest)[place]

    def normals(self) -> Tensor:
        """`(N, 3)`: unoriented unit normals; zero if there are too few points for a plane."""
        places, place = self._places
        if len(places) < 3:
            return torch.zeros_like(self.positions)
        return self._shapes[place, :3]


def _median_around(values: Tensor, index: Tensor) -> Tensor:
    """The median of `values` over each row of neighbour indices."""
    table, middle = values.contiguous().numpy(), index.shape[1] // 2
    medians = [np.sort(table.take(rows.numpy()))[:, middle].copy() for rows in index.split(_CHUNK)]
    return torch.from_numpy(np.concatenate(medians))
