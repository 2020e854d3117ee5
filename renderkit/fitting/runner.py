"""One fit from beginning to end: resuming, looping, scoring and saving."""

import math
import time
import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from renderkit import __version__
from renderkit.errors import InputError
from renderkit.fitting import run_folder
from renderkit.fitting.curves import write_curves
from renderkit.fitting.events import Listener, Progress
from renderkit.fitting.job import capture_of, describe_job, read_job
from renderkit.fitting.live import Live
from renderkit.fitting.loop import Clock, Loop
from renderkit.fitting.modes import torch_modes
from renderkit.fitting.picture_task import PictureTask
from renderkit.fitting.run_folder import Checkpoint, Record, RunFolder
from renderkit.fitting.task import Task
from renderkit.fitting.timelapse import Timelapse
from renderkit.io.document import Node
from renderkit.io.images import Reader, read_picture
from renderkit.io.picture import Picture
from renderkit.io.threads import in_background
from renderkit.ranks import Ranks
from renderkit.scene.module import Scene, count_of, settings_of
from renderkit.scene.source import SCENE_FILE, Overrides, Source, given_overrides
from renderkit.scene.store import save_scene

_LOG_KEYS = ("step", "seconds", "loss", "psnr", "count")
# Those in which a resumed run may differ from its checkpoint. The fingerprint stands for the two paths.
_FREE_SETTINGS = ("target", "mask", "psnr", "deterministic")

# Clipping lets the saved picture beat the float one, so it is scored from this many dB below the goal.
_PSNR_MARGIN = 3.0
# One for each large file of a run.
_WRITERS = 6


@dataclass(frozen=True)
class FitResult:
    scene: Scene
    summary: dict[str, Any]
    """What a run's summary.json holds."""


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
    ranks: Ranks | None = None,
    read: Reader = read_picture,
) -> FitResult:
    """The caller has checked the folder and the timelapse's `video`. An interrupted fit is saved too.

    `ranks` train a capture together, and the first of them writes the run. `read` decodes a target picture.
    """
    ranks = ranks or Ranks()
    checkpoint = folder.read_checkpoint() if folder and resume else None
    if len(set(ranks.gather(checkpoint and checkpoint.step))) > 1:
        raise InputError("--resume: the ranks found different checkpoints; all must see the same run folder")
    if checkpoint:
        overrides = {**given_overrides(checkpoint.options, "the checkpoint"), **overrides}
    source = describe_job(target, overrides)
    fit = source.spec.fit
    if fit.deterministic and fit.time:
        warnings.warn(
            "a fit with a time limit follows the clock, so it cannot repeat; give --steps in place of --time",
            stacklevel=2,
        )
    with torch_modes(device, deterministic=fit.deterministic), ExitStack() as stack:
        task = _task(target, source, mask, read, device, ranks)
        own = [target / SCENE_FILE if target.is_dir() else target] if isinstance(target, Path) else []
        if folder:
            folder.check_spares([*own, *task.inputs])
        if folder and resume:
            video = video or folder.unfinished_video()
        if video and video.resolve() in {path.resolve() for path in (*own, *task.inputs)}:
            raise InputError(f"{video}: the timelapse would replace this input; give it another name")
        if folder and checkpoint:
            _check_same_fit(folder, checkpoint, task)
        if not ranks.leads:
            folder = video = None
        task.rehearse()
        run = _Run(task, overrides, folder, checkpoint, listener, ranks)
        if folder:  # only now, when nothing in the input can fail the fit
            stack.enter_context(folder.occupied())
            run.begin(folder, anew=not checkpoint)
        live = Live(stack.enter_context(folder.live()), run.scene) if folder else None
        timelapse = None
        if video and folder and run.ended and not (folder.path / run_folder.FRAMES).exists():
            if not video.exists():
                warnings.warn(f"{video}: not made, as the fit had finished; give --overwrite", stacklevel=2)
        elif video:
            frames = folder.begin_frames(video) if folder else stack.enter_context(TemporaryDirectory())
            timelapse = Timelapse(video, Path(frames), run.scene, device)
        return run.finish(timelapse, live)


def _task(
    target: Path | Picture,
    source: Source,
    mask: Picture | None,
    read: Reader,
    device: torch.device,
    ranks: Ranks,
) -> Task:
    if not (capture := capture_of(source)):
        return PictureTask(read_job(target, source, mask, read), device)
    if mask is not None:
        raise InputError("mask: is for a picture; a capture's masks go in its folder `masks`")
    from renderkit.fitting.capture.task import CaptureTask  # late, so that a picture's fit starts sooner

    task = CaptureTask(source, capture, device, ranks)
    if len(set(ranks.gather((task.fingerprint(), task.fit.count, task.fit.steps)))) > 1:
        raise InputError(f"{capture}: the ranks do not all have the same capture and kind of device")
    return task


def _settings(task: Task) -> dict[str, Any]:
    objects = {name: spec.settings() for name, spec in task.source.spec.objects.items()}
    return {**task.settings(), "objects": objects}


def _check_same_fit(folder: RunFolder, checkpoint: Checkpoint, task: Task) -> None:
    advice = "give --overwrite to start again, or -o for another folder"
    if checkpoint.fingerprint != task.fingerprint():
        raise InputError(f"{folder.path}: was begun with another target, mask or scene; {advice}")
    for key, value in _settings(task).items():
        if key not in _FREE_SETTINGS and (before := checkpoint.settings.get(key)) != value:
            raise InputError(f"{folder.path}: was begun with {_difference(key, before, value)}; {advice}")


def _difference(name: str, before: Any, now: Any) -> str:
    """Goes down to the first key that differs."""
    if isinstance(before, dict) and isinstance(now, dict):
        key = next(key for key in {**now, **before} if before.get(key, ...) != now.get(key, ...))
        return _difference(f"{name}.{key}", before.get(key), now.get(key))
    return f"{name} {before}, not {now}"


class _Run:
    def __init__(
        self,
        task: Task,
        overrides: Overrides,
        folder: RunFolder | None,
        checkpoint: Checkpoint | None,
        listener: Listener | None,
        ranks: Ranks,
    ) -> None:
        self.task, self.folder, self.listener, self.ranks = task, folder, listener, ranks
        fit, device = task.fit, task.device
        chosen = {f"fit.{key}": Node(getattr(fit, key), "") for key in task.CHOSEN if getattr(fit, key)}
        self.options = {name: node.data() for name, node in {**overrides, **chosen}.items()}
        self.fingerprint = task.fingerprint() if folder else 0
        self.clock = Clock(fit.steps, fit.time)
        self.log: list[Record] = list(checkpoint.log) if checkpoint else []
        self.ended = checkpoint.finished if checkpoint else None
        if self.ended == "psnr" and checkpoint and (fit.psnr or math.inf) > checkpoint.settings["psnr"]:
            self.ended = None

        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()
        began = time.perf_counter()
        self.scene, self.stepper = task.start()
        if checkpoint and checkpoint.state:
            self.stepper.load_state_dict(
                {key: torch.from_numpy(a).to(device) for key, a in checkpoint.state.items()}
            )
            self.clock.step, self.clock.seconds = checkpoint.step, checkpoint.seconds
        else:
            self.clock.seconds = time.perf_counter() - began

    def begin(self, folder: RunFolder, *, anew: bool) -> None:
        if anew:
            folder.clear()
            self._save(with_state=False)  # so that a run that is killed early knows its settings
        folder.clear_leftovers()
        folder.begin_log(self.log)

    def finish(self, timelapse: Timelapse | None, live: Live | None) -> FitResult:
        task, clock = self.task, self.clock
        if timelapse:
            timelapse.begin(self.stepper, clock.step, clock.position_after(0, 0.0))
        good_enough = self._is_good_enough if task.fit.psnr else None
        loop = Loop(
            self.stepper, clock, task.data_range, self._report, self._save,
            is_good_enough=good_enough, timelapse=timelapse, live=live, ranks=self.ranks,
        )  # fmt: skip
        outcome = self.ended or loop.run()
        self.ended = None if outcome == "interrupted" else outcome
        with in_background(_WRITERS) as later:
            if self.folder:
                self.folder.write_checkpoint(self._checkpoint())  # first, in case scoring runs out of memory
                later(partial(write_curves, self.folder.path / run_folder.CURVES, self.log))
            self.stepper.publish()
            notes = self.stepper.notes()
            del self.stepper, loop  # their memory, before scoring takes its own
            self.scene.requires_grad_()
            path = self.folder.path if self.folder else None
            if path:
                save_scene(self.scene, path, later)
            results = task.conclude(self.scene, path, later, finished=bool(self.ended))
        summary = {
            "version": run_folder.FORMAT_VERSION,
            **results,
            "steps": self.clock.step,
            "count": count_of(self.scene),
            "fit_seconds": self.clock.seconds,
            "stopped": outcome,
            "device": str(task.device),
            "renderkit": __version__,
            **notes,
            "settings": {**_settings(task), "objects": settings_of(self.scene)},
        }
        if self.folder:
            self.folder.write_summary(summary)
        if timelapse:
            timelapse.write(clock.step)
        if self.folder and self.ended:
            self.folder.clear_frames()
        return FitResult(self.scene, summary)

    def _report(self, progress: Progress) -> None:
        if progress.logged:
            self.log.append({key: getattr(progress, key) for key in _LOG_KEYS})
            if self.folder:
                self.folder.extend_log(self.log[-1])
        if self.listener:
            self.listener(progress)

    def _is_good_enough(self, progress: Progress) -> bool:
        wanted = self.task.fit.psnr
        assert wanted
        if progress.psnr < wanted - _PSNR_MARGIN:
            return False
        self.stepper.publish()
        return self.task.fit_psnr(self.scene) >= wanted

    def _save(self, with_state: bool = True) -> None:
        if self.folder:
            self.folder.write_checkpoint(self._checkpoint(with_state))

    def _checkpoint(self, with_state: bool = True) -> Checkpoint:
        """On a CPU it shares the stepper's arrays, so it is good until the next step."""
        state = self.stepper.state_dict() if with_state else {}
        return Checkpoint(
            options=self.options,
            settings=_settings(self.task),
            fingerprint=self.fingerprint,
            step=self.clock.step,
            seconds=self.clock.seconds,
            finished=self.ended,
            log=self.log,
            state={key: tensor.cpu().numpy() for key, tensor in state.items()},
        )
