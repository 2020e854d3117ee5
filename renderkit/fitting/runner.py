"""One fit from beginning to end: resuming, looping, scoring and saving."""

import math
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from renderkit import __version__
from renderkit.errors import InputError
from renderkit.fitting import run_folder
from renderkit.fitting.checkpoint import INPUT_VERSION, Checkpoint, Record
from renderkit.fitting.curves import write_curves
from renderkit.fitting.events import Listener, Progress
from renderkit.fitting.job import capture_of, describe_job, read_job
from renderkit.fitting.legacy.schedule import load_legacy_state
from renderkit.fitting.live import Live
from renderkit.fitting.loop import Clock, Loop
from renderkit.fitting.modes import torch_modes
from renderkit.fitting.picture_task import PictureTask
from renderkit.fitting.resume import (
    check_same_fit,
    relative_paths,
    resumed_overrides,
    stored_options,
)
from renderkit.fitting.run_folder import RunFolder
from renderkit.fitting.task import Task
from renderkit.fitting.timelapse import Timelapse
from renderkit.fitting.timelapse_file import TimelapseFile, plan_timelapse, timelapse_kind
from renderkit.io.files import to_json
from renderkit.io.images.buffer import ImageBuffer
from renderkit.io.images.reader import ImageReader, read_image
from renderkit.io.marks import has_mark
from renderkit.io.threads import background_pool
from renderkit.io.writing import write_text
from renderkit.ranks import Ranks
from renderkit.scene.module import Scene, get_color_space, object_settings, primitive_count
from renderkit.scene.serialization import save_scene
from renderkit.scene.source import SCENE_FILE, Overrides, SceneSource

_LOG_KEYS = ("step", "seconds", "loss", "psnr", "count")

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
    target: Path | ImageBuffer,
    overrides: Overrides,
    device: torch.device,
    folder: RunFolder | None,
    *,
    resume: bool = False,
    overwrite: bool = False,
    mask: ImageBuffer | None = None,
    video: Path | None = None,
    listener: Listener | None = None,
    ranks: Ranks | None = None,
    read: ImageReader = read_image,
) -> FitResult:
    """Runs a fit that `check_fit` has passed, and saves it, even if it is interrupted.

    `ranks` train a capture together, and the first of them writes the run. `read` decodes a target picture.
    """
    ranks = ranks or Ranks()
    stamp = folder.checkpoint_stamp() if folder and resume else None
    checkpoint = folder.read_checkpoint() if folder and resume else None
    if len(set(ranks.all_gather(checkpoint and checkpoint.step))) > 1:
        raise InputError("--resume: the ranks found different checkpoints; all must see the same run folder")
    options = stored_options(checkpoint, overrides)
    if folder:
        overrides = resumed_overrides(folder, checkpoint, overrides)
    source = describe_job(target, overrides)
    fit = source.spec.fit
    if fit.deterministic and fit.time:
        warnings.warn(
            "a fit with a time limit follows the clock, so it is not deterministic; "
            "give --steps in place of --time",
            stacklevel=2,
        )
    with torch_modes(device, deterministic=fit.deterministic), ExitStack() as stack:
        task = _task(target, source, mask, read, device, ranks, checkpoint)
        own = [target / SCENE_FILE if target.is_dir() else target] if isinstance(target, Path) else []
        inputs, fingerprint = (*own, *task.inputs), task.fingerprint() if folder or video else 0
        settings = _settings(task, options)
        if folder:
            folder.check_spares(inputs)
        if folder and checkpoint:
            check_same_fit(folder, checkpoint, fingerprint, settings)
        if not ranks.is_main:
            folder = video = None
        task.rehearse()
        run = _Run(task, options, fingerprint, folder, checkpoint, listener, ranks)
        kind = timelapse_kind(fingerprint, settings)
        if folder and checkpoint and run.ended and (summary := folder.final_summary(checkpoint)):
            if video and not (video.is_file() and has_mark(video, kind)):
                warnings.warn(f"{video}: not made, as the fit had finished; give --overwrite", stacklevel=2)
            run.stepper.publish()
            return FitResult(run.scene.requires_grad_(), summary)
        run.video = plan_timelapse(video, kind, folder, checkpoint, inputs, overwrite=overwrite)
        if not folder:
            return run.finish(Path(stack.enter_context(TemporaryDirectory())) if video else None, None)
        # Only now, when nothing in the input can fail the fit.
        stack.enter_context(folder.occupied(resume=resume, overwrite=overwrite))
        if resume and folder.checkpoint_stamp() != stamp:
            raise InputError(f"{folder.path}: another fit has just written there; run the command again")
        folder.check_writable(run.optional_results(), replace_run=overwrite or folder.is_replacing)
        run.relative_paths = relative_paths(folder, overrides, run.video.path if run.video else None)
        stack.enter_context(run.begun(folder, anew=not checkpoint))
        live = Live(stack.enter_context(folder.live()), run.scene)
        return run.finish(folder.state_folder / run_folder.FRAMES, live)


def _task(
    target: Path | ImageBuffer,
    source: SceneSource,
    mask: ImageBuffer | None,
    read: ImageReader,
    device: torch.device,
    ranks: Ranks,
    checkpoint: Checkpoint | None,
) -> Task:
    legacy = checkpoint if checkpoint and checkpoint.is_legacy else None
    if not (capture := capture_of(source)):
        return PictureTask(read_job(target, source, mask, read), device, legacy=bool(legacy))
    if mask is not None:
        raise InputError("mask: is for an image; a capture's masks go in its folder `masks`")
    from renderkit.fitting.capture.task import CaptureTask  # late, so that a picture's fit starts sooner

    task = CaptureTask(source, capture, device, ranks, legacy.fingerprint if legacy else None)
    if len(set(ranks.all_gather((task.fingerprint(), task.fit.count, task.fit.steps)))) > 1:
        raise InputError(f"{capture}: the ranks do not all have the same capture and kind of device")
    return task


def _settings(task: Task, options: dict[str, Any]) -> dict[str, Any]:
    """The resolved settings, with paths as they were typed."""
    objects = {name: spec.settings() for name, spec in task.source.spec.objects.items()}
    typed = {key: options[f"fit.{key}"] for key in ("target", "mask") if f"fit.{key}" in options}
    return {**task.settings(), **typed, "objects": objects}


class _Run:
    def __init__(
        self,
        task: Task,
        options: dict[str, Any],
        fingerprint: int,
        folder: RunFolder | None,
        checkpoint: Checkpoint | None,
        listener: Listener | None,
        ranks: Ranks,
    ) -> None:
        self.task, self.folder, self.listener, self.ranks = task, folder, listener, ranks
        fit, device = task.fit, task.device
        self.options = options | {f"fit.{key}": getattr(fit, key) for key in task.CHOSEN if getattr(fit, key)}
        self.fingerprint = fingerprint
        self.input_version = checkpoint.input_version if checkpoint else INPUT_VERSION
        self.relative_paths: dict[str, str] = {}
        self.video: TimelapseFile | None = None
        self.clock = Clock(fit.steps, fit.time)
        self.log: list[Record] = list(checkpoint.log) if checkpoint else []
        self.ended = checkpoint.finished if checkpoint else None
        if self.ended == "psnr" and checkpoint and (fit.psnr or math.inf) > checkpoint.settings["psnr"]:
            self.ended = None

        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()
        began = time.perf_counter()
        self.scene, self.stepper = task.start()
        self.has_saved_steps = bool(checkpoint and checkpoint.state)
        if checkpoint and checkpoint.state:
            self._restore(checkpoint)
        else:
            self.clock.seconds = time.perf_counter() - began

    def _restore(self, checkpoint: Checkpoint) -> None:
        state = {key: torch.from_numpy(array).to(self.task.device) for key, array in checkpoint.state.items()}
        if self.ended or not checkpoint.written_by_0_1:
            self.stepper.load_state_dict(state)
        elif load_legacy_state(
            self.stepper, state, self.log, self._agreed_psnr, emissive=get_color_space(self.scene).emissive
        ):
            self.log = []
            return
        self.clock.step, self.clock.seconds = checkpoint.step, checkpoint.seconds

    def _agreed_psnr(self) -> float:
        return self.ranks.all_gather(self.task.fit_psnr(self.scene))[0]

    def optional_results(self) -> list[str]:
        """The names of the files that this fit will write in its run, and that not every fit does."""
        floating = isinstance(self.task, PictureTask) and self.task.setup.picture.is_float
        filmed = bool(self.video and self.video.is_result)
        return [run_folder.RENDER_FLOAT] * floating + [run_folder.TIMELAPSE] * filmed

    @contextmanager
    def begun(self, folder: RunFolder, *, anew: bool) -> Iterator[None]:
        """Starts the run's files. A replacement that fails before it has saved a step leaves no trace."""
        try:
            if anew:  # so that a run that is killed early knows its settings
                folder.begin(self._checkpoint(with_state=False))
            folder.clear_leftovers()
            folder.begin_log(self.log)
            yield
        except BaseException:
            if not self.has_saved_steps:
                folder.abandon_replacement()
            raise

    def finish(self, frames: Path | None, live: Live | None) -> FitResult:
        """Takes the remaining steps and writes the results. `frames` is a folder for the timelapse's."""
        task, clock, folder, timelapse = self.task, self.clock, self.folder, None
        if self.video and frames:
            timelapse = Timelapse(frames, self.scene, task.device)
            timelapse.begin(self.stepper, clock.step, clock.position_after(0, 0.0))
        good_enough = self._is_good_enough if task.fit.psnr else None
        outcome = self.ended or Loop(
            self.stepper, clock, task.data_range, self._report, self._save,
            is_good_enough=good_enough, timelapse=timelapse, live=live, ranks=self.ranks,
        ).run()  # fmt: skip
        self.ended = None if outcome == "interrupted" else outcome
        self._save()  # first, in case scoring runs out of memory
        with folder.staged_results(finished=bool(self.ended)) if folder else nullcontext() as staging:
            summary = self._conclude(outcome, staging)
            if timelapse and self.video:
                if staging and self.video.is_result:
                    timelapse.write(staging / run_folder.TIMELAPSE, self.video.policy, clock.step)
                elif self.ended or not (folder and folder.is_replacing):
                    timelapse.write(self.video.path, self.video.policy, clock.step)
        return FitResult(self.scene, summary)

    def _conclude(self, outcome: str, staging: Path | None) -> dict[str, Any]:
        """Scores the scene, and writes the results to `staging`. Returns the summary."""
        task, scene = self.task, self.scene
        with background_pool(_WRITERS) as later:
            if staging:
                later(partial(write_curves, staging / run_folder.CURVES, self.log))
            self.stepper.publish()
            notes = self.stepper.notes()
            del self.stepper  # its memory, before scoring takes its own
            scene.requires_grad_()
            if staging:
                save_scene(scene, staging, later)
            results = task.conclude(scene, staging, later, finished=bool(self.ended))
        summary = {
            "version": run_folder.FORMAT_VERSION,
            **results,
            "steps": self.clock.step,
            "count": primitive_count(scene),
            "fit_seconds": self.clock.seconds,
            "stopped": outcome,
            "device": str(task.device),
            "renderkit": __version__,
            **notes,
            "settings": {**_settings(task, self.options), "objects": object_settings(scene)},
        }
        if staging:
            write_text(staging / run_folder.SUMMARY, to_json(summary, indent=2) + "\n")
        return summary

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

    def _save(self) -> None:
        if self.folder:
            self.folder.write_checkpoint(self._checkpoint())
            self.has_saved_steps = True

    def _checkpoint(self, with_state: bool = True) -> Checkpoint:
        """On a CPU it shares the stepper's arrays, so it is good until the next step."""
        state = self.stepper.state_dict() if with_state else {}
        return Checkpoint(
            options=self.options,
            settings=_settings(self.task, self.options),
            fingerprint=self.fingerprint,
            step=self.clock.step,
            seconds=self.clock.seconds,
            finished=self.ended,
            log=self.log,
            state={key: tensor.cpu().numpy() for key, tensor in state.items()},
            timelapse=str(self.video.path) if self.video else None,
            timelapse_replaces=self.video.replaces if self.video else None,
            relative_paths=self.relative_paths,
            input_version=self.input_version,
        )
