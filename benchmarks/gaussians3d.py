"""Workloads for 3D Gaussians: harmonics of degree 3, through the op and through gsplat's call.

A render gives the colour and the alpha, the two that gsplat returns.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from benchmarks import splat_scenes
from benchmarks.measure import Case, Peer, Render, Workload
from renderkit import ops
from renderkit.compat.gsplat import rasterization

_GSPLAT = "gsplat 1.5.3 or 1.6, the faster"
_PEERS = {
    "object_100k": Peer(_GSPLAT, 0.69, 2.13, 38),
    "room_1m": Peer(_GSPLAT, 1.63, 4.93, 313),
    "garden_5m": Peer(_GSPLAT, 3.79, 11.09, 1459),
}


_scene = lru_cache(maxsize=1)(splat_scenes.make)


def _by_op(inputs: list[Tensor], camera: ops.Camera) -> Render:
    means, quats, scales, opacities, harmonics = inputs
    return lambda: ops.gaussians3d(means, quats, scales, opacities, harmonics, camera, 3)[:2]


def _gsplat_call(inputs: list[Tensor], camera: ops.Camera) -> Callable[..., Any]:
    call: Callable[..., Any] = rasterization
    return partial(
        call, *inputs, camera.viewmat[None], camera.K[None], camera.width, camera.height, sh_degree=3
    )


def _by_gsplat_call(inputs: list[Tensor], camera: ops.Camera) -> Render:
    call = _gsplat_call(inputs, camera)
    return lambda: call(packed=False)[:2]


@torch.no_grad()
def _overlaps(inputs: list[Tensor], camera: ops.Camera) -> float:
    """The (Gaussian, pixel) pairs with an alpha of 1/255 or more, from a random point in each one's box."""
    meta = _gsplat_call(inputs, camera)(render_mode="D")[2]
    size, centres = torch.tensor([camera.width, camera.height], device=inputs[0].device), meta["means2d"]
    low, high = (centres - meta["radii"]).clamp(min=0), torch.minimum(centres + meta["radii"], size)
    generator = torch.Generator(inputs[0].device).manual_seed(0)
    dx, dy = (low + (high - low) * torch.rand(low.shape, generator=generator, device=low.device) - centres).T
    xx, xy, yy = meta["conics"].T
    inside = xx * dx * dx + 2 * xy * dx * dy + yy * dy * dy <= 2 * (255 * meta["opacities"]).log()
    return float((high - low).prod(1)[inside].sum())


def build(name: str, draw: Callable[[list[Tensor], ops.Camera], Render], device: torch.device) -> Case:
    scene = _scene(name)
    arrays = scene.means, scene.quats, scene.scales, scene.opacities, scene.sh
    inputs = [torch.from_numpy(array).to(device).requires_grad_() for array in arrays]
    viewmats, intrinsics = (torch.from_numpy(array).to(device) for array in (scene.viewmats, scene.Ks))
    cameras = [ops.Camera(*one, scene.width, scene.height) for one in zip(viewmats, intrinsics, strict=True)]
    pairs = sum(_overlaps(inputs, camera) for camera in cameras) / len(cameras)
    return Case(inputs, [draw(inputs, camera) for camera in cameras], pairs)


WORKLOADS = [
    Workload(name + suffix, partial(build, name, draw), peer)
    for name, peer in _PEERS.items()
    for suffix, draw in [("", _by_op), ("_compat", _by_gsplat_call)]
]
