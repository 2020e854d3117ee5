"""Fitting one picture, with a scene or with an object that is started from it."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from renderkit.fitting import report, run_folder
from renderkit.fitting.job import Job
from renderkit.fitting.setup import set_up
from renderkit.fitting.task import Task
from renderkit.io.images.writer import write_image
from renderkit.io.threads import Submit
from renderkit.io.writing import RENDER_KIND, OutputPolicy
from renderkit.primitives.stepper import Stepper
from renderkit.scene.module import Scene, render_image

_REHEARSAL_SIDE, _REHEARSAL_COUNT = 256, 12_000
_rehearsed: set[object] = set()


class PictureTask(Task):
    def __init__(self, job: Job, device: torch.device, *, legacy: bool = False) -> None:
        given = set_up(job, device, legacy=legacy)
        self._fingerprint = given.fingerprint()  # of the values as they were read
        self.setup = given if legacy else given.in_one_color_space()
        self.source, self.inputs, self.fit, self.device = job.source, job.inputs, self.setup.fit, device
        self.data_range = self.setup.goal.data_range

    def fingerprint(self) -> int:
        return self._fingerprint

    def rehearse(self) -> None:
        """Runs a tiny fit of the same kind once, because CUDA loads each kernel on first use."""
        setup, goal = self.setup, self.setup.goal
        types = tuple(spec.type for spec in self.source.spec.objects.values())
        kind = types, self.device, len(goal.values), goal.weights is None, str(self.fit.loss)
        if not goal.values.is_cuda or setup.scene is not None or kind in _rehearsed:
            return
        _rehearsed.add(kind)
        corner = (..., slice(_REHEARSAL_SIDE), slice(_REHEARSAL_SIDE))
        values = goal.values[corner].contiguous()
        tiny = replace(
            goal, values=values, weights=None if goal.weights is None else torch.ones_like(values[0])
        )
        fit = self.fit.model_copy(update={"count": _REHEARSAL_COUNT, "steps": None})
        _, stepper = replace(setup, goal=tiny, fit=fit).start()
        stepper.advance(np.linspace(0.1, 0.9, 4))
        torch.stack([stepper.measure().errors] * 2).tolist()

    def start(self) -> tuple[Scene, Stepper]:
        return self.setup.start()

    def fit_psnr(self, scene: Scene) -> float:
        return report.fit_psnr(self.setup, render_image(scene))

    def conclude(self, scene: Scene, folder: Path | None, later: Submit, *, finished: bool) -> dict[str, Any]:
        target, drawn = self.setup.picture, render_image(scene)
        if folder:
            policy = OutputPolicy(RENDER_KIND, overwrite=True)
            later(partial(write_image, folder / run_folder.RENDER, drawn, policy))
            if target.is_float:
                later(partial(write_image, folder / run_folder.RENDER_FLOAT, drawn, policy))
            later(partial(report.write_comparison, folder / run_folder.COMPARE, target, drawn))
        return {**report.scores(self.setup, drawn), "size": list(target.size)}
