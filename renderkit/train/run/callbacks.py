"""The callbacks that write a run's files as it trains: log, checkpoints, timelapse and viewer snapshots."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from renderkit.io.files import to_json
from renderkit.io.images.buffer import ImageBuffer
from renderkit.io.images.reader import read_image
from renderkit.io.images.writer import write_image
from renderkit.io.video import open_frame_writer
from renderkit.io.writing import OutputPolicy, write_text
from renderkit.scene.module import Scene, render_image
from renderkit.scene.serialization import save_scene
from renderkit.train.callbacks import Callback, Progress, Record
from renderkit.train.run.folder import LIVE_PROGRESS, LIVE_REQUEST, TIMELAPSE_FPS, RunFolder
from renderkit.train.trainer import Trainer

CHECKPOINT_SECONDS = 60.0
# After a snapshot for a viewer, the fit works for this many times as long as that took.
_WORK_PER_SNAPSHOT = 9

_TIMELAPSE_FRAMES, _TIMELAPSE_SIDE, _STEP_DIGITS = 120, 1024, 12
# The timelapse's speed at the start, where most changes, over its mean speed. It then rises evenly.
_INITIAL_SPEED = 0.2
_FRAME_TIMES = np.linspace(0, 1, _TIMELAPSE_FRAMES)[1:-1]
_FRAME_FRACTIONS = _FRAME_TIMES * (_INITIAL_SPEED + (1 - _INITIAL_SPEED) * _FRAME_TIMES)
# A frame that a power cut takes is only missing from the video, so the folder is not synced.
_FRAME_FILE = OutputPolicy(overwrite=True, syncs_folder=False)


class LogAndCheckpoint(Callback):
    """Appends each line to the run's log, and saves a checkpoint every minute of the fit."""

    every = None

    def __init__(self, folder: RunFolder, save: Callable[[Trainer], None]) -> None:
        self.folder, self.save = folder, save

    def on_start(self, trainer: Trainer) -> None:
        self._saved_at = trainer.seconds

    def on_step(self, trainer: Trainer, progress: Progress) -> None:
        if not trainer.stopped and trainer.seconds - self._saved_at >= CHECKPOINT_SECONDS:
            self.save(trainer)
            self._saved_at = trainer.seconds

    def on_log(self, trainer: Trainer, record: Record) -> None:
        self.folder.extend_log(record)


class ViewerLink(Callback):
    """Shows a fit in progress to a viewer, which is another process.

    A viewer leaves a request in the run's folder `.live`. The fit answers with its scene as it stands, and
    then its progress. So a fit that nobody watches writes nothing.
    """

    every = None

    def __init__(self, folder: Path) -> None:
        self.folder, self._free_at = folder, 0.0

    def on_step(self, trainer: Trainer, progress: Progress) -> None:
        began, request = time.perf_counter(), self.folder / LIVE_REQUEST
        if began < self._free_at or not request.exists():
            return
        save_scene(trainer.scene, self.folder)
        request.unlink(missing_ok=True)
        write_text(
            self.folder / LIVE_PROGRESS, to_json({**progress.to_record(), "position": progress.fraction})
        )
        self._free_at = began + (1 + _WORK_PER_SNAPSHOT) * (time.perf_counter() - began)


class Timelapse(Callback):
    """A video of a fit. Its frames are files, named after their steps, so that they outlast a kill."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def tick(self, steps: NDArray[np.intp], fractions: NDArray[np.float64]) -> NDArray[Any]:
        return np.searchsorted(_FRAME_FRACTIONS, fractions, side="right")

    def on_start(self, trainer: Trainer) -> None:
        """Drops the frames that a killed fit took after its last checkpoint."""
        for path in self._frames():
            if int(path.stem) > trainer.steps_taken:
                path.unlink()
        if not self._frames():
            self._take_frame(trainer)

    def on_step(self, trainer: Trainer, progress: Progress) -> None:
        self._take_frame(trainer)

    def write(self, video: Path, policy: OutputPolicy, scene: Scene, step: int) -> None:
        """Writes the frames from before this step, and then the scene as it stands."""
        with open_frame_writer({"color": video}, TIMELAPSE_FPS, policy=policy) as add:
            for path in self._frames():
                if int(path.stem) < step:
                    add({"color": read_image(path)})
            add({"color": _render_frame(scene)})

    def _take_frame(self, trainer: Trainer) -> None:
        path = self.folder / f"{trainer.steps_taken:0{_STEP_DIGITS}d}.png"
        write_image(path, _render_frame(trainer.scene), _FRAME_FILE)

    def _frames(self) -> list[Path]:
        return sorted(self.folder.glob("[0-9]" * _STEP_DIGITS + ".png"))


def _render_frame(scene: Scene) -> ImageBuffer:
    return render_image(scene, scale=min(_TIMELAPSE_SIDE / max(scene.size), 1)).clip().over_checkerboard()
