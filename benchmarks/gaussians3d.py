"""Workloads for 3D Gaussians: harmonics of degree 3, through the op and through gsplat's call."""

from collections.abc import Callable
from functools import lru_cache, partial

import torch
from torch import Tensor

from benchmarks import splat_scenes
from benchmarks.measure import Case, Peer, Workload
from renderkit import ops
from renderkit.compat.gsplat import rasterization

_GSPLAT = "gsplat 1.5.3 or 1.6, the faster"
_PEERS = {
    "object_100k": Peer(_GSPLAT, 0.69, 2.13, 38),
    "room_1m": Peer(_GSPLAT, 1.63, 4.93, 313),
    "garden_5m": Peer(_GSPLAT, 3.79, 11.09, 1459),
}

# Colour and alpha, which is what gsplat was measured with.
Pictures = tuple[Tensor, Tensor]

_scene = lru_cache(maxsize=1)(splat_scenes.make)


def _by_op(inputs: list[Tensor], camera: ops.Camera) -> Pictures:
    means, quats, scales, opacities, harmonics = inputs
    return ops.gaussians3d(means, quats, scales, opacities, harmonics, camera, 3)[:2]


def _by_gsplat_call(inputs: list[Tensor], camera: ops.Camera) -> Pictures:
    means, quats, scales, opacities, harmonics = inputs
    return rasterization(means, quats, scales, opacities, harmonics, *camera[:4], sh_degree=3, packed=False)[
        :2
    ]


@torch.no_grad()
def _overlaps(inputs: list[Tensor], camera: ops.Camera) -> float:
    """The (Gaussian, pixel) pairs with an alpha of 1/255 or more, from a random point in each one's box."""
    means, quats, scales, opacities, _ = inputs
    meta = rasterization(means, quats, scales, opacities, None, *camera[:4], render_mode="D")[2]
    size, centres = torch.tensor([camera.width, camera.height], device=means.device), meta["means2d"]
    low, high = (centres - meta["radii"]).clamp(min=0), torch.minimum(centres + meta["radii"], size)
    generator = torch.Generator(means.device).manual_seed(0)
    dx, dy = (low + (high - low) * torch.rand(low.shape, generator=generator, device=low.device) - centres).T
    xx, xy, yy = meta["conics"].T
    inside = xx * dx * dx + 2 * xy * dx * dy + yy * dy * dy <= 2 * (255 * meta["opacities"]).log()
    return float((high - low).prod(1)[inside].sum())


def build(name: str, draw: Callable[[list[Tensor], ops.Camera], Pictures], device: torch.device) -> Case:
    scene = _scene(name)
    arrays = scene.means, scene.quats, scene.scales, scene.opacities, scene.sh
    inputs = [torch.from_numpy(array).to(device).requires_grad_() for array in arrays]
    viewmats, intrinsics = (
        torch.from_numpy(array).to(device)[:, None] for array in (scene.viewmats, scene.Ks)
    )
    cameras = [ops.Camera(*one, scene.width, scene.height) for one in zip(viewmats, intrinsics, strict=True)]
    pairs = sum(_overlaps(inputs, camera) for camera in cameras) / len(cameras)
    return Case(inputs, [partial(draw, inputs, camera) for camera in cameras], pairs)


WORKLOADS = [
    Workload(name + suffix, partial(build, name, draw), peer)
    for name, peer in _PEERS.items()
    for suffix, draw in [("", _by_op), ("_compat", _by_gsplat_call)]
]
