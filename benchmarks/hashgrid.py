"""Workloads for the hash grid: 16 levels of 2 channels, with a gradient for the table alone."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from benchmarks.measure import Passes, make_passes
from benchmarks.roofline import WORD_BYTES, Flops, count_touched_words, count_words, minimum_work
from benchmarks.tables import format_count
from benchmarks.workload import Builders, LivePeer, Peer, Workload, to_tensors
from renderkit import ops
from tests.reference import hashgrid as reference

Floats = NDArray[Any]

_LEVELS, _CHANNELS, _BASE_RESOLUTION = 16, 2, 16
# Per point and level, by the point's dimensions, counted in csrc/hashgrid/math.h. Forward: the cell 4 per
# axis, the interpolation weights 4 or 12, and 4 per corner. Backward: 4 per corner.
_LOOKUP_FLOPS = {2: Flops(28, 16), 3: Flops(56, 32)}
# The points' gradient in 3D adds to the forward pass 4 per corner, and 3 per corner and axis. Its backward
# pass takes, per corner, 6 for the weight's derivative along a direction and 4 for the table.
_EIKONAL_FLOPS = Flops(56 + 8 * (4 + 3 * 3), 8 * (6 + 4))


def uniform_points(count: int, dimensions: int, rng: np.random.Generator) -> Floats:
    """Uniform points in the unit square or cube, the worst case for the caches."""
    return rng.random((1, count, dimensions), dtype=np.float32)


def ray_points(batch: int, rays: int, samples: int, rng: np.random.Generator) -> Floats:
    """Stratified samples along random segments, ray after ray."""
    start, end = rng.random((2, batch, rays, 1, 3))
    t = (np.arange(samples)[:, None] + rng.random((batch, rays, samples, 1))) / samples
    points: Floats = (start + t * (end - start)).reshape(batch, -1, 3)
    return points


def _make_arguments(
    points: Callable[[np.random.Generator], Floats],
    max_entries: int,
    finest_resolution: int,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
) -> tuple[Tensor, Tensor, list[int], float, int]:
    """The arguments of `ops.hashgrid`."""
    rng = np.random.default_rng(0)
    (x,) = to_tensors(device, points(rng))
    per_level_scale = (finest_resolution / _BASE_RESOLUTION) ** (1 / (_LEVELS - 1))
    sides = [round(_BASE_RESOLUTION * per_level_scale**level) + 1 for level in range(_LEVELS)]
    offsets = np.cumsum([0, *(min(max_entries, side ** x.shape[-1]) for side in sides)]).tolist()
    (table,) = to_tensors(device, rng.uniform(-1, 1, (len(x), offsets[-1], _CHANNELS)))
    return x, table.to(dtype).requires_grad_(), offsets, per_level_scale, _BASE_RESOLUTION


def build(
    points: Callable[[np.random.Generator], Floats],
    max_entries: int,
    finest_resolution: int,
    peers: list[Peer],
    device: torch.device,
    dtype: torch.dtype = torch.float32,
) -> Workload:
    """A hash encoding workload. Its floor reads the points and the entries touched, and writes features."""
    arguments = _make_arguments(points, max_entries, finest_resolution, device, dtype)
    x, table = arguments[:2]
    features, (batch, count, dimensions) = ops.hashgrid(*arguments), x.shape
    entry_words = dtype.itemsize / WORD_BYTES
    words = count_words(x, features) + entry_words * count_touched_words(features, [table])
    lookups = batch * count * _LEVELS
    grad_words = count_words(features) + entry_words * count_words(table)
    work = minimum_work(words, grad_words, lookups, _LOOKUP_FLOPS[dimensions])
    size = f"{batch} x " * (batch > 1) + f"{format_count(count)} points, {dimensions}D"
    passes, live_peer = _passes_and_peer(table, lambda encode: encode(*arguments))
    return Workload(size, passes, work, peers, lookups, live_peer)


def build_eikonal(count: int, device: torch.device) -> Workload:
    """An eikonal loss on a linear SDF of the features. Its forward pass includes the points' gradient."""
    arguments = _make_arguments(partial(uniform_points, count, 3), 2**19, 2048, device)
    x, table = arguments[0].requires_grad_(), arguments[1]
    weights = torch.linspace(-1e-3, 1e-3, _LEVELS * _CHANNELS, device=device)

    def loss(encode: Callable[..., Tensor]) -> Tensor:
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            sdf = encode(*arguments) @ weights
            (normals,) = torch.autograd.grad(sdf.sum(), x, create_graph=create_graph)
        return (normals.norm(dim=-1) - 1).square().mean()  # type: ignore[no-any-return]

    words = count_words(x) + count_touched_words(ops.hashgrid(*arguments), [table])
    work = minimum_work(words, count_words(table), count * _LEVELS, _EIKONAL_FLOPS)
    passes, live_peer = _passes_and_peer(table, loss)
    return Workload(f"{format_count(count)} points, 3D", passes, work, (), count * _LEVELS, live_peer)


def _passes_and_peer(
    table: Tensor, run: Callable[[Callable[..., Tensor]], Tensor]
) -> tuple[Passes, LivePeer | None]:
    """The passes of `run(encode)` with our op, and on a CPU those with the reference."""
    live_peer = None
    if table.is_cpu:
        passes = make_passes([table], partial(run, reference.hashgrid))
        live_peer = LivePeer("plain torch", torch.__version__, passes)
    return make_passes([table], partial(run, ops.hashgrid)), live_peer


def _peers(tiny_cuda_nn: tuple[float, float], stylenerf: tuple[float, float], mib: float) -> list[Peer]:
    """The recorded peers. tiny-cuda-nn is in float32 and without autograd; the memory is StyleNeRF's."""
    return [Peer("tiny-cuda-nn", "6ee3546", tiny_cuda_nn), Peer("StyleNeRF", "7f5610a", stylenerf, mib)]


WORKLOADS: Builders = {
    "hashgrid_sdf_256k": partial(
        build, partial(uniform_points, 2**18, 3), 2**19, 2048, _peers((0.22, 1.23), (1.28, 2.43), 79)
    ),
    "hashgrid_nerf_rays_1m": partial(
        build, partial(ray_points, 1, 8192, 128), 2**19, 2048, _peers((0.6, 4.6), (4.82, 8.81), 175)
    ),
    "hashgrid_gan_batch8": partial(
        build, partial(ray_points, 8, 4096, 32), 2**16, 512, _peers((0.67, 4.7), (4.86, 8.67), 180)
    ),
    "hashgrid_image_1m": partial(
        build, partial(uniform_points, 2**20, 2), 2**19, 4096, _peers((0.45, 5.23), (2.48, 7.13), 154)
    ),
    "hashgrid_sdf_256k_half": partial(
        build, partial(uniform_points, 2**18, 3), 2**19, 2048, [], dtype=torch.float16
    ),
    "hashgrid_eikonal_256k": partial(build_eikonal, 2**18),
}
