"""Workloads for MVP: a head of overlapping boxes, and a generated object that is marched in tiny steps."""

import math
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from benchmarks.measure import make_passes
from benchmarks.roofline import Flops, count_touched_words, count_words, minimum_work
from benchmarks.workload import Builders, Peer, Workload, to_tensors
from renderkit import ops
from renderkit.compat.mvp import compute_raydirs, mvpraymarch

Floats = NDArray[Any]

_PEER = partial(Peer, "MVP", "d758f53")
_PEERS = {
    "head_4k": _PEER((3.16, 16.0), 528),
    "head_4k_warp": _PEER((3.92, 25.1), 552),
    "head_16k": _PEER((4.01, 15.6), 273),
    "head_16k_warp": _PEER((4.79, 22.4), 369),
    "object_2k": _PEER((56.1, 264), 36),
}
# Per sample, counted in csrc/mvp/math.h. Forward: the position 6, the fade 13, the cell 9, seven lerps of
# four channels 56, the sums 9. Backward: the value's gradient 11, the corners' weights 12, their gradients
# 64, the position's 31, the pose's 9. A warp adds a cell and lerps of three channels, 51, and their
# gradients, 78.
_SAMPLE_FLOPS, _WARPED_SAMPLE_FLOPS = Flops(93, 127), Flops(93 + 51, 127 + 78)
_WARP_SIDE = 8
# The samples are counted on an image this many times smaller on each side.
_DOWNSCALE = 8


@dataclass(frozen=True)
class MvpScene:
    """Volumetric primitives, with the camera and the step size that they are marched with."""

    arrays: list[Floats]
    """Positions, rotations, inverse scales, the template, and optionally the warp."""
    distance: float
    focal: float
    side: int
    """The width and height of the image, in pixels."""
    step: float

    def camera(self, device: torch.device) -> ops.Camera:
        """A camera that looks at the origin from a little above and to one side."""
        forward = np.array([0.35, 0.2, 1.0]) / np.linalg.norm([0.35, 0.2, 1.0])
        right = _normalize(np.cross([0.0, 1.0, 0.0], forward))
        viewmat = np.eye(4)
        viewmat[:3, :3], viewmat[2, 3] = [right, np.cross(forward, right), forward], self.distance
        intrinsics = [[self.focal, 0, self.side / 2], [0, self.focal, self.side / 2], [0, 0, 1]]
        pose, K = to_tensors(device, viewmat, intrinsics)
        return ops.Camera(pose, K, self.side, self.side)


def _normalize(vectors: Floats) -> Floats:
    unit: Floats = vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
    return unit


def _voxel_grid(side: int) -> Floats:
    """Each voxel's (x, y, z) in its box's coordinates, from -1 to 1."""
    axis = np.linspace(-1, 1, side, dtype=np.float32)
    return np.stack(np.meshgrid(axis, axis, axis, indexing="ij")[::-1], -1)


def _voxel_positions(positions: Floats, rotations: Floats, half_extents: Floats, side: int) -> Floats:
    axes = (rotations * half_extents[:, None]).transpose(0, 2, 1).astype(np.float32)
    world: Floats = _voxel_grid(side).reshape(1, -1, 3) @ axes + positions[:, None].astype(np.float32)
    return world


def _template(rng: np.random.Generator, density: Floats, side: int) -> Floats:
    """RGBA voxels: random colours, and the density varied by up to a quarter."""
    template = rng.random((*density.shape, 4), dtype=np.float32)
    template[..., 3] = density * (0.75 + 0.5 * template[..., 3])
    return template.reshape(-1, side, side, side, 4)


def _on_sphere(y: Floats, angle: Floats) -> Floats:
    ring = np.sqrt(1 - y * y)
    return np.stack([ring * np.cos(angle), y, ring * np.sin(angle)], -1)


def head(rows: int, side: int, half_size: float, warp: bool) -> MvpScene:
    """An ellipsoid of `rows`² overlapping boxes, the size of a head.

    One unit is 256 mm, and a step is 1 mm. The inside is dense, so most rays saturate in the front boxes.
    """
    rng, count, semi_axes = np.random.default_rng(0), rows * rows, np.array([0.31, 0.45, 0.39], np.float32)
    v, u = (np.indices((rows, rows)).reshape(2, -1) + rng.uniform(0.2, 0.8, (2, count))) / rows
    angle = 2 * np.pi * u
    unit = _on_sphere(2 * v - 1, angle)
    normal = _normalize(unit / semi_axes + rng.normal(0, 0.3, (count, 3)))
    north = _normalize(np.cross(normal, np.stack([-np.sin(angle), np.zeros(count), np.cos(angle)], -1)))
    positions, rotations = unit * semi_axes, np.stack([np.cross(north, normal), north, normal], -1)
    half_extents = half_size * rng.uniform(0.5, 1.0, (count, 3))
    signed_distance = 0.38 * (
        np.linalg.norm(_voxel_positions(positions, rotations, half_extents, side) / semi_axes, axis=-1) - 1
    )
    arrays = [
        positions,
        rotations,
        1 / half_extents,
        _template(rng, 60 * (1 - np.tanh(signed_distance / 0.01)), side),
    ]
    if warp:
        noise = rng.standard_normal((count, *[_WARP_SIDE] * 3, 3), dtype=np.float32)
        arrays.append(_voxel_grid(_WARP_SIDE) + 0.05 * noise)
    return MvpScene(arrays, distance=3.9, focal=4000, side=1024, step=1 / 256)


def generated_object(count: int = 2048, side: int = 8) -> MvpScene:
    """A thin shell of axis-aligned cubes in random order, with 3DTopia-XL's preview step and camera."""
    rng = np.random.default_rng(0)
    index = rng.permutation(count) + 0.5
    positions = 0.7 * _on_sphere(2 * index / count - 1, np.pi * (3 - np.sqrt(5)) * index)
    rotations = np.tile(np.eye(3), (count, 1, 1))
    half_extents = rng.uniform(0.045, 0.06, (count, 1)).repeat(3, 1)
    signed_distance = (
        np.linalg.norm(_voxel_positions(positions, rotations, half_extents, side), axis=-1) - 0.7
    )
    template = _template(rng, 255 * np.exp(-((signed_distance / 0.005) ** 2)), side)
    return MvpScene(
        [positions, rotations, 1 / half_extents, template], distance=5, focal=1042.5, side=512, step=1e-4
    )


@lru_cache(1)
def make_scene(name: str) -> MvpScene:
    if name == "object_2k":
        return generated_object()
    return head(*((64, 16, 1 / 32) if "_4k" in name else (128, 8, 1 / 50)), name.endswith("_warp"))


def _count_samples(arrays: list[Tensor], camera: ops.Camera, step: float) -> float:
    """Counts the samples that the camera's rays take before they saturate.

    Bisection finds where each ray ends. Up to there, the alpha of a faint, uniform density counts samples.
    """
    origins, directions, t_ranges = _generate_rays(camera)
    low, high = t_ranges.unbind(-1)

    def alpha(template: Tensor, end: Tensor, **options: Any) -> Tensor:
        rays = ops.Rays(origins, directions, torch.stack([t_ranges[..., 0], end], -1))
        return ops.mvp(arrays[0], arrays[1], arrays[2], template, rays, step, **options).alpha

    for _ in range(math.ceil(math.log2(4 / step))):
        middle = (low + high) / 2
        saturated = alpha(arrays[3], middle, warp=arrays[4] if arrays[4:] else None) == 1
        low, high = torch.where(saturated, low, middle), torch.where(saturated, middle, high)
    faint = 2.0**-20
    counter = torch.full_like(arrays[3][:, :1, :1, :1], faint / step)
    return alpha(counter, high, fade_scale=0).sum(dtype=torch.float64).item() / faint


def _generate_rays(camera: ops.Camera) -> tuple[Tensor, Tensor, Tensor]:
    rotation, intrinsics = camera.viewmat[None, :3, :3], camera.K[None]
    center = -camera.viewmat[None, :3, 3] @ rotation[0]
    focal, principal = intrinsics.diagonal(dim1=1, dim2=2)[:, :2], intrinsics[:, :2, 2] - 0.5
    return compute_raydirs(center, rotation, focal, principal, (camera.width, camera.height), 1)


def build(name: str, compat: bool, device: torch.device) -> Workload:
    """A ray-marching workload, through the op or through `compat.mvp` with precomputed rays.

    Its floor reads every pose, the voxels that a sample touches and any rays, and writes the image.
    """
    scene = make_scene(name)
    camera, step = scene.camera(device), scene.step
    inputs = to_tensors(device, *scene.arrays)
    coarse = camera._replace(
        K=camera.K / _DOWNSCALE, width=scene.side // _DOWNSCALE, height=scene.side // _DOWNSCALE
    )
    samples = _count_samples(inputs, coarse, step) * _DOWNSCALE**2
    if compat:
        inputs = [array[None] for array in inputs]
    positions, rotations, inverse_scales, template, *warps = (array.requires_grad_() for array in inputs)
    poses, warp = (positions, rotations, inverse_scales), warps[0] if warps else None
    rays = _generate_rays(camera) if compat else ()

    def render() -> Tensor:
        if not rays:
            return ops.mvp(*poses, template, camera, step, warp, volume_radius=1).color
        origins, directions, t_ranges = rays
        return mvpraymarch(origins, directions, step, t_ranges, poses, template, warp, algo=len(warps))

    image = render()
    words = count_words(*poses, *rays, image) + count_touched_words(image, [template, *warps])
    work = minimum_work(
        words, count_words(image, *inputs), samples, _WARPED_SAMPLE_FLOPS if warps else _SAMPLE_FLOPS
    )
    size = f"{len(scene.arrays[0]):,} of {template.shape[-2]}³, {scene.side}x{scene.side}"
    return Workload(size, make_passes(inputs, render), work, [_PEERS[name]], samples)


WORKLOADS: Builders = {
    f"mvp_{name}{'_compat' * compat}": partial(build, name, compat)
    for name in _PEERS
    for compat in (False, True)
}
