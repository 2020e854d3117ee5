"""Workloads for the point ops: kNN, ball query, FPS, grouping and the Chamfer distance."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from benchmarks.measure import make_passes
from benchmarks.roofline import WORD_BYTES, Flops, Work, count_words, minimum_work
from benchmarks.tables import format_count
from benchmarks.workload import Builders, LivePeer, Peer, Workload, to_tensors
from renderkit.compat import pointops, pytorch3d

Points = NDArray[np.float64]

_PEER = partial(Peer, "pointops2", "140783d")
# Per squared distance: three differences, three squares and two sums.
_DISTANCE_FLOPS = 8
# Per grouped value: the forward pass only copies, and the backward pass adds its gradient.
_GROUP_FLOPS = Flops(0, 1)
# Per point: a distance and its sum; then the offset's gradient, and its sums into both clouds.
_CHAMFER_FLOPS = Flops(_DISTANCE_FLOPS + 1, 9)
_BALL_SIZE = 32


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


def rippled_ellipsoid(rng: np.random.Generator, count: int) -> Points:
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
    distance = np.minimum(wall, ground) + rng.normal(0.0, 0.02, count)
    return np.asarray(distance[:, None] * np.stack([np.cos(azimuth), np.sin(azimuth), np.tan(pitch)], axis=1))


@dataclass(frozen=True)
class CloudBatch:
    """A packed batch of point clouds, with the settings of each op on it."""

    cloud: Callable[[np.random.Generator, int], Points]
    sizes: Sequence[int]
    downsample: int
    """Farthest-point sampling keeps one point in this many."""
    k: int
    channels: int
    peer_ms: Sequence[float]
    """pointops2's times for kNN, sampling, and grouping's two passes unless those were too short to time."""

    @property
    def size(self) -> str:
        return format_count(sum(self.sizes)) + f" in {len(self.sizes)} clouds" * (len(self.sizes) > 1)

    def arrays(self, device: torch.device) -> list[Tensor]:
        """The points, the features, and the end offsets of each cloud's points and samples."""
        rng = np.random.default_rng(0)
        xyz = np.concatenate([self.cloud(rng, size) for size in self.sizes]).astype(np.float32)
        features = rng.standard_normal((len(xyz), self.channels), dtype=np.float32)
        ends = np.cumsum([self.sizes, [size // self.downsample for size in self.sizes]], 1, dtype=np.int32)
        return [torch.tensor(array, device=device) for array in (xyz, features, *ends)]


_CLOUDS = {
    "objects_32x2k": CloudBatch(rippled_ellipsoid, [2048] * 32, 4, 32, 64, (2.33, 1.62, 0.58, 1.19)),
    "rooms_4x80k": CloudBatch(room, [80_000, 64_000, 80_000, 48_000], 4, 16, 48, (23.1, 313, 1.03, 1.98)),
    "lidar_120k": CloudBatch(lidar, [120_000], 8, 16, 3, (19.8, 344)),
    "scan_1m": CloudBatch(room, [1_000_000], 250, 16, 32, (792, 729, 2.89, 5.53)),
}


def build_knn(clouds: CloudBatch, device: torch.device) -> Workload:
    """A kNN workload, which includes building the index.

    Its floor reads the points and writes indices and distances. Mutual neighbours share one distance.
    """
    xyz, _, offset, _ = clouds.arrays(device)
    distances = len(xyz) * (clouds.k - 1) / 2
    work = Work(WORD_BYTES * (count_words(xyz) + 2 * len(xyz) * clouds.k), distances * _DISTANCE_FLOPS)
    call = partial(pointops.knnquery, clouds.k, xyz, None, offset, offset)
    live_peer = _scipy_knn(xyz, clouds) if device.type == "cpu" else None
    return Workload(
        f"{clouds.size}, k = {clouds.k}", [[call]], [work], [_PEER(clouds.peer_ms[:1])], live_peer=live_peer
    )


def _scipy_knn(xyz: Tensor, clouds: CloudBatch) -> LivePeer:
    from scipy.spatial import cKDTree  # type: ignore[import-untyped]

    def search() -> None:
        for cloud in xyz.split(list(clouds.sizes)):
            cKDTree(cloud.numpy()).query(cloud.numpy(), clouds.k, workers=torch.get_num_threads())

    return LivePeer("cKDTree", version("scipy"), [[search]], in_torch=False)


def build_fps(clouds: CloudBatch, device: torch.device) -> Workload:
    """A farthest-point sampling workload.

    Its floor reads the points, computes one distance for each, and writes the samples' indices.
    """
    xyz, _, offset, new_offset = clouds.arrays(device)
    work = Work(WORD_BYTES * (count_words(xyz) + int(new_offset[-1])), len(xyz) * _DISTANCE_FLOPS)
    call = partial(pointops.furthestsampling, xyz, offset, new_offset)
    return Workload(
        f"{clouds.size}, 1 in {clouds.downsample}", [[call]], [work], [_PEER(clouds.peer_ms[1:2])]
    )


def build_group(clouds: CloudBatch, device: torch.device) -> Workload:
    """A grouping workload, which gathers features by kNN indices.

    Its floor reads the indices and every row, as a point is its own neighbour, and writes the groups.
    """
    xyz, features, offset, _ = clouds.arrays(device)
    index = pointops.knnquery(clouds.k, xyz, None, offset, offset)[0]
    values = count_words(index) * clouds.channels
    work = minimum_work(
        count_words(index, features) + values, values + count_words(features), values, _GROUP_FLOPS
    )
    peers, live_peer = [_PEER(clouds.peer_ms[2:])] if clouds.peer_ms[2:] else [], None
    if device.type == "cpu":
        flat = index.flatten().long()
        live_peer = LivePeer(
            "index_select", torch.__version__, make_passes([features], lambda: features.index_select(0, flat))
        )
    passes = make_passes([features], partial(pointops.grouping, features, index))
    return Workload(
        f"{clouds.size}, {clouds.k} x {clouds.channels} channels", passes, work, peers, live_peer=live_peer
    )


def _padded_batch(
    cloud: Callable[[np.random.Generator, int], Points], batch: int, size: int, device: torch.device
) -> Tensor:
    rng = np.random.default_rng(0)
    return to_tensors(device, np.stack([cloud(rng, size) for _ in range(batch)]))[0]


def _format_batch(batch: int, size: int) -> str:
    return f"{batch} x " * (batch > 1) + format_count(size)


def build_feature_knn(batch: int, size: int, dims: int, k: int, device: torch.device) -> Workload:
    """A kNN among feature vectors, as in a layer of DGCNN. Its floor measures each pair once."""
    (features,) = to_tensors(device, np.random.default_rng(0).standard_normal((batch, size, dims)))
    work = Work(WORD_BYTES * batch * size * (dims + 3 * k), batch * size * (size - 1) / 2 * 3 * dims)
    live_peer = LivePeer(
        "cdist and topk",
        torch.__version__,
        [[lambda: torch.cdist(features, features).topk(k, largest=False)]],
    )
    call = partial(pytorch3d.knn_points, features, features, K=k)
    return Workload(
        f"{_format_batch(batch, size)} in {dims}D, k = {k}", [[call]], [work], live_peer=live_peer
    )


def build_ball_query(
    cloud: Callable[[np.random.Generator, int], Points],
    batch: int,
    size: int,
    radius: float,
    device: torch.device,
) -> Workload:
    """A ball query about a quarter of the points, which includes building the index.

    Its floor reads the points, writes int64 indices and distances, and measures only the points found.
    """
    points = _padded_batch(cloud, batch, size, device)
    centers = points[:, ::4].contiguous()
    call = partial(pytorch3d.ball_query, centers, points, K=_BALL_SIZE, radius=radius, return_nn=False)
    index = call().idx
    words = count_words(points, centers) + 3 * count_words(index)
    work = Work(WORD_BYTES * words, int((index >= 0).sum()) * _DISTANCE_FLOPS)
    return Workload(f"{_format_batch(batch, size)}, radius {radius}, k = {_BALL_SIZE}", [[call]], [work])


def build_chamfer(
    cloud: Callable[[np.random.Generator, int], Points], batch: int, size: int, device: torch.device
) -> Workload:
    """The Chamfer distance between two samplings of each surface, one of them with noise.

    Its floor reads the points, measures one distance for each, and writes their gradients.
    """
    x, y = (half.contiguous() for half in _padded_batch(cloud, batch, 2 * size, device).chunk(2, 1))
    x += to_tensors(device, np.random.default_rng(1).normal(0.0, 0.02, x.shape))[0]
    words = count_words(x, y)
    work = minimum_work(words, 2 * words, words / 3, _CHAMFER_FLOPS)
    return Workload(
        _format_batch(batch, size), make_passes([x, y], lambda: pytorch3d.chamfer_distance(x, y)[0]), work
    )


KNN_WORKLOADS: Builders = {f"knn_{name}": partial(build_knn, clouds) for name, clouds in _CLOUDS.items()}
KNN_WORKLOADS["knn_features_32x1k"] = partial(build_feature_knn, 32, 1024, 64, 20)
FPS_WORKLOADS: Builders = {f"farthest_{name}": partial(build_fps, clouds) for name, clouds in _CLOUDS.items()}
GROUP_WORKLOADS: Builders = {
    f"group_{name}": partial(build_group, clouds) for name, clouds in _CLOUDS.items()
}
BALL_QUERY_WORKLOADS: Builders = {
    "ball_objects_32x2k": partial(build_ball_query, rippled_ellipsoid, 32, 2048, 0.2),
    "ball_lidar_120k": partial(build_ball_query, lidar, 1, 120_000, 0.8),
    "ball_scan_1m": partial(build_ball_query, room, 1, 1_000_000, 0.05),
}
CHAMFER_WORKLOADS: Builders = {
    "chamfer_objects_32x2k": partial(build_chamfer, rippled_ellipsoid, 32, 2048),
    "chamfer_scan_100k": partial(build_chamfer, room, 1, 100_000),
    "chamfer_scan_1m": partial(build_chamfer, room, 1, 1_000_000),
}
