"""Workloads for the hash grid: 16 levels of 2 channels, with a gradient for the table alone."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.floors import Cost, both_works, words_in, words_touched
from benchmarks.meter import both_passes
from benchmarks.tables import brief
from benchmarks.workload import Case, Peer, Rival, Workloads, tensors
from renderkit import ops
from tests.reference import hashgrid as plain

Floats = NDArray[Any]

_LEVELS, _CHANNELS, _BASE_RESOLUTION = 16, 2, 16
# For a point on a level, by its dimensions, from csrc/hashgrid/math.h. Forward: the cell 4 an axis, the
# weights 4 or 12, and 4 a corner. Backward: 4 a corner.
_LOOKUP = {2: Cost(28, 16), 3: Cost(56, 32)}


def uniform_points(count: int, dimensions: int, random: np.random.Generator) -> Floats:
    """The worst case for the caches."""
    return random.random((1, count, dimensions), dtype=np.float32)


def ray_points(batch: int, rays: int, samples: int, random: np.random.Generator) -> Floats:
    """Stratified samples along random segments, ray after ray."""
    start, end = random.random((2, batch, rays, 1, 3))
    t = (np.arange(samples)[:, None] + random.random((batch, rays, samples, 1))) / samples
    points: Floats = (start + t * (end - start)).reshape(batch, -1, 3)
    return points


def build(
    points: Callable[[np.random.Generator], Floats],
    most_rows: int,
    finest: int,
    peers: list[Peer],
    device: torch.device,
) -> Case:
    """The floor reads the points and the rows that they touch, and writes the features."""
    random = np.random.default_rng(0)
    (x,) = tensors(device, points(random))
    growth = (finest / _BASE_RESOLUTION) ** (1 / (_LEVELS - 1))
    sides = [round(_BASE_RESOLUTION * growth**level) + 1 for level in range(_LEVELS)]
    offsets = np.cumsum([0, *(min(most_rows, side ** x.shape[-1]) for side in sides)]).tolist()
    (table,) = tensors(device, random.uniform(-1, 1, (len(x), offsets[-1], _CHANNELS)))
    arguments = x, table.requires_grad_(), offsets, growth, _BASE_RESOLUTION
    features, (batch, count, dimensions) = ops.hashgrid(*arguments), x.shape
    words, lookups = words_in(x, features) + words_touched(features, [table]), batch * count * _LEVELS
    works = both_works(words, words_in(features, table), lookups, _LOOKUP[dimensions])
    size = f"{batch} x " * (batch > 1) + f"{brief(count)} points, {dimensions}D"
    rival = None
    if device.type == "cpu":
        rival = Rival(
            "plain torch", torch.__version__, both_passes([table], partial(plain.hashgrid, *arguments))
        )
    return Case(size, both_passes([table], partial(ops.hashgrid, *arguments)), works, peers, lookups, rival)


def _peers(tiny_cuda_nn: tuple[float, float], stylenerf: tuple[float, float], mib: float) -> list[Peer]:
    """tiny-cuda-nn, in float32 and without autograd, is the fair one: it is much the faster."""
    return [Peer("tiny-cuda-nn", "6ee3546", tiny_cuda_nn), Peer("StyleNeRF", "7f5610a", stylenerf, mib)]


WORKLOADS: Workloads = {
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
}
