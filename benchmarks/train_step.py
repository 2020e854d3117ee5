"""Workloads for a whole training step of 3D Gaussians, on the seeded scenes."""

import math
from functools import partial

import numpy as np
import torch

from benchmarks import gaussians3d, splat_scenes, ssim
from benchmarks.gaussians3d import FASTER_GS, GSPLAT
from benchmarks.roofline import WORD_BYTES, Work, count_words
from benchmarks.workload import Builders, Epoch, Workload, to_tensors
from renderkit import ops
from renderkit.fitting.capture.album import Album, Page
from renderkit.fitting.capture.lesson import Lesson
from renderkit.fitting.capture.rounds import Rounds
from renderkit.fitting.capture.stepper import CaptureStepper
from renderkit.primitives.base import RenderSettings
from renderkit.primitives.gaussians3d.model import Gaussians3D
from renderkit.primitives.gaussians3d.schema import Gaussians3DSpec
from renderkit.primitives.gaussians3d.training import Training
from renderkit.primitives.training import NEAR, Budget
from renderkit.scene.schema import LossSpec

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


def _make_stepper(scene: splat_scenes.SplatScene, device: torch.device) -> CaptureStepper:
    """A trainer at full SH degree and without densification, whose targets are its own renders plus noise."""
    spec = Gaussians3DSpec(type="gaussians3d")
    arrays = scene.splats().arrays()
    model = Gaussians3D(spec, {name: torch.tensor(array, device=device) for name, array in arrays.items()})
    training, train_views = Training(spec, Budget(model.count, 0, 3, torch.zeros(0, 3))), []
    generator = torch.Generator(device).manual_seed(0)
    for matrices in zip(scene.viewmats, scene.Ks, strict=True):
        viewmat, intrinsics = to_tensors(device, *matrices)
        camera = ops.Camera(viewmat, intrinsics, scene.width, scene.height)
        with torch.no_grad():
            target = (
                255 * model.render(RenderSettings(scene.width, scene.height, camera, NEAR, math.inf)).color
            )
        target += torch.empty_like(target).normal_(std=_NOISE_STD, generator=generator)
        train_views.append(Page(target.clamp(0, 255).to(torch.uint8), None, camera))
    lesson = Lesson(Album(train_views, device), LossSpec(l1=0.8, ssim=0.2), [0.0])
    stepper = CaptureStepper(training, model, Rounds(6000, grows=False), lesson)
    training.attach(model, stepper.table.gradients, stepper.table.skip, 1)
    return stepper


def build(name: str, device: torch.device) -> Workload:
    """A workload of one step per camera, synchronising after each, always from the initial parameters.

    Its floor reads the uint8 target, and reads and writes every parameter and its two Adam moments. The
    rendered image and the gradients need never reach memory.
    """
    scene, (_, pairs) = gaussians3d.cached_scene(name), gaussians3d.count_visible(name, device)
    stepper = _make_stepper(scene, device)
    state = stepper.table.state
    initial_params = state[0].to("cpu", copy=True)

    def epoch() -> None:
        for _ in range(splat_scenes.N_CAMERAS):
            stepper.advance(np.ones(1))

    loss_flops = ssim.count_windows(scene.height, scene.width) * sum(ssim.WINDOW_FLOPS)
    work = Work(
        2 * WORD_BYTES * count_words(state) + 3 * scene.width * scene.height,
        pairs * sum(gaussians3d.PAIR_FLOPS) + loss_flops + len(initial_params) * _ADAM_FLOPS,
    )
    steps = Epoch(splat_scenes.N_CAMERAS, lambda: stepper.table.state[0].copy_(initial_params))
    return Workload(gaussians3d.describe_size(scene), [[epoch]], [work], _PEERS[name], pairs, epoch=steps)


WORKLOADS: Builders = {f"step_{name}": partial(build, name) for name in _PEERS}
