"""Workloads for spheres and points: a bumpy spherical surface, which covers about 60% of 1024x1024 pixels."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from benchmarks.measure import make_passes
from benchmarks.roofline import Flops, count_words, minimum_work
from benchmarks.tables import format_count
from benchmarks.workload import Builders, Peer, Workload, to_tensors
from renderkit import ops
from renderkit.compat import pytorch3d

_SIDE = 1024
_IMAGE_WORDS = 3 * _SIDE**2
_COUNTS = {"100k": 100_000, "1m": 1_000_000}
_GAMMAS = {"sharp": 1e-4, "soft": 1e-1}
_POINT_RADII = {"100k": 5.12, "1m": 1.536}

_PULSAR, _PYTORCH3D = partial(Peer, "Pulsar", "9381c40"), partial(Peer, "PyTorch3D", "9381c40")
_SPHERE_PEERS = {
    ("100k", "sharp"): _PULSAR((4.43, 7.12), 155),
    ("100k", "soft"): _PULSAR((5.95, 8.19), 155),
    ("1m", "sharp"): _PULSAR((12.0, 15.6), 369),
    ("1m", "soft"): _PULSAR((19.2, 22.3), 369),
}
_POINT_PEERS = {"100k": _PYTORCH3D((9.0, 12.2), 309), "1m": _PYTORCH3D((40.8, 44.1), 385)}

# Per ray-sphere hit, counted in csrc/spheres/math.h. Forward: the intersection 22, its weight 7, the
# colour 6. Backward: the weight's gradient 6, the colour's 6, the intersection's 22, its sums 9.
_HIT_FLOPS = Flops(35, 43)
# Per fragment, counted in csrc/points/math.h. Forward: the distance 5, alpha and its sum 3, the colour 6.
# Backward: alpha's gradient 7, the colour's 6, the centre's 4.
_FRAGMENT_FLOPS = Flops(14, 17)


def _sample_surface(rng: np.random.Generator, count: int) -> ArrayLike:
    """Points on a bumpy unit sphere, in random order and with a little of a scanner's noise."""
    unit = rng.standard_normal((count, 3))
    unit /= np.linalg.norm(unit, axis=-1, keepdims=True)
    bumps = np.sin(5 * unit[:, 0]) * np.sin(4 * unit[:, 1] + 1) * np.sin(6 * unit[:, 2] + 2)
    positions: ArrayLike = unit * (1 + 0.12 * bumps + rng.normal(0, 0.002, count))[:, None]
    return positions


def _camera(device: torch.device) -> ops.Camera:
    cos, sin, focal = np.cos(0.4), np.sin(0.4), 1.22 * _SIDE
    viewmat, intrinsics = to_tensors(
        device,
        [[cos, 0, sin, 0], [0, 1, 0, 0], [-sin, 0, cos, 3], [0, 0, 0, 1]],
        [[focal, 0, _SIDE / 2], [0, focal, _SIDE / 2], [0, 0, 1]],
    )
    return ops.Camera(viewmat, intrinsics, _SIDE, _SIDE)


def build_spheres(size: str, blend: str, device: torch.device) -> Workload:
    """A workload of spheres, whose radii shrink with the count so that a pixel has about 20 hits.

    A soft blend needs them all. A sharp one's floor has one hit for each covered pixel, and reads no colours,
    as most weights vanish.
    """
    rng, count, camera = np.random.default_rng(0), _COUNTS[size], _camera(device)
    positions, radii, features, opacities, background = inputs = to_tensors(
        device,
        _sample_surface(rng, count),
        4.5 / np.sqrt(count) * rng.uniform(0.75, 1.25, count),
        rng.random((count, 3), dtype=np.float32),
        rng.uniform(1.0 if blend == "sharp" else 0.5, 1.0, count),
        np.ones(3),
    )
    depths = positions @ camera.viewmat[2, :3] + camera.viewmat[2, 3]
    pairs = torch.pi * (radii * camera.K[0, 0] / depths).square().sum().item()

    def render() -> ops.Frame:
        return ops.spheres(positions, radii, features, camera, opacities, background, _GAMMAS[blend], 1, 5)

    hits, words_read = pairs, count_words(*inputs)
    if blend == "sharp":
        hits, words_read = int(render().alpha.count_nonzero()), count_words(positions, radii, opacities)
    work = minimum_work(words_read + _IMAGE_WORDS, _IMAGE_WORDS + count_words(*inputs[:4]), hits, _HIT_FLOPS)
    passes = make_passes(inputs[:4], lambda: render().color)
    return Workload(
        f"{format_count(count)}, {_SIDE}x{_SIDE}", passes, work, [_SPHERE_PEERS[size, blend]], pairs
    )


def _pytorch3d_render(
    positions: Tensor, features: Tensor, radius: float, camera: ops.Camera
) -> Callable[[], Tensor]:
    """The same image by `PointsRenderer`, with new `Pointclouds` in each call as in an optimisation."""
    flip, scale = positions.new_tensor([-1, -1, 1]), _SIDE / 2
    R, T = camera.viewmat[:3, :3].T * flip, camera.viewmat[:3, 3] * flip
    cameras = pytorch3d.PerspectiveCameras(camera.K[0, 0] / scale, R=R, T=T, device=positions.device)
    settings = pytorch3d.PointsRasterizationSettings(_SIDE, radius / scale)
    renderer = pytorch3d.PointsRenderer(
        pytorch3d.PointsRasterizer(cameras, settings), pytorch3d.AlphaCompositor()
    )
    return lambda: renderer(pytorch3d.Pointclouds([positions], features=[features]))


def build_points(size: str, mode: str, device: torch.device, *, compat: bool = False) -> Workload:
    """A workload of points. Its floor has only the fragments that pixels keep, and their points' colours."""
    rng, count, radius = np.random.default_rng(0), _COUNTS[size], _POINT_RADII[size]
    camera = _camera(device)
    inputs = to_tensors(device, _sample_surface(rng, count), rng.random((count, 3), dtype=np.float32))
    positions, features = inputs
    indices = ops.points(positions, radius, features, camera, mode, return_fragments=True)[1].idx
    hits = indices[indices >= 0]
    words_read = count_words(positions) + 3 * len(hits.unique())
    work = minimum_work(
        words_read + _IMAGE_WORDS, _IMAGE_WORDS + count_words(*inputs), len(hits), _FRAGMENT_FLOPS
    )
    if compat:
        passes = make_passes(inputs, _pytorch3d_render(positions, features, radius, camera))
    else:
        passes = make_passes(inputs, lambda: ops.points(positions, radius, features, camera, mode).color)
    pairs = count * np.pi * radius**2
    return Workload(f"{format_count(count)}, {_SIDE}x{_SIDE}", passes, work, [_POINT_PEERS[size]], pairs)


SPHERE_WORKLOADS: Builders = {
    f"spheres_{size}_{blend}": partial(build_spheres, size, blend) for size, blend in _SPHERE_PEERS
}
POINT_WORKLOADS: Builders = {
    f"points_{size}_{mode}": partial(build_points, size, mode)
    for size in _COUNTS
    for mode in ("alpha", "norm")
} | {f"points_{size}_compat": partial(build_points, size, "alpha", compat=True) for size in _COUNTS}
