"""Workloads for MVP: a head of overlapping boxes, and a generated object that is marched in tiny steps."""

import math
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from benchmarks.floors import Cost, both_works, words_in, words_touched
from benchmarks.meter import both_passes
from benchmarks.workload import Case, Peer, Workloads, tensors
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
# From csrc/mvp/math.h. Forward: the place 6, the fade 13, the cell 9, seven blends of four channels 56, the
# sums 9. Backward: the value's gradient 11, the corners' weights 12, their gradients 64, the place's 31, the
# pose's 9. A warp adds a cell and blends of three channels, 51, and their gradients, 78.
_SAMPLE, _WARPED_SAMPLE = Cost(93, 127), Cost(93 + 51, 127 + 78)
_WARP_SIDE = 8
# The samples are counted on a picture this many times smaller.
_COARSER = 8


@dataclass(frozen=True)
class Scene:
    arrays: list[Floats]
    """Positions, rotations, inverse scales, the template, and perhaps the warp."""
    distance: float
    focal: float
    side: int
    step: float

    def camera(self, device: torch.device) -> ops.Camera:
        """It looks at the origin from a little above and to one side."""
        forward = np.array([0.35, 0.2, 1.0]) / np.linalg.norm([0.35, 0.2, 1.0])
        right = _unit(np.cross([0.0, 1.0, 0.0], forward))
        viewmat = np.eye(4)
        viewmat[:3, :3], viewmat[2, 3] = [right, np.cross(forward, right), forward], self.distance
        intrinsics = [[self.focal, 0, self.side / 2], [0, self.focal, self.side / 2], [0, 0, 1]]
        pose, lens = tensors(device, viewmat, intrinsics)
        return ops.Camera(pose, lens, self.side, self.side)


def _unit(vectors: Floats) -> Floats:
    unit: Floats = vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
    return unit


def _lattice(side: int) -> Floats:
    """Each voxel's (x, y, z) in its box."""
    axis = np.linspace(-1, 1, side, dtype=np.float32)
    return np.stack(np.meshgrid(axis, axis, axis, indexing="ij")[::-1], -1)


def _voxel_places(positions: Floats, rotations: Floats, halves: Floats, side: int) -> Floats:
    axes = (rotations * halves[:, None]).transpose(0, 2, 1).astype(np.float32)
    places: Floats = _lattice(side).reshape(1, -1, 3) @ axes + positions[:, None].astype(np.float32)
    return places


def _template(random: np.random.Generator, density: Floats, side: int) -> Floats:
    """Noisy colours, and the density varied by up to a quarter."""
    template = random.random((*density.shape, 4), dtype=np.float32)
    template[..., 3] = density * (0.75 + 0.5 * template[..., 3])
    return template.reshape(-1, side, side, side, 4)


def _on_sphere(y: Floats, angle: Floats) -> Floats:
    ring = np.sqrt(1 - y * y)
    return np.stack([ring * np.cos(angle), y, ring * np.sin(angle)], -1)


def head(rows: int, side: int, half_size: float, warp: bool) -> Scene:
    """One unit is 256 mm, and a step is 1 mm. The inside is dense, so most rays end in the front boxes."""
    random, count, semi_axes = np.random.default_rng(0), rows * rows, np.array([0.31, 0.45, 0.39], np.float32)
    v, u = (np.indices((rows, rows)).reshape(2, -1) + random.uniform(0.2, 0.8, (2, count))) / rows
    angle = 2 * np.pi * u
    unit = _on_sphere(2 * v - 1, angle)
    normal = _unit(unit / semi_axes + random.normal(0, 0.3, (count, 3)))
    north = _unit(np.cross(normal, np.stack([-np.sin(angle), np.zeros(count), np.cos(angle)], -1)))
    positions, rotations = unit * semi_axes, np.stack([np.cross(north, normal), north, normal], -1)
    halves = half_size * random.uniform(0.5, 1.0, (count, 3))
    outside = 0.38 * (
        np.linalg.norm(_voxel_places(positions, rotations, halves, side) / semi_axes, axis=-1) - 1
    )
    arrays = [positions, rotations, 1 / halves, _template(random, 60 * (1 - np.tanh(outside / 0.01)), side)]
    if warp:
        noise = random.standard_normal((count, *[_WARP_SIDE] * 3, 3), dtype=np.float32)
        arrays.append(_lattice(_WARP_SIDE) + 0.05 * noise)
    return Scene(arrays, distance=3.9, focal=4000, side=1024, step=1 / 256)


def generated_object(count: int = 2048, side: int = 8) -> Scene:
    """Upright cubes in random order on a thin skin, with the step and the camera of 3DTopia-XL's previews."""
    random = np.random.default_rng(0)
    index = random.permutation(count) + 0.5
    positions = 0.7 * _on_sphere(2 * index / count - 1, np.pi * (3 - np.sqrt(5)) * index)
    rotations, halves = (
        np.tile(np.eye(3), (count, 1, 1)),
        random.uniform(0.045, 0.06, (count, 1)).repeat(3, 1),
    )
    outside = np.linalg.norm(_voxel_places(positions, rotations, halves, side), axis=-1) - 0.7
    template = _template(random, 255 * np.exp(-((outside / 0.005) ** 2)), side)
    return Scene([positions, rotations, 1 / halves, template], distance=5, focal=1042.5, side=512, step=1e-4)


@lru_cache(1)
def make(name: str) -> Scene:
    if name == "object_2k":
        return generated_object()
    return head(*((64, 16, 1 / 32) if "_4k" in name else (128, 8, 1 / 50)), name.endswith("_warp"))


def _samples(arrays: list[Tensor], camera: ops.Camera, step: float) -> float:
    """Bisects for where each ray ends. Up to there, the alpha of a faint, even density counts samples."""
    origins, directions, spans = _rays(camera)
    low, high = spans.unbind(-1)

    def alpha(template: Tensor, end: Tensor, **options: Any) -> Tensor:
        rays = ops.Rays(origins, directions, torch.stack([spans[..., 0], end], -1))
        return ops.mvp(arrays[0], arrays[1], arrays[2], template, rays, step, **options).alpha

    for _ in range(math.ceil(math.log2(4 / step))):
        middle = (low + high) / 2
        ended = alpha(arrays[3], middle, warp=arrays[4] if arrays[4:] else None) == 1
        low, high = torch.where(ended, low, middle), torch.where(ended, middle, high)
    faint = 2.0**-20
    counter = torch.full_like(arrays[3][:, :1, :1, :1], faint / step)
    return alpha(counter, high, fade_scale=0).sum(dtype=torch.float64).item() / faint


def _rays(camera: ops.Camera) -> tuple[Tensor, Tensor, Tensor]:
    rotation, lens = camera.viewmat[None, :3, :3], camera.K[None]
    centre = -camera.viewmat[None, :3, 3] @ rotation[0]
    focal, principal = lens.diagonal(dim1=1, dim2=2)[:, :2], lens[:, :2, 2] - 0.5
    return compute_raydirs(centre, rotation, focal, principal, (camera.width, camera.height), 1)


def build(name: str, compat: bool, device: torch.device) -> Case:
    """The floor reads every pose, the voxels that a sample touches, and any rays. It writes the picture."""
    scene = make(name)
    camera, step = scene.camera(device), scene.step
    inputs = tensors(device, *scene.arrays)
    coarse = camera._replace(
        K=camera.K / _COARSER, width=scene.side // _COARSER, height=scene.side // _COARSER
    )
    samples = _samples(inputs, coarse, step) * _COARSER**2
    if compat:
        inputs = [array[None] for array in inputs]
    positions, rotations, inverse_scales, template, *warps = (array.requires_grad_() for array in inputs)
    poses, warp = (positions, rotations, inverse_scales), warps[0] if warps else None
    rays = _rays(camera) if compat else ()

    def render() -> Tensor:
        if not rays:
            return ops.mvp(*poses, template, camera, step, warp, volume_radius=1).color
        origins, directions, spans = rays
        return mvpraymarch(origins, directions, step, spans, poses, template, warp, algo=len(warps))

    picture = render()
    words = words_in(*poses, *rays, picture) + words_touched(picture, [template, *warps])
    works = both_works(words, words_in(picture, *inputs), samples, _WARPED_SAMPLE if warps else _SAMPLE)
    size = f"{len(scene.arrays[0]):,} of {template.shape[-2]}³, {scene.side}x{scene.side}"
    return Case(size, both_passes(inputs, render), works, [_PEERS[name]], samples)


WORKLOADS: Workloads = {
    f"mvp_{name}{'_compat' * compat}": partial(build, name, compat)
    for name in _PEERS
    for compat in (False, True)
}
