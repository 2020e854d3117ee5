"""Workloads for the hash grid: 16 levels of 2 channels, with a gradient for the table alone."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from benchmarks.measure import Call, kernel_milliseconds, milliseconds, peak_mib
from renderkit import ops
from tests.reference import hashgrid as plain

Floats = NDArray[Any]

_LEVELS, _CHANNELS, _BASE_RESOLUTION = 16, 2, 16
_PASSES = "forward", "forward + backward"


def uniform_points(count: int, dimensions: int, random: np.random.Generator) -> Floats:
    """The worst case for the caches."""
    return random.random((1, count, dimensions), dtype=np.float32)


def ray_points(batch: int, rays: int, samples: int, random: np.random.Generator) -> Floats:
    """Stratified samples along random segments, ray after ray."""
    start, end = random.random((2, batch, rays, 1, 3))
    t = (np.arange(samples)[:, None] + random.random((batch, rays, samples, 1))) / samples
    points: Floats = (start + t * (end - start)).reshape(batch, -1, 3)
    return points


@dataclass(frozen=True)
class Workload:
    name: str
    points: Callable[[np.random.Generator], Floats]
    most_rows: int
    finest: int
    stylenerf_ms: tuple[float, float]
    tiny_cuda_nn_ms: tuple[float, float]
    """In float32, and without autograd."""


WORKLOADS = [
    Workload("hashgrid_sdf_256k", partial(uniform_points, 2**18, 3), 2**19, 2048, (1.28, 2.43), (0.22, 1.23)),
    Workload(
        "hashgrid_nerf_rays_1m", partial(ray_points, 1, 8192, 128), 2**19, 2048, (4.82, 8.81), (0.6, 4.6)
    ),
    Workload("hashgrid_gan_batch8", partial(ray_points, 8, 4096, 32), 2**16, 512, (4.86, 8.67), (0.67, 4.7)),
    Workload("hashgrid_image_1m", partial(uniform_points, 2**20, 2), 2**19, 4096, (2.48, 7.13), (0.45, 5.23)),
]


def header(device: torch.device) -> list[str]:
    if device.type == "cuda":
        return ["workload", "pass", "ms", "MiB", "kernels, ms", "StyleNeRF, ms", "tiny-cuda-nn, ms"]
    return ["workload", "pass", "ms", "MiB", "plain torch, ms", "peer / ours"]


def rows(workload: Workload, device: torch.device) -> Iterator[list[str]]:
    random = np.random.default_rng(0)
    x = torch.tensor(workload.points(random), dtype=torch.float32, device=device)
    growth = (workload.finest / _BASE_RESOLUTION) ** (1 / (_LEVELS - 1))
    sides = [round(_BASE_RESOLUTION * growth**level) + 1 for level in range(_LEVELS)]
    offsets = np.cumsum([0, *(min(workload.most_rows, side ** x.shape[-1]) for side in sides)]).tolist()
    table = torch.tensor(
        random.uniform(-1, 1, (len(x), offsets[-1], _CHANNELS)), dtype=torch.float32, device=device
    )
    gradient = torch.randn(*x.shape[:2], _LEVELS * _CHANNELS, device=device)

    def passes(encode: Callable[..., Tensor]) -> list[Call]:
        leaf = table.detach().requires_grad_()
        return [
            partial(encode, x, table, offsets, growth, _BASE_RESOLUTION),
            lambda: torch.autograd.grad(encode(x, leaf, offsets, growth, _BASE_RESOLUTION), leaf, gradient),
        ]

    for index, (ours, rival) in enumerate(zip(passes(ops.hashgrid), passes(plain.hashgrid), strict=True)):
        time = milliseconds(ours, device)
        cells = [workload.name, _PASSES[index], f"{time:.4g}", f"{peak_mib(ours, device):.1f}"]
        if device.type == "cuda":
            others = kernel_milliseconds(ours), workload.stylenerf_ms[index], workload.tiny_cuda_nn_ms[index]
            yield [*cells, *(f"{value:.3g}" for value in others)]
        else:
            peer = milliseconds(rival, device)
            yield [*cells, f"{peer:.4g}", f"{peer / time:.1f}"]
