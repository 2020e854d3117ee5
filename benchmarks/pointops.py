"""Workloads for the point ops: kNN of each point in its own cloud, sampling, and grouping by that kNN."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from benchmarks.measure import Call, kernel_milliseconds, milliseconds, peak_mib
from renderkit.compat import pointops

Points = NDArray[np.float64]
OPS = ("knn", "farthest_points", "group", "group and backward")


def room(rng: np.random.Generator, count: int) -> Points:
    """An indoor scan: noisy points on the faces of a room and of 12 boxes that stand in it."""
    extent = rng.uniform([5.0, 4.0, 2.6], [9.0, 7.0, 3.2])
    sizes = np.vstack([extent, rng.uniform(0.4, 1.6, (12, 3))])
    corners = rng.random((13, 3)) * (extent - sizes) * [1.0, 1.0, 0.0]
    areas = sizes.prod(axis=1, keepdims=True) / sizes
    box, axis = np.divmod(rng.choice(areas.size, count, p=areas.ravel() / areas.sum()), 3)
    unit = rng.random((count, 3))
    unit[np.arange(count), axis] = rng.integers(0, 2, count)
    return np.asarray(corners[box] + unit * sizes[box] + rng.normal(0.0, 0.005, (count, 3)))


def blob(rng: np.random.Generator, count: int) -> Points:
    """A small object: the surface of a rippled ellipsoid."""
    direction = rng.normal(size=(count, 3))
    direction /= np.linalg.norm(direction, axis=1, keepdims=True)
    ripple = 1.0 + 0.2 * np.sin(direction @ rng.normal(0.0, 3.0, (3, 1)))
    return np.asarray(direction * ripple * rng.uniform(0.3, 0.8, 3))


def lidar(rng: np.random.Generator, count: int) -> Points:
    """A street swept by 64 beams, whose density falls steeply with range."""
    azimuth = rng.uniform(0.0, 2.0 * np.pi, count)
    pitch = np.radians(np.linspace(-24.0, 2.0, 64))[rng.integers(0, 64, count)]
    wall = rng.uniform(8.0, 70.0, 90)[(azimuth / (2.0 * np.pi) * 90).astype(int)]
    ground = 1.7 / np.maximum(np.tan(-pitch), 1e-6)
    reach = np.minimum(wall, ground) + rng.normal(0.0, 0.02, count)
    return np.asarray(reach[:, None] * np.stack([np.cos(azimuth), np.sin(azimuth), np.tan(pitch)], axis=1))


@dataclass(frozen=True)
class Workload:
    name: str
    cloud: Callable[[np.random.Generator, int], Points]
    sizes: Sequence[int]
    keep_one_in: int
    k: int
    channels: int
    peer_ms: Sequence[float | None]
    """What pointops2 (140783d) took for each of OPS on one H100."""

    def arrays(self, device: torch.device) -> list[Tensor]:
        """The points, the features, and where each cloud's points and samples end."""
        rng = np.random.default_rng(0)
        xyz = np.concatenate([self.cloud(rng, size) for size in self.sizes]).astype(np.float32)
        features = rng.standard_normal((len(xyz), self.channels), dtype=np.float32)
        ends = np.cumsum([self.sizes, [size // self.keep_one_in for size in self.sizes]], 1, dtype=np.int32)
        return [torch.tensor(array, device=device) for array in (xyz, features, *ends)]


WORKLOADS = [
    Workload("objects_32x2k", blob, [2048] * 32, 4, 32, 64, (2.33, 1.62, 0.58, 1.19)),
    Workload("rooms_4x80k", room, [80_000, 64_000, 80_000, 48_000], 4, 16, 48, (23.1, 313, 1.03, 1.98)),
    Workload("lidar_120k", lidar, [120_000], 8, 16, 3, (19.8, 344, None, None)),
    Workload("scan_1m", room, [1_000_000], 250, 16, 32, (792, 729, 2.89, 5.53)),
]


def header(device: torch.device) -> list[str]:
    if device.type == "cuda":
        return ["workload", "op", "ms", "MiB", "kernels, ms", "pointops2, ms", "peer / ours"]
    return ["workload", "op", "ms", "MiB", "cKDTree or index_select, ms", "peer / ours"]


def rows(workload: Workload, device: torch.device) -> Iterator[list[str]]:
    xyz, features, offset, new_offset = workload.arrays(device)
    knn = partial(pointops.knnquery, workload.k, xyz, None, offset, offset)
    index = knn()[0]
    gradient = torch.randn(*index.shape, workload.channels, device=device)

    def passes(group: Callable[[Tensor], Tensor]) -> list[Call]:
        leaf = features.detach().requires_grad_()
        return [partial(group, features), lambda: torch.autograd.grad(group(leaf), leaf, gradient)]

    sample = partial(pointops.furthestsampling, xyz, offset, new_offset)
    ours: list[Call] = [knn, sample, *passes(partial(pointops.grouping, idx=index))]
    flat = index.flatten().long()
    selects = passes(lambda table: table.index_select(0, flat).view(gradient.shape))
    on_cpu = [partial(_scipy_knn, xyz, workload), None, *selects]
    for op, call, recorded, rival in zip(OPS, ours, workload.peer_ms, on_cpu, strict=True):
        time = milliseconds(call, device)
        cells = [workload.name, op, f"{time:.4g}", f"{peak_mib(call, device):.1f}"]
        if device.type == "cuda":
            cells.append(f"{kernel_milliseconds(call):.3g}")
        peer = recorded if device.type == "cuda" else rival and milliseconds(rival, device)
        yield [*cells, *([f"{peer:.4g}", f"{peer / time:.1f}"] if peer else ["-", "-"])]


def _scipy_knn(xyz: Tensor, workload: Workload) -> None:
    from scipy.spatial import cKDTree  # type: ignore[import-untyped]

    for cloud in xyz.split(list(workload.sizes)):
        cKDTree(cloud.numpy()).query(cloud.numpy(), workload.k, workers=torch.get_num_threads())
