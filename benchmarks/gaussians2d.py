"""Workloads for 2D Gaussians."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from benchmarks.measure import Case, Peer, Workload
from renderkit import ops
from renderkit.compat import gsasr

_GSASR, _GAUSSIAN_IMAGE = "GSASR 9d2eb64", "GaussianImage d53393b"


def _leaves(device: torch.device, *arrays: NDArray[Any]) -> list[Tensor]:
    return [torch.tensor(array, dtype=torch.float32, device=device, requires_grad=True) for array in arrays]


def _sigmoid(x: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.asarray(1 / (1 + np.exp(-x)))


def super_resolution(low_res: int, scale: int, dmax: float, device: torch.device) -> Case:
    """Like a super-resolution decoder's output: a jittered lattice of 16 Gaussians to an input pixel."""
    rng = np.random.default_rng(0)
    side, size = 4 * low_res, scale * low_res
    count = side * side
    axis = (2 * np.arange(side) + 1) / side - 1
    coords = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(count, 2) + rng.normal(
        0, 1 / side, (count, 2)
    )
    sigma_pixels = _sigmoid(rng.normal(-0.5, 0.7, (count, 2))) * scale / 1.2
    rho = np.tanh(rng.normal(0, 0.5, (count, 1)))
    sigmas = np.concatenate([sigma_pixels * 2 / (size - 1), rho], axis=1)
    colors = rng.random((count, 3)) * _sigmoid(rng.normal(-2.5, 0.7, (count, 1)))
    inputs = _leaves(device, sigmas, coords, colors)
    render: Callable[..., Tensor] = gsasr.gaussiansplatting_render
    pairs = math.pi * 5**2 * (sigma_pixels.prod(1) * np.sqrt(1 - rho[:, 0] ** 2)).sum()
    return Case(inputs, [partial(render, *inputs, image_size=(size, size), dmax=dmax)], pairs)


def image_fit(count: int, height: int, width: int, device: torch.device) -> Case:
    """Like a fitted picture: Gaussians in random order, about as wide as their spacing."""
    rng = np.random.default_rng(0)
    spacing = math.sqrt(height * width / count)
    diagonal = 0.55 * spacing * rng.lognormal(0, 0.35, (count, 2))
    cholesky = np.stack([diagonal[:, 0], rng.normal(0, 0.3 * spacing, count), diagonal[:, 1]], axis=1)
    means = (rng.uniform(-1, 1, (count, 2)) + 1) / 2 * (width, height) + 0.5
    inputs = _leaves(device, means, cholesky, rng.normal(0.22, 0.2, (count, 3)))
    pairs = math.pi * 2 * math.log(255) * diagonal.prod(1).sum()
    render: Callable[..., Tensor] = ops.gaussians2d
    return Case(inputs, [partial(render, *inputs, width=width, height=height)], pairs)


WORKLOADS = [
    Workload("sr_train_192", partial(super_resolution, 48, 4, 0.5), Peer(_GSASR, 13.9, 28.6)),
    Workload("sr_x4_720", partial(super_resolution, 180, 4, 0.1), Peer(_GSASR, 104, 462)),
    Workload("sr_x12_720", partial(super_resolution, 60, 12, 0.1), Peer(_GSASR, 12.5, 92.1)),
    Workload("fit_9k", partial(image_fit, 9_000, 512, 768), Peer(_GAUSSIAN_IMAGE, 0.32, 0.96, 10)),
    Workload("fit_70k", partial(image_fit, 70_000, 512, 768), Peer(_GAUSSIAN_IMAGE, 0.35, 0.96, 17)),
    Workload("fit_4k_1m", partial(image_fit, 1_000_000, 2160, 3840), Peer(_GAUSSIAN_IMAGE, 2.15, 5.64, 308)),
]
