"""Workloads for spheres and points: a bumpy ball of them, which covers about 60% of 1024x1024 pixels."""

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from benchmarks.measure import Case, Peer, Workload
from renderkit import ops

_SIDE = 1024
_COUNTS = {"100k": 100_000, "1m": 1_000_000}
_GAMMAS = {"sharp": 1e-4, "soft": 1e-1}
_POINT_RADII = {"100k": 5.12, "1m": 1.536}

_PULSAR, _POINTS = "Pulsar, PyTorch3D 9381c40", "PyTorch3D 9381c40"
_SPHERE_PEERS = {
    ("100k", "sharp"): Peer(_PULSAR, 4.43, 7.12, 155),
    ("100k", "soft"): Peer(_PULSAR, 5.95, 8.19, 155),
    ("1m", "sharp"): Peer(_PULSAR, 12.0, 15.6, 369),
    ("1m", "soft"): Peer(_PULSAR, 19.2, 22.3, 369),
}
_POINT_PEERS = {"100k": Peer(_POINTS, 9.0, 12.2, 309), "1m": Peer(_POINTS, 40.8, 44.1, 385)}


def _surface(random: np.random.Generator, count: int) -> ArrayLike:
    """In random order, with a little of a scanner's noise."""
    unit = random.standard_normal((count, 3))
    unit /= np.linalg.norm(unit, axis=-1, keepdims=True)
    bumps = np.sin(5 * unit[:, 0]) * np.sin(4 * unit[:, 1] + 1) * np.sin(6 * unit[:, 2] + 2)
    positions: ArrayLike = unit * (1 + 0.12 * bumps + random.normal(0, 0.002, count))[:, None]
    return positions


def _tensors(device: torch.device, *arrays: Any) -> list[Tensor]:
    return [torch.tensor(array, dtype=torch.float32, device=device) for array in arrays]


def _camera(device: torch.device) -> ops.Camera:
    cos, sin, focal = np.cos(0.4), np.sin(0.4), 1.22 * _SIDE
    viewmat, intrinsics = _tensors(
        device,
        [[cos, 0, sin, 0], [0, 1, 0, 0], [-sin, 0, cos, 3], [0, 0, 0, 1]],
        [[focal, 0, _SIDE / 2], [0, focal, _SIDE / 2], [0, 0, 1]],
    )
    return ops.Camera(viewmat, intrinsics, _SIDE, _SIDE)


def build_spheres(size: str, blend: str, device: torch.device) -> Case:
    """Radii shrink with the count, so that a pixel has about 20 hits."""
    random, count, camera = np.random.default_rng(0), _COUNTS[size], _camera(device)
    positions, radii, features, opacities, background = inputs = _tensors(
        device,
        _surface(random, count),
        4.5 / np.sqrt(count) * random.uniform(0.75, 1.25, count),
        random.random((count, 3), dtype=np.float32),
        random.uniform(1.0 if blend == "sharp" else 0.5, 1.0, count),
        np.ones(3),
    )
    depths = positions @ camera.viewmat[2, :3] + camera.viewmat[2, 3]
    pairs = torch.pi * (radii * camera.K[0, 0] / depths).square().sum().item()

    def render() -> Tensor:
        return ops.spheres(
            positions, radii, features, camera, opacities, background, _GAMMAS[blend], 1, 5
        ).color

    return Case([tensor.requires_grad_() for tensor in inputs[:4]], [render], pairs)


def build_points(size: str, mode: str, device: torch.device) -> Case:
    random, count, radius, camera = (
        np.random.default_rng(0),
        _COUNTS[size],
        _POINT_RADII[size],
        _camera(device),
    )
    inputs = _tensors(device, _surface(random, count), random.random((count, 3), dtype=np.float32))
    positions, features = (tensor.requires_grad_() for tensor in inputs)
    return Case(
        inputs,
        [lambda: ops.points(positions, radius, features, camera, mode).color],
        count * np.pi * radius**2,
    )


WORKLOADS = [
    *(
        Workload(f"spheres_{size}_{blend}", partial(build_spheres, size, blend), peer)
        for (size, blend), peer in _SPHERE_PEERS.items()
    ),
    *(
        Workload(f"points_{size}_{mode}", partial(build_points, size, mode), peer)
        for size, peer in _POINT_PEERS.items()
        for mode in ("alpha", "norm")
    ),
]
