"""One fit from beginning to end: resuming, looping, scoring and saving."""

import math
import time
import warnings
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from renderkit import __version__
from renderkit.errors import InputError
from renderkit.fitting import report, run_folder
from renderkit.fitting.events import Listener, Progress
from renderkit.fitting.job import read_job
from renderkit.fitting.loop import Clock, Loop
from renderkit.fitting.run_folder import Checkpoint, Record, RunFolder
from renderkit.fitting.setup import Setup, set_up
from renderkit.fitting.timelapse import Timelapse
from renderkit.io.document import Node
from renderkit.io.images import write_picture
from renderkit.io.picture import Picture
from renderkit.scene.module import Scene, count_of, draw_picture, settings_of
from renderkit.scene.source import Overrides, given_overrides
from renderkit.scene.store import save_scene

_LOG_KEYS = ("step", "seconds", "loss", "psnr", "count")

# Clipping lets the saved picture beat the float one, so it is scored from this many dB below the goal.
_PSNR_MARGIN = 3.0

_REHEARSAL_SIDE, _REHEARSAL_COUNT = 256, 12_000
_rehearsed: set[object] = set()


@dataclass(frozen=True)
class FitResult:
    scene: Scene
    summary: dict[str, Any]
    """What a run's summary.json holds."""


@torch.inference_mode(False)
def run_fit(
    target: Path | Picture,
    overrides: Overrides,
    device: torch.device,
    folder: RunFolder | None,
    *,
    resume: bool = False,
    mask: Picture | None = None,
    video: Path | None = None,
    listener: Listener | None = None,
) -> FitResult:
    """The caller has checked the folder and the timelapse's `video`. An interrupted fit is saved too."""
    checkpoint = folder.read_checkpoint() if folder and resume else None
    if checkpoint:
        overrides = {**given_overrides(checkpoint.options, "the checkpoint"), **overrides}
    setup = set_up(read_job(target, overrides, mask), device)
    if folder:
        folder.check_spares(setup.job.inputs)
    if folder and resume:
        video = video or folder.unfinished_video()
    if video and video.resolve() in {path.resolve() for path in setup.job.inputs}:
        raise InputError(f"{video}: the timelapse would replace this input; give it another name")
    if folder and checkpoint:
        _check_same_fit(folder, checkpoint, setup)
    with torch.autocast(device.type, enabled=False), ExitStack() as stack:
        _rehearse(setup)
        run = _Run(setup, overrides, folder, checkpoint, listener)
        if video and folder and run.ended and not (folder.path / run_folder.FRAMES).exists():
            if not video.exists():
                warnings.warn(f"{video}: not made, as the fit had finished; give --overwrite", stacklevel=2)
        elif video:
            frames = folder.begin_frames(video) if folder else stack.enter_context(TemporaryDirectory())
            return run.finish(Timelapse(video, Path(frames), run.scene, device))
        return run.finish(None)


def _settings(setup: Setup) -> dict[str, Any]:
    objects = {name: spec.settings() for name, spec in setup.job.source.spec.objects.items()}
    return {**setup.fit.model_dump(mode="json"), "objects": objects}


def _check_same_fit(folder: RunFolder, checkpoint: Checkpoint, setup: Setup) -> None:
    advice = "give --overwrite to start again, or -o for another folder"
    if checkpoint.fingerprint != setup.fingerprint():
        raise InputError(f"{folder.path}: was begun with another target, mask or scene; {advice}")
    for key, value in _settings(setup).items():
        if key not in ("target", "mask", "psnr") and (before := checkpoint.settings.get(key)) != value:
            raise InputError(f"{folder.path}: was begun with {_difference(key, before, value)}; {advice}")


def _difference(name: str, before: Any, now: Any) -> str:
    """Goes down to the first key that differs."""
    if isinstance(before, dict) and isinstance(now, dict):
        key = next(key for key in {**now, **before} if before.get(key, ...) != now.get(key, ...))
        return _difference(f"{name}.{key}", before.get(key), now.get(key))
    return f"{name} {before}, not {now}"


def _rehearse(setup: Setup) -> None:
    """Runs a tiny fit of the same kind once, because CUDA loads each kernel on first use.

    That is start-up, which would otherwise eat into `time` and be counted in `fit_seconds`.
    """
    goal = setup.goal
    types = tuple(spec.type for spec in setup.job.source.spec.objects.values())
    kind = types, goal.values.device, len(goal.values), goal.weights is None, str(setup.fit.loss)
    if not goal.values.is_cuda or setup.scene is not None or kind in _rehearsed:
        return
    _rehearsed.add(kind)
    corner = (..., slice(_REHEARSAL_SIDE), slice(_REHEARSAL_SIDE))
    values = goal.values[corner].contiguous()
    tiny = replace(goal, values=values, weights=None if goal.weights is None else torch.ones_like(values[0]))
    fit = setup.fit.model_copy(update={"count": _REHEARSAL_COUNT, "steps": None})
    _, stepper = replace(setup, goal=tiny, fit=fit).start()
    stepper.advance(np.linspace(0.1, 0.9, 4))
    torch.stack([stepper.measure().errors] * 2).tolist()


class _Run:
    def __init__(
        self,
        setup: Setup,
        overrides: Overrides,
        folder: RunFolder | None,
        checkpoint: Checkpoint | None,
        listener: Listener | None,
    ) -> None:
        self.setup, self.folder, self.listener = setup, folder, listener
        fit, device = setup.fit, setup.goal.values.device
        chosen = {
            f"fit.{key}": Node(getattr(fit, key), "") for key in ("count", "steps") if getattr(fit, key)
        }
        self.options = {name: node.data() for name, node in {**overrides, **chosen}.items()}
        self.fingerprint = setup.fingerprint() if folder else 0
        self.clock = Clock(fit.steps, fit.time)
        self.log: list[Record] = list(checkpoint.log) if checkpoint else []
        self.ended = checkpoint.finished if checkpoint else None
        if self.ended == "psnr" and checkpoint and (fit.psnr or math.inf) > checkpoint.settings["psnr"]:
            self.ended = None

        if device.type == "cuda":
            torch.cuda.synchronize(device)
        began = time.perf_counter()
        self.scene, self.stepper = setup.start()
        if checkpoint:
            self.stepper.load_state_dict(
                {key: torch.from_numpy(a).to(device) for key, a in checkpoint.state.items()}
            )
            self.clock.step, self.clock.seconds = checkpoint.step, checkpoint.seconds
        else:
            self.clock.seconds = time.perf_counter() - began
        if folder:  # only now, when nothing in the input can fail the fit
            if not checkpoint:
                folder.clear()
            folder.begin_log(self.log)

    def finish(self, timelapse: Timelapse | None) -> FitResult:
        setup, clock = self.setup, self.clock
        if timelapse:
            timelapse.begin(self.stepper, clock.step, clock.position_after(0, 0.0))
        good_enough = self._is_good_enough if setup.fit.psnr else None
        loop = Loop(
            self.stepper, clock, setup.goal.data_range, self._report, self._save, good_enough, timelapse
        )
        outcome = self.ended or loop.run()
        self.ended = None if outcome == "interrupted" else outcome
        self._save()
        drawn = self._draw()
        notes = self.stepper.notes()
        del self.stepper, loop  # their memory, before scoring takes its own
        self.scene.requires_grad_()
        summary = {
            "version": run_folder.FORMAT_VERSION,
            **report.scores(setup, drawn),
            "steps": self.clock.step,
            "count": count_of(self.scene),
            "fit_seconds": self.clock.seconds,
            "stopped": outcome,
            "size": list(setup.picture.size),
            "device": str(setup.goal.values.device),
            "renderkit": __version__,
            **notes,
            "settings": {**_settings(setup), "objects": settings_of(self.scene)},
        }
        if self.folder:
            self._write_results(self.folder, drawn, summary)
        if timelapse:
            timelapse.write(clock.step)
        if self.folder and self.ended:
            self.folder.clear_frames()
        return FitResult(self.scene, summary)

    def _draw(self) -> Picture:
        self.stepper.publish()
        return draw_picture(self.scene)

    def _report(self, progress: Progress) -> None:
        if progress.logged:
            self.log.append({key: getattr(progress, key) for key in _LOG_KEYS})
            if self.folder:
                self.folder.extend_log(self.log[-1])
        if self.listener:
            self.listener(progress)

    def _is_good_enough(self, progress: Progress) -> bool:
        wanted = self.setup.fit.psnr
        assert wanted
        return progress.psnr >= wanted - _PSNR_MARGIN and report.fit_psnr(self.setup, self._draw()) >= wanted

    def _save(self) -> None:
        if self.folder:
            checkpoint = Checkpoint(
                options=self.options,
                settings=_settings(self.setup),
                fingerprint=self.fingerprint,
                step=self.clock.step,
                seconds=self.clock.seconds,
                finished=self.ended,
                log=self.log,
                state={key: tensor.cpu().numpy() for key, tensor in self.stepper.state_dict().items()},
            )
            self.folder.write_checkpoint(checkpoint)

    def _write_results(self, folder: RunFolder, drawn: Picture, summary: dict[str, Any]) -> None:
        save_scene(self.scene, folder.path)
        write_picture(folder.path / run_folder.RENDER, drawn)
        if self.setup.picture.floating:
            write_picture(folder.path / run_folder.RENDER_FLOAT, drawn)
        report.write_comparison(folder.path / run_folder.COMPARE, self.setup.picture, drawn)
        report.write_curves(folder.path / run_folder.CURVES, self.log)
        folder.write_summary(summary)
