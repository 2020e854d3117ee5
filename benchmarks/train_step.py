"""Workloads for a whole training step of 3D Gaussians, on the seeded scenes."""

from functools import partial

import numpy as np
import torch

from benchmarks import gaussians3d, splat_scenes, ssim
from benchmarks.gaussians3d import FASTER_GS, GSPLAT
from benchmarks.roofline import WORD_BYTES, Work, count_words
from benchmarks.workload import Builders, Epoch, Workload, to_tensors
from renderkit import ops
from renderkit.primitives.gaussians3d.model import Gaussians3D
from renderkit.primitives.gaussians3d.schema import Gaussians3DSpec
from renderkit.scene.camera_schema import CameraSpec
from renderkit.scene.module import Scene
from renderkit.train import Dataset, MCMCStrategy, Trainer, TrainView
from renderkit.train.init import NEAR
from renderkit.train.step import AdamBackend

# Faster-GS does the same job here, and is the faster.
_PEERS = {
    "object_100k": (FASTER_GS([1.88]), GSPLAT([3.94], 199)),
    "room_1m": (FASTER_GS([4.56]), GSPLAT([6.98], 1310)),
    "garden_5m": (FASTER_GS([11.04]), GSPLAT([17.86], 5968)),
}
# Per parameter, counted in csrc/adam/math.h: the first moment 3, the second moment 4, the update 5.
_ADAM_FLOPS = 12
# The noise that is added to the target images, out of 255.
_NOISE_STD = 20


def _make_backend(splats: splat_scenes.SplatScene, device: torch.device) -> AdamBackend:
    """A trainer's back end that does not densify, and whose targets are its own renders plus noise."""
    arrays = {name: torch.tensor(array) for name, array in splats.splats().arrays().items()}
    model, size = Gaussians3D(Gaussians3DSpec(type="gaussians3d"), arrays), (splats.width, splats.height)
    scene, views = Scene({"splats": model}, size, [0.0], CameraSpec(near=NEAR)).to(device), []
    generator = torch.Generator(device).manual_seed(0)
    for matrices in zip(splats.viewmats, splats.Ks, strict=True):
        viewmat, intrinsics = to_tensors(device, *matrices)
        camera = ops.Camera(viewmat, intrinsics, *size)
        with torch.no_grad():
            target = 255 * scene.render(camera=camera).color
        target += torch.empty_like(target).normal_(std=_NOISE_STD, generator=generator)
        views.append(TrainView(target.clamp(0, 255).to(torch.uint8), camera=camera))
    data = Dataset(views, scene_scale=1, device=device)
    backend = Trainer(scene, data, strategy=MCMCStrategy(densifications=0), steps=6000).backend
    assert isinstance(backend, AdamBackend) and backend.fused
    return backend


def build(name: str, device: torch.device) -> Workload:
    """A workload of one step per camera, synchronising after each, always from the initial parameters.

    Its floor reads the uint8 target, and reads and writes every parameter and its two Adam moments. The
    rendered image and the gradients need never reach memory.
    """
    scene, (_, pairs) = gaussians3d.cached_scene(name), gaussians3d.count_visible(name, device)
    backend = _make_backend(scene, device)
    state = backend.optimizer.state
    initial_params = state[0].to("cpu", copy=True)

    def epoch() -> None:
        for _ in range(splat_scenes.N_CAMERAS):
            backend.advance(np.ones(1))

    loss_flops = ssim.count_windows(scene.height, scene.width) * sum(ssim.WINDOW_FLOPS)
    work = Work(
        2 * WORD_BYTES * count_words(state) + 3 * scene.width * scene.height,
        pairs * sum(gaussians3d.PAIR_FLOPS) + loss_flops + len(initial_params) * _ADAM_FLOPS,
    )
    steps = Epoch(splat_scenes.N_CAMERAS, lambda: backend.optimizer.state[0].copy_(initial_params))
    return Workload(gaussians3d.describe_size(scene), [[epoch]], [work], _PEERS[name], pairs, epoch=steps)


WORKLOADS: Builders = {f"step_{name}": partial(build, name) for name in _PEERS}
