"""Workloads for 3D Gaussians: SH degree 3, through the op and through `compat.gsplat`.

A render gives the colour and the alpha, the two that gsplat returns.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from benchmarks import splat_scenes
from benchmarks.measure import Call, Render, make_passes
from benchmarks.roofline import Flops, count_words, minimum_work
from benchmarks.tables import format_count
from benchmarks.workload import Builders, Peer, Workload
from renderkit import ops
from renderkit.compat.gsplat import rasterization

GSPLAT, FASTER_GS = partial(Peer, "gsplat", "1.5.3 or 1.6"), partial(Peer, "Faster-GS", "3cb0b75")
# gsplat is the like-for-like peer: Faster-GS renders only RGB, with no depth and no gradient for the camera.
_PEERS = {
    "object_100k": (GSPLAT((0.69, 2.13), 38), FASTER_GS((0.35, 1.19))),
    "room_1m": (GSPLAT((1.63, 4.93), 313), FASTER_GS((0.88, 3.14))),
    "garden_5m": (GSPLAT((3.79, 11.09), 1459), FASTER_GS((2.00, 7.90))),
}

# Per (Gaussian, pixel) pair, counted in the rasteriser's maths in csrc/gaussians3d. Forward: the falloff
# along a row 5, the weight and the transmittance 2, the colour 6. Backward: undoing one step of compositing
# 12, the colour's gradient 6, the moments along a row 5.
PAIR_FLOPS = Flops(13, 23)
# An image's pairs are counted at this many rows, and at as many pixels in each.
_STRATA = 32
_GRAPH_CAPACITY = 400_000

cached_scene = cache(splat_scenes.make_scene)


def _op_render(inputs: list[Tensor], camera: ops.Camera) -> Render:
    means, quats, scales, opacities, sh = inputs
    return lambda: ops.gaussians3d(means, quats, scales, opacities, sh, camera, 3)[:2]


def _gsplat_call(inputs: list[Tensor], camera: ops.Camera) -> Callable[..., Any]:
    call: Callable[..., Any] = rasterization
    return partial(
        call, *inputs, camera.viewmat[None], camera.K[None], camera.width, camera.height, sh_degree=3
    )


def _compat_render(inputs: list[Tensor], camera: ops.Camera) -> Render:
    call = _gsplat_call(inputs, camera)
    return lambda: call(packed=False)[:2]


def _half_sh_workload(name: str, device: torch.device) -> Workload:
    """The op with its SH in float16. The floor and the peers are those of float32."""
    return build(name, _op_render, device, torch.float16)


def _graph_workload(name: str, device: torch.device) -> Workload:
    """The op with a capacity. On a GPU, each call is the replay of a CUDA graph."""
    capacity = ops.IntersectionCapacity(device, _GRAPH_CAPACITY)

    def make_render(inputs: list[Tensor], camera: ops.Camera) -> Render:
        means, quats, scales, opacities, sh = inputs
        return lambda: ops.gaussians3d(means, quats, scales, opacities, sh, camera, 3, capacity=capacity)[:2]

    workload = build(name, make_render, device)
    for call in workload.passes[0]:
        call()
    if not capacity.check_and_grow():
        raise RuntimeError(f"{name} has more than {_GRAPH_CAPACITY:,} intersections")
    if device.type != "cuda":
        return workload
    return replace(workload, passes=[[*map(_captured, calls)] for calls in workload.passes])


def _captured(call: Call) -> Call:
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return partial(lambda _keeps_inputs_alive: graph.replay(), call)


def _upload(name: str, device: torch.device) -> tuple[list[Tensor], list[ops.Camera]]:
    scene = cached_scene(name)
    arrays = scene.means, scene.quats, scene.scales, scene.opacities, scene.sh, scene.viewmats, scene.Ks
    *inputs, viewmats, intrinsics = (torch.from_numpy(array).to(device) for array in arrays)
    return inputs, [
        ops.Camera(*matrices, scene.width, scene.height)
        for matrices in zip(viewmats, intrinsics, strict=True)
    ]


def _estimate_pairs(meta: dict[str, Any], generator: torch.Generator) -> float:
    """Estimates the composited (Gaussian, pixel) pairs from a stratified sample of pixels.

    A pair counts if its alpha is at least 1/255 and it leaves a transmittance above 1e-4.
    """
    order, width, height = meta["depths"].argsort(), meta["width"], meta["height"]
    columns = meta["means2d"], meta["conics"], meta["opacities"][:, None], meta["radii"][:, 1:].float()
    splats = torch.cat(columns, 1)[order]

    def stratified(length: int) -> Tensor:
        strata = torch.arange(_STRATA) + torch.rand(_STRATA, generator=generator)
        return (strata * length / _STRATA).floor() + 0.5

    pairs = 0
    for row in stratified(height).tolist():
        x, y, xx, xy, yy, opacity, _ = splats[(splats[:, 1] - row).abs() <= splats[:, -1]].T
        dx, dy = stratified(width).to(x.device)[:, None] - x, row - y
        alpha = (opacity * torch.exp(-0.5 * (xx * dx * dx + yy * dy * dy) - xy * dx * dy)).clamp(max=0.99)
        contributes = alpha >= 1 / 255
        pairs += int((contributes & ((1 - alpha * contributes).cumprod(1) > 1e-4)).sum())
    return float(pairs * width * height / _STRATA**2)


@cache
def count_visible(name: str, device: torch.device) -> tuple[float, float]:
    """Counts the Gaussians in view and the composited pairs, as means over the cameras."""
    (inputs, cameras), generator = _upload(name, device), torch.Generator().manual_seed(0)
    metas = (_gsplat_call(inputs, camera)(render_mode="D")[2] for camera in cameras)
    in_view, pairs = zip(
        *((len(meta["depths"]), _estimate_pairs(meta, generator)) for meta in metas), strict=True
    )
    return fmean(in_view), fmean(pairs)


def describe_size(scene: splat_scenes.SplatScene) -> str:
    return f"{format_count(len(scene.means))}, {scene.width}x{scene.height}"


def build(
    name: str,
    make_render: Callable[[list[Tensor], ops.Camera], Render],
    device: torch.device,
    sh_dtype: torch.dtype = torch.float32,
) -> Workload:
    """A workload that renders the scene from each of its cameras.

    Its floor reads every mean and the other parameters of the Gaussians in view, and writes colour and alpha.
    """
    in_view, pairs = count_visible(name, device)
    inputs, cameras = _upload(name, device)
    inputs[-1] = inputs[-1].to(sh_dtype)
    means, pixels = inputs[0], cameras[0].width * cameras[0].height
    words_read = count_words(means) + count_words(*inputs[1:]) * in_view / len(means)
    work = minimum_work(words_read + 4 * pixels, 3 * pixels + count_words(*inputs), pairs, PAIR_FLOPS)
    passes = make_passes(inputs, *(make_render(inputs, camera) for camera in cameras))
    return Workload(describe_size(cached_scene(name)), passes, work, _PEERS[name], pairs)


WORKLOADS: Builders = {
    name + suffix: partial(build, name, make_render)
    for name in _PEERS
    for suffix, make_render in [("", _op_render), ("_compat", _compat_render)]
} | {
    "object_100k_graph": partial(_graph_workload, "object_100k"),
    "garden_5m_half": partial(_half_sh_workload, "garden_5m"),
}
