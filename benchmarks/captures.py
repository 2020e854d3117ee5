"""A whole training step of 3D Gaussians on the seeded scenes, and whole fits of the caller's captures."""

import gc
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

import renderkit
from benchmarks import splat_scenes
from benchmarks.measure import MIB, kernel_milliseconds, peak_mib, time_once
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

STEP_HEADER = ["workload", "ms", "kernels, ms", "MiB", "gsplat, ms", "Faster-GS, ms", "gsplat, MiB"]
STEP_PEERS = {
    "step_object_100k": (3.94, 1.88, 199),
    "step_room_1m": (6.98, 4.56, 1310),
    "step_garden_5m": (17.86, 11.04, 5968),
}
FIT_HEADER = ["capture", "type", "count", "steps", "fit_seconds", "PSNR", "SSIM"]

_TYPES = ("gaussians3d", "spheres", "points", "mvp")
# Of the photos' errors, in 8-bit levels.
_NOISE = 20


def _stepper(scene: splat_scenes.SplatScene, device: torch.device) -> CaptureStepper:
    """In its last stage, with all the harmonics. The photos are its own renders with noise."""
    spec = Spec(type="gaussians3d")
    arrays = {name: getattr(scene, name) for name in Spec.ARRAYS[:4]}
    arrays |= {"colors": 0.5 + splat_scenes.SH_C0 * scene.sh[:, 0], "harmonics": scene.sh[:, 1:]}
    model = Model(spec, {name: torch.tensor(array, device=device) for name, array in arrays.items()})
    training, pages = Training(spec, Budget(model.count, 0, 3, torch.zeros(0, 3))), []
    generator = torch.Generator(device).manual_seed(0)
    for matrices in zip(scene.viewmats, scene.Ks, strict=True):
        viewmat, intrinsics = (torch.tensor(matrix, device=device) for matrix in matrices)
        camera = ops.Camera(viewmat, intrinsics, scene.width, scene.height)
        with torch.no_grad():
            levels = 255 * model.render(View(scene.width, scene.height, camera, NEAR, math.inf)).color
        levels += torch.empty_like(levels).normal_(std=_NOISE, generator=generator)
        pages.append(Page(levels.clamp(0, 255).to(torch.uint8), None, camera))
    lesson = Lesson(Album(pages, device), LossSpec(l1=0.8, ssim=0.2), [0.0])
    stepper = CaptureStepper(training, model, Rounds(6000, grows=False), lesson)
    training.attach(model, stepper.table.gradients, stepper.table.skip, 1)
    return stepper


def step_row(name: str, device: torch.device) -> list[str]:
    """The mean over the eight cameras, waiting after each step. The memory is all that torch holds."""
    gc.collect()
    before = torch.cuda.memory_allocated() if device.type == "cuda" else 0
    stepper = _stepper(splat_scenes.make(name.removeprefix("step_")), device)
    values = stepper.table.state[0].cpu()

    def epoch() -> None:
        for _ in range(splat_scenes.N_CAMERAS):
            stepper.advance(np.ones(1))

    def timed() -> float:
        """From the scene as it was made, which training would change."""
        stepper.table.state[0].copy_(values)
        return time_once(epoch, device) / splat_scenes.N_CAMERAS

    epoch()
    cells = [f"{np.median([timed() for _ in range(15 if device.type == 'cuda' else 1)]):.3g}", "-", "-"]
    if device.type == "cuda":
        cells[1] = f"{kernel_milliseconds(epoch, 1) / splat_scenes.N_CAMERAS:.3g}"
        cells[2] = f"{(torch.cuda.memory_allocated() - before) / MIB + peak_mib(epoch, device):.0f}"
    return [name, *cells, *map(str, STEP_PEERS[name])]


def fit_rows(paths: Sequence[Path], device: torch.device) -> Iterator[list[str]]:
    for kind in _TYPES:
        for path in paths:
            summary = renderkit.fit(path, type=kind, device=device).summary
            figures = "{count:,} {steps:,} {fit_seconds:.3g} {psnr:.2f} {ssim:.3f}".format(**summary)
            yield [path.name, kind, *figures.split()]
