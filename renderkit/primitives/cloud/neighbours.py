"""What a point's nearest neighbours say about the surface that it lies on. All of it runs on the CPU."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from renderkit import ops

# A disc that reaches this many neighbours overlaps enough others to close a surface.
_REACHED = 8
# A plane is fitted through this many.
_FITTED = 12
# A point's spacing is at most these multiples of its neighbours' median and of the whole cloud's, so that a
# stray one is no larger than the rest. In a cloud too sparse to be a surface, a share of its size holds too.
_OVER_NEIGHBOURS, _OVER_CLOUD, _OF_SIZE = 1.25, 3.0, 0.05
# Of a cloud that is all in one place, and so has no scale.
_LONE_SPACING = 1.0
_SAMPLES = 65_536
_CHUNK = 65_536
# Odd, with bits that look random.
_HASH = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9], np.uint64)


def sample(rows: Tensor) -> Tensor:
    """Enough rows for a median or a percentile."""
    return rows[:: len(rows) // _SAMPLES + 1]


class Neighbours:
    """Points that share a place count as one. The search runs once, when it is first needed."""

    def __init__(self, positions: Tensor) -> None:
        self.positions = positions

    @cached_property
    def _places(self) -> tuple[Tensor, Tensor]:
        """The distinct positions, and which of them each point has."""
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
        """Indices and distances for each place, beginning with itself."""
        places, _ = self._places
        index, distance = ops.knn(places, places, min(_FITTED + 1, len(places)))
        return index, distance

    def spacings(self) -> Tensor:
        """`(N,)`: the radius at which soft discs close the surface."""
        places, place = self._places
        if len(places) < 2:
            return torch.full((len(place),), _LONE_SPACING)
        index, distance = (values[:, : _REACHED + 1] for values in self._nearest)
        own = distance[:, -1].contiguous()
        around = torch.cat([own[rows].median(1).values for rows in index.split(_CHUNK)])
        few = sample(places).double()
        size = 4 * (few - few.quantile(0.5, dim=0)).norm(dim=1).median().item()
        most = min(_OVER_CLOUD * sample(own).median().item(), _OF_SIZE * size or torch.inf)
        return torch.minimum(own, _OVER_NEIGHBOURS * around).clamp(max=most)[place]

    def normals(self) -> Tensor:
        """`(N, 3)`, of unit length and either sign; zero if there are too few points for a plane."""
        places, place = self._places
        if len(places) < 3:
            return torch.zeros_like(self.positions)
        return torch.cat([_flattest(places[rows]) for rows in self._nearest[0].split(_CHUNK)])[place]


def _flattest(groups: Tensor) -> Tensor:
    """For each group of points in `(N, K, 3)`, the direction in which it spreads least."""
    offsets = groups.double()
    offsets -= offsets.mean(1, keepdim=True)
    axes: Tensor = torch.linalg.eigh(offsets.mT @ offsets).eigenvectors
    return axes[..., 0].float()
