"""A whole training step of 3D Gaussians on the seeded scenes."""

import math
from functools import partial

import numpy as np
import torch

from benchmarks import gaussians3d, splat_scenes, ssim
from benchmarks.floors import WORD, Work, words_in
from benchmarks.gaussians3d import FASTER_GS, GSPLAT
from benchmarks.workload import Case, Epoch, Workloads, tensors
from renderkit import ops
from renderkit.fitting.capture.album import Album, Page
from renderkit.fitting.capture.lesson import Lesson
from renderkit.fitting.capture.rounds import Rounds
from renderkit.fitting.capture.stepper import CaptureStepper
from renderkit.primitives.base import View
from renderkit.primitives.gaussians3d.model import Model
from renderkit.primitives.gaussians3d.schema import Spec
from renderkit.primitives.gaussians3d.training import Training
from renderkit.primitives.training import NEAR, Budget
from renderkit.scene.schema import LossSpec

# Faster-GS is the fair one: it does the same job, and is the faster.
_PEERS = {
    "object_100k": (FASTER_GS([1.88]), GSPLAT([3.94], 199)),
    "room_1m": (FASTER_GS([4.56]), GSPLAT([6.98], 1310)),
    "garden_5m": (FASTER_GS([11.04]), GSPLAT([17.86], 5968)),
}
# For each value, from csrc/adam/math.h: the mean 3, the square 4, the change 5.
_ADAM_OPERATIONS = 12
# Of the photos' errors, in 8-bit levels.
_NOISE = 20


def _stepper(scene: splat_scenes.SplatScene, device: torch.device) -> CaptureStepper:
    """In its last stage, with all the harmonics. The photos are its own renders with noise."""
    spec = Spec(type="gaussians3d")
    arrays = scene.splats().arrays()
    model = Model(spec, {name: torch.tensor(array, device=device) for name, array in arrays.items()})
    training, pages = Training(spec, Budget(model.count, 0, 3, torch.zeros(0, 3))), []
    generator = torch.Generator(device).manual_seed(0)
    for matrices in zip(scene.viewmats, scene.Ks, strict=True):
        viewmat, intrinsics = tensors(device, *matrices)
        camera = ops.Camera(viewmat, intrinsics, scene.width, scene.height)
        with torch.no_grad():
            levels = 255 * model.render(View(scene.width, scene.height, camera, NEAR, math.inf)).color
        levels += torch.empty_like(levels).normal_(std=_NOISE, generator=generator)
        pages.append(Page(levels.clamp(0, 255).to(torch.uint8), None, camera))
    lesson = Lesson(Album(pages, device), LossSpec(l1=0.8, ssim=0.2), [0.0])
    stepper = CaptureStepper(training, model, Rounds(6000, grows=False), lesson)
    training.attach(model, stepper.table.gradients, stepper.table.skip, 1)
    return stepper


def build(name: str, device: torch.device) -> Case:
    """The mean over the eight cameras, waiting after each step, from the scene as it was made.

    The floor reads the 8-bit photo, and reads and writes every value and its two moments. The picture and the
    gradients need never reach memory.
    """
    scene, (_, pairs) = gaussians3d.scene_named(name), gaussians3d.census(name, device)
    stepper = _stepper(scene, device)
    state = stepper.table.state
    values = state[0].to("cpu", copy=True)

    def epoch() -> None:
        for _ in range(splat_scenes.N_CAMERAS):
            stepper.advance(np.ones(1))

    loss = ssim.windows(scene.height, scene.width) * sum(ssim.WINDOW)
    work = Work(
        2 * WORD * words_in(state) + 3 * scene.width * scene.height,
        pairs * sum(gaussians3d.PAIR) + loss + len(values) * _ADAM_OPERATIONS,
    )
    steps = Epoch(splat_scenes.N_CAMERAS, lambda: stepper.table.state[0].copy_(values))
    return Case(gaussians3d.size_of(scene), [[epoch]], [work], _PEERS[name], pairs, epoch=steps)


WORKLOADS: Workloads = {f"step_{name}": partial(build, name) for name in _PEERS}
