"""A batch of point clouds of several sizes, as a list, a padded tensor or a packed one."""

import itertools
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from renderkit.compat.pytorch3d.batching import Device, batch_indices
from renderkit.compat.pytorch3d.ops.utils import padding_mask
from renderkit.ops.packing import check_count

# A value for each point: a list of `(P_i, C)`, or a tensor `(N, max P_i, C)`.
Rows = Tensor | Sequence[Tensor]


class Pointclouds:
    """Points `(P, 3)` with optional normals `(P, 3)` and features `(P, C)`, for each cloud of a batch.

    It holds the tensors that it was given, and derives the other forms on each call. So those always have the
    tensors' present values, and a graph of their own.
    """

    def __init__(self, points: Rows, normals: Rows | None = None, features: Rows | None = None) -> None:
        if isinstance(points, Tensor):
            self._sizes = [points.shape[1]] * len(points) if points.ndim == 3 else []
        elif isinstance(points, list | tuple) and all(isinstance(p, Tensor) and p.ndim for p in points):
            self._sizes = [len(cloud) for cloud in points]
        else:
            raise ValueError("points: expected a list of (P, 3) tensors, or a tensor (N, P, 3)")
        first = points if isinstance(points, Tensor) else next(iter(points), None)
        self.device = torch.device("cpu") if first is None else first.device
        self._points: Rows = self._check("points", points, 3)
        self._normals: Rows | None = self._check("normals", normals, 3)
        self._features: Rows | None = self._check("features", features, None)

    def _check(self, name: str, rows: Rows | None, channels: int | None) -> Any:
        if rows is None:
            return None
        wanted: list[tuple[int, ...]]
        if isinstance(rows, Tensor):
            tensors, wanted = [rows], [(len(self), max(self._sizes, default=rows.shape[rows.ndim > 1]))]
        elif not all(isinstance(cloud, Tensor) for cloud in rows):
            raise ValueError(f"{name}: expected a torch.Tensor, or a list of them")
        elif len(rows) == len(self):
            # An empty cloud may come as torch.tensor([]).
            channels = channels or next((cloud.shape[-1] for cloud in rows if cloud.ndim == 2), 0)
            rows = tensors = [cloud.view(0, channels) if cloud.shape == (0,) else cloud for cloud in rows]
            wanted = [(size,) for size in self._sizes]
        else:
            raise ValueError(f"{name}: expected {len(self)} clouds, got {len(rows)}")
        for tensor, shape in zip(tensors, wanted, strict=True):
            if tensor.shape[:-1] != shape or channels not in (None, tensor.shape[-1]):
                axes = "N, P" if name == "points" and len(shape) == 2 else ", ".join(map(str, shape))
                raise ValueError(
                    f"{name}: expected shape ({axes}, {channels or 'C'}), got {tuple(tensor.shape)}"
                )
            if tensor.device != self.device:
                raise ValueError(f"{name}: is on {tensor.device}, but the first cloud is on {self.device}")
        return rows

    def __len__(self) -> int:
        return len(self._sizes)

    def __getitem__(self, index: int | Sequence[int] | slice | Tensor) -> "Pointclouds":
        return self._select(batch_indices(index, len(self)))

    @property
    def equisized(self) -> bool:
        return len(set(self._sizes)) == 1

    @property
    def valid(self) -> Tensor:
        return self.num_points_per_cloud() > 0

    def isempty(self) -> bool:
        return not any(self._sizes)

    def points_list(self) -> list[Tensor]:
        return self._as_list(self._points)

    def normals_list(self) -> list[Tensor] | None:
        return None if self._normals is None else self._as_list(self._normals)

    def features_list(self) -> list[Tensor] | None:
        return None if self._features is None else self._as_list(self._features)

    def points_padded(self) -> Tensor:
        return self._as_padded(self._points)

    def normals_padded(self) -> Tensor | None:
        return None if self._normals is None else self._as_padded(self._normals)

    def features_padded(self) -> Tensor | None:
        return None if self._features is None else self._as_padded(self._features)

    def points_packed(self) -> Tensor:
        return self._as_packed(self._points)

    def normals_packed(self) -> Tensor | None:
        return None if self._normals is None else self._as_packed(self._normals)

    def features_packed(self) -> Tensor | None:
        return None if self._features is None else self._as_packed(self._features)

    def num_points_per_cloud(self) -> Tensor:
        return torch.tensor(self._sizes, dtype=torch.int64, device=self.device)

    def cloud_to_packed_first_idx(self) -> Tensor:
        sizes = self.num_points_per_cloud()
        return sizes.cumsum(0) - sizes

    def packed_to_cloud_idx(self) -> Tensor:
        return torch.repeat_interleave(self.num_points_per_cloud(), output_size=sum(self._sizes))

    def padded_to_packed_idx(self) -> Tensor:
        """For each packed point, its row in the flattened padded tensor."""
        padding = padding_mask(self.num_points_per_cloud(), max(self._sizes, default=0))
        return (~padding).flatten().nonzero()[:, 0]

    def get_cloud(self, index: int) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """One cloud's points, normals and features."""
        points, normals, features = self._lists()
        return points[index], normals and normals[index], features and features[index]

    def get_bounding_boxes(self) -> Tensor:
        """Each cloud's least and greatest coordinates, as `(N, 3, 2)`."""
        if not self._sizes or 0 in self._sizes:
            raise ValueError("points: an empty cloud has no bounding box")
        return torch.stack([torch.stack([p.amin(0), p.amax(0)], 1) for p in self.points_list()])

    def inside_box(self, box: Tensor) -> Tensor:
        """Whether each packed point is in a box `([N,] 2, 3)` of least and greatest coordinates."""
        if box.shape not in ((2, 3), (1, 2, 3), (len(self), 2, 3)):
            raise ValueError(f"box: expected shape (2, 3) or ({len(self)}, 2, 3), got {tuple(box.shape)}")
        low, high = box.expand(len(self), 2, 3)[self.packed_to_cloud_idx()].unbind(1)
        points = self.points_packed()
        return ((points >= low) & (points <= high)).all(1)

    def clone(self) -> "Pointclouds":
        return self._map(Tensor.clone)

    def detach(self) -> "Pointclouds":
        return self._map(Tensor.detach)

    def to(self, device: Device, copy: bool = False) -> "Pointclouds":
        if not copy and torch.empty(0, device=device).device == self.device:
            return self
        return self._map(lambda tensor: tensor.to(device, copy=True))

    def cpu(self) -> "Pointclouds":
        return self.to("cpu")

    def cuda(self) -> "Pointclouds":
        return self.to("cuda")

    def extend(self, N: int) -> "Pointclouds":
        """Repeats each cloud `N` times."""
        if not isinstance(N, Integral) or N < 1:
            raise ValueError(f"N: expected a whole number of at least 1, got {N!r}")
        return self._select([index for index in range(len(self)) for _ in range(N)]).clone()

    def split(self, split_sizes: Sequence[int]) -> list["Pointclouds"]:
        """Splits the batch into batches of these numbers of clouds."""
        if sum(check_count("split_sizes", size) for size in split_sizes) > len(self):
            raise ValueError(f"split_sizes: {list(split_sizes)} is more than the {len(self)} clouds")
        return [self[a:b] for a, b in itertools.pairwise([0, *itertools.accumulate(split_sizes)])]

    def subsample(self, max_points: int | Sequence[int]) -> "Pointclouds":
        """Keeps a random `max_points` of each cloud that has more."""
        given = torch.as_tensor(max_points)
        each = given if given.ndim else given.expand(len(self))
        limits = [check_count("max_points", limit) for limit in each.tolist()]
        if len(limits) != len(self):
            raise ValueError(f"max_points: expected {len(self)} numbers, got {len(limits)}")
        kept = [
            torch.randperm(size, device=self.device)[:limit] if size > limit else slice(None)
            for size, limit in zip(self._sizes, limits, strict=True)
        ]
        return self._from_lists(lambda clouds: [c[rows] for c, rows in zip(clouds, kept, strict=True)])

    def offset_(self, offsets_packed: Tensor) -> Self:
        """Moves the points by one offset `(3,)`, or by one for each packed point."""
        points = self.points_packed()
        if offsets_packed.shape not in ((3,), points.shape):
            raise ValueError(
                f"offsets_packed: expected shape (3,) or {tuple(points.shape)}, "
                f"got {tuple(offsets_packed.shape)}"
            )
        self._points = list((points + offsets_packed).split(self._sizes))
        return self

    def offset(self, offsets_packed: Tensor) -> "Pointclouds":
        return self.clone().offset_(offsets_packed)

    def scale_(self, scale: float | Sequence[float] | Tensor) -> Self:
        """Multiplies the points by one factor, or by one for each cloud."""
        factors: Any = scale if torch.as_tensor(scale).ndim else [scale] * len(self)
        if len(factors) != len(self):
            raise ValueError(f"scale: expected one factor or {len(self)}, got {len(factors)}")
        self._points = [cloud * factor for cloud, factor in zip(self.points_list(), factors, strict=True)]
        return self

    def scale(self, scale: float | Sequence[float] | Tensor) -> "Pointclouds":
        return self.clone().scale_(scale)

    def update_padded(
        self,
        new_points_padded: Tensor,
        new_normals_padded: Tensor | None = None,
        new_features_padded: Tensor | None = None,
    ) -> "Pointclouds":
        """Clouds of the same sizes with new points. They keep the normals and features that are not given."""
        new = self._map(lambda tensor: tensor)
        new._points = self._check("new_points_padded", new_points_padded, 3)
        if new_normals_padded is not None:
            new._normals = self._check("new_normals_padded", new_normals_padded, 3)
        if new_features_padded is not None:
            new._features = self._check("new_features_padded", new_features_padded, None)
        return new

    def _as_list(self, rows: Rows) -> list[Tensor]:
        if isinstance(rows, Tensor):
            return [cloud[:size] for cloud, size in zip(rows.unbind(), self._sizes, strict=True)]
        return list(rows)

    def _as_padded(self, rows: Rows) -> Tensor:
        if isinstance(rows, Tensor):
            return rows
        if not rows:
            return torch.zeros(0, 0, 3, device=self.device)
        if len(rows) == 1:
            return rows[0][None]
        return torch.stack(list(rows)) if self.equisized else pad_sequence(list(rows), batch_first=True)

    def _as_packed(self, rows: Rows) -> Tensor:
        if self.equisized or not self._sizes:
            return self._as_padded(rows).flatten(0, 1)
        return torch.cat(self._as_list(rows))

    def _lists(self) -> list[Any]:
        return [self.points_list(), self.normals_list(), self.features_list()]

    def _from_lists(self, change: Callable[[list[Tensor]], list[Tensor]]) -> "Pointclouds":
        changed: list[Any] = [None if clouds is None else change(clouds) for clouds in self._lists()]
        return type(self)(*changed)

    def _select(self, indices: Sequence[int]) -> "Pointclouds":
        return self._from_lists(lambda clouds: [clouds[index] for index in indices])

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Pointclouds":
        """Changes every tensor, in the form in which it is held."""

        def changed(rows: Rows | None) -> Any:
            return change(rows) if isinstance(rows, Tensor) else rows and [change(cloud) for cloud in rows]

        new = type(self)(changed(self._points))
        new._sizes, new._normals, new._features = self._sizes, changed(self._normals), changed(self._features)
        return new


def join_pointclouds_as_batch(pointclouds: Sequence[Pointclouds]) -> Pointclouds:
    """Joins batches into one. Either all or none of them have normals, and likewise features."""
    if isinstance(pointclouds, Pointclouds) or not pointclouds:
        raise ValueError("pointclouds: expected a list of at least one Pointclouds")
    joined: list[Any] = []
    for name in ("points", "normals", "features"):
        lists = [getattr(clouds, f"{name}_list")() for clouds in pointclouds]
        missing = [clouds is None for clouds in lists]
        if any(missing) and not all(missing):
            raise ValueError(f"pointclouds: only some of them have {name}")
        joined.append(None if all(missing) else [cloud for clouds in lists for cloud in clouds])
    return Pointclouds(*joined)


def join_pointclouds_as_scene(pointclouds: Pointclouds | Sequence[Pointclouds]) -> Pointclouds:
    """Joins all the clouds of one batch, or of several, into a single cloud."""
    batch = pointclouds if isinstance(pointclouds, Pointclouds) else join_pointclouds_as_batch(pointclouds)
    return batch._from_lists(lambda clouds: [torch.cat(clouds)])
