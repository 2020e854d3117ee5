"""Workloads for 3D Gaussians: harmonics of degree 3, through the op and through gsplat's call.

A render gives the colour and the alpha, the two that gsplat returns.
"""

from collections.abc import Callable
from functools import cache, partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from benchmarks import splat_scenes
from benchmarks.floors import Cost, both_works, words_in
from benchmarks.meter import Render, both_passes
from benchmarks.tables import brief
from benchmarks.workload import Case, Peer, Workloads
from renderkit import ops
from renderkit.compat.gsplat import rasterization

GSPLAT, FASTER_GS = partial(Peer, "gsplat", "1.5.3 or 1.6"), partial(Peer, "Faster-GS", "3cb0b75")
# gsplat is the fair one: Faster-GS draws only RGB, with no depth and no gradient for the camera.
_PEERS = {
    "object_100k": (GSPLAT((0.69, 2.13), 38), FASTER_GS((0.35, 1.19))),
    "room_1m": (GSPLAT((1.63, 4.93), 313), FASTER_GS((0.88, 3.14))),
    "garden_5m": (GSPLAT((3.79, 11.09), 1459), FASTER_GS((2.00, 7.90))),
}

# From csrc/gaussians3d/blend_math.h. Forward: the falloff along a row 5, the weight and the transmittance 2,
# the colour 6. Backward: `Unblending::remove` 12, the colour's gradient 6, the moments along a row 5.
PAIR = Cost(13, 23)
# A picture's pairs are counted at this many rows, and at as many pixels in each.
_PROBES = 32

scene_named = cache(splat_scenes.make)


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


def _on_device(name: str, device: torch.device) -> tuple[list[Tensor], list[ops.Camera]]:
    scene = scene_named(name)
    arrays = scene.means, scene.quats, scene.scales, scene.opacities, scene.sh, scene.viewmats, scene.Ks
    *inputs, viewmats, intrinsics = (torch.from_numpy(array).to(device) for array in arrays)
    return inputs, [
        ops.Camera(*one, scene.width, scene.height) for one in zip(viewmats, intrinsics, strict=True)
    ]


def _blended_pairs(meta: dict[str, Any], generator: torch.Generator) -> float:
    """Those with an alpha of 1/255 or more before their pixel stops, from a stratified sample of pixels."""
    order, width, height = meta["depths"].argsort(), meta["width"], meta["height"]
    columns = meta["means2d"], meta["conics"], meta["opacities"][:, None], meta["radii"][:, 1:].float()
    splats = torch.cat(columns, 1)[order]

    def probes(length: int) -> Tensor:
        strata = torch.arange(_PROBES) + torch.rand(_PROBES, generator=generator)
        return (strata * length / _PROBES).floor() + 0.5

    pairs = 0
    for row in probes(height).tolist():
        x, y, xx, xy, yy, opacity, _ = splats[(splats[:, 1] - row).abs() <= splats[:, -1]].T
        dx, dy = probes(width).to(x.device)[:, None] - x, row - y
        alpha = (opacity * torch.exp(-0.5 * (xx * dx * dx + yy * dy * dy) - xy * dx * dy)).clamp(max=0.99)
        counts = alpha >= 1 / 255
        pairs += int((counts & ((1 - alpha * counts).cumprod(1) > 1e-4)).sum())
    return float(pairs * width * height / _PROBES**2)


@cache
def census(name: str, device: torch.device) -> tuple[float, float]:
    """The Gaussians in view and the pairs that are blended, as means over the cameras."""
    (inputs, cameras), generator = _on_device(name, device), torch.Generator().manual_seed(0)
    metas = (_gsplat_call(inputs, camera)(render_mode="D")[2] for camera in cameras)
    in_view, pairs = zip(
        *((len(meta["depths"]), _blended_pairs(meta, generator)) for meta in metas), strict=True
    )
    return fmean(in_view), fmean(pairs)


def size_of(scene: splat_scenes.SplatScene) -> str:
    return f"{brief(len(scene.means))}, {scene.width}x{scene.height}"


def build(name: str, draw: Callable[[list[Tensor], ops.Camera], Render], device: torch.device) -> Case:
    """The floor reads every mean, and the rest of the Gaussians in view. It writes colour and alpha."""
    in_view, pairs = census(name, device)
    inputs, cameras = _on_device(name, device)
    means, pixels = inputs[0], cameras[0].width * cameras[0].height
    read = words_in(means) + words_in(*inputs[1:]) * in_view / len(means)
    works = both_works(read + 4 * pixels, 3 * pixels + words_in(*inputs), pairs, PAIR)
    passes = both_passes(inputs, *(draw(inputs, camera) for camera in cameras))
    return Case(size_of(scene_named(name)), passes, works, _PEERS[name], pairs)


WORKLOADS: Workloads = {
    name + suffix: partial(build, name, draw)
    for name in _PEERS
    for suffix, draw in [("", _by_op), ("_compat", _by_gsplat_call)]
}
