"""Workloads for 2D Gaussians: super-resolution and image fitting."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from benchmarks.measure import make_passes
from benchmarks.roofline import Flops, count_words, minimum_work
from benchmarks.tables import format_count
from benchmarks.workload import Builders, Peer, Workload, to_tensors
from renderkit import ops
from renderkit.compat import gsasr
from renderkit.ops.gaussians2d import DEFAULT_CUTOFF

_GSASR, _GAUSSIAN_IMAGE = partial(Peer, "GSASR", "9d2eb64"), partial(Peer, "GaussianImage", "d53393b")

# Per (Gaussian, pixel) pair, counted in csrc/gaussians2d/math.h. Forward: the weight along a row 5, the
# colour 6. Backward: adding the pixel to the Gaussian's gradient sums 22.
_PAIR_FLOPS = Flops(11, 22)

Floats = NDArray[Any]


def _estimate_pairs(
    means: Floats, cholesky: Floats, cutoff: float, size: tuple[int, int], window: float = math.inf
) -> float:
    """Estimates the (Gaussian, pixel) pairs inside the image and the window. Lengths are in pixels.

    An ellipse's area counts if one random point in it is inside.
    """
    radius_squared, angle_fraction = np.random.default_rng(0).random((2, len(means)))
    p, r = (
        cutoff
        * np.sqrt(radius_squared)
        * [np.cos(2 * np.pi * angle_fraction), np.sin(2 * np.pi * angle_fraction)]
    )
    l11, l21, l22 = cholesky.T
    offsets = np.stack([l11 * p, l21 * p + l22 * r], axis=1)
    inside = ((means + offsets > 0) & (means + offsets < size) & (abs(offsets) <= window)).all(1)
    return float(np.pi * cutoff**2 * (l11 * l22)[inside].sum())


def _build(
    render: Callable[..., Tensor],
    arrays: list[Floats],
    size: tuple[int, int],
    pairs: float,
    peer: Peer,
    device: torch.device,
) -> Workload:
    """A workload of these Gaussians. Its floor reads every Gaussian and writes the image."""
    inputs = to_tensors(device, *arrays)
    words = count_words(*inputs) + 3 * math.prod(size)
    passes, work = (
        make_passes(inputs, partial(render, *inputs)),
        minimum_work(words, words, pairs, _PAIR_FLOPS),
    )
    return Workload(f"{format_count(len(inputs[0]))}, {size[0]}x{size[1]}", passes, work, [peer], pairs)


def _sigmoid(x: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.asarray(1 / (1 + np.exp(-x)))


def super_resolution(low_res: int, scale: int, dmax: float, peer: Peer, device: torch.device) -> Workload:
    """Gaussians like a super-resolution decoder's: a jittered lattice of 16 per input pixel."""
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
    cholesky = sigma_pixels[:, [0, 1, 1]] * np.hstack([np.ones_like(rho), rho, np.sqrt(1 - rho**2)])
    pixels_per_ndc = (size - 1) / 2
    pairs = _estimate_pairs(
        (coords + 1) * pixels_per_ndc + 0.5, cholesky, 5, (size, size), dmax * pixels_per_ndc
    )
    render = partial(gsasr.gaussiansplatting_render, image_size=(size, size), dmax=dmax)
    return _build(render, [sigmas, coords, colors], (size, size), pairs, peer, device)


def image_fit(count: int, height: int, width: int, peer: Peer, device: torch.device) -> Workload:
    """Gaussians like a fitted image's: in random order, and about as wide as their spacing."""
    rng = np.random.default_rng(0)
    spacing = math.sqrt(height * width / count)
    diagonal = 0.55 * spacing * rng.lognormal(0, 0.35, (count, 2))
    cholesky = np.stack([diagonal[:, 0], rng.normal(0, 0.3 * spacing, count), diagonal[:, 1]], axis=1)
    means = (rng.uniform(-1, 1, (count, 2)) + 1) / 2 * (width, height) + 0.5
    arrays = [means, cholesky, rng.normal(0.22, 0.2, (count, 3))]
    pairs = _estimate_pairs(means, cholesky, DEFAULT_CUTOFF, (width, height))
    render = partial(ops.gaussians2d, width=width, height=height)
    return _build(render, arrays, (width, height), pairs, peer, device)


WORKLOADS: Builders = {
    "sr_train_192": partial(super_resolution, 48, 4, 0.5, _GSASR((13.9, 28.6))),
    "sr_x4_720": partial(super_resolution, 180, 4, 0.1, _GSASR((104, 462))),
    "sr_x12_720": partial(super_resolution, 60, 12, 0.1, _GSASR((12.5, 92.1))),
    "fit_9k": partial(image_fit, 9_000, 512, 768, _GAUSSIAN_IMAGE((0.32, 0.96), 10)),
    "fit_70k": partial(image_fit, 70_000, 512, 768, _GAUSSIAN_IMAGE((0.35, 0.96), 17)),
    "fit_4k_1m": partial(image_fit, 1_000_000, 2160, 3840, _GAUSSIAN_IMAGE((2.15, 5.64), 308)),
}
