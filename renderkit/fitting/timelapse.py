"""A video of a fit. Its frames are files until the fit has finished, so that they outlast a kill."""

import time
from pathlib import Path

import numpy as np
import torch

from renderkit.fitting.run_folder import TIMELAPSE_FPS
from renderkit.io.images.buffer import ImageBuffer
from renderkit.io.images.reader import read_image
from renderkit.io.images.writer import write_image
from renderkit.io.video import open_frame_writer
from renderkit.io.writing import OutputPolicy
from renderkit.primitives.stepper import Positions, Stepper
from renderkit.scene.module import Scene, render_image

_FRAMES = 120
_LONGEST_SIDE = 1024
_DIGITS = 12
# The pace at the start, where most changes, against the mean pace. It then rises evenly.
_FIRST_PACE = 0.2
# A frame that a power cut takes is only missing from the video, so the folder is not synced.
_FRAME_FILE = OutputPolicy(overwrite=True, syncs_folder=False)

_TIMES = np.linspace(0, 1, _FRAMES)[1:-1]
_POSITIONS = _TIMES * (_FIRST_PACE + (1 - _FIRST_PACE) * _TIMES)


class Timelapse:
    def __init__(self, frames: Path, scene: Scene, device: torch.device) -> None:
        """`frames` is a folder of its own, in which each frame is named after its step."""
        self.frames, self.scene, self.device = frames, scene, device
        self._passed = 0

    def begin(self, stepper: Stepper, step: int, position: float) -> None:
        """Drops the frames that a killed fit took after its last checkpoint."""
        for path in self._files():
            if int(path.stem) > step:
                path.unlink()
        self._passed = int(np.searchsorted(_POSITIONS, position, side="right"))
        if not self._files():
            self.take(stepper, step)

    def due(self, positions: Positions) -> list[int]:
        """Given the position after each of the next steps, after how many of them to take a frame."""
        passed = np.maximum(np.searchsorted(_POSITIONS, positions, side="right"), self._passed)
        counts: list[int] = (np.flatnonzero(np.diff(passed, prepend=self._passed)) + 1).tolist()
        self._passed = int(passed[-1])
        return counts

    def take(self, stepper: Stepper, step: int) -> float:
        """Returns the seconds that it took, without the wait for queued steps."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
        began = time.perf_counter()
        stepper.publish()
        write_image(self.frames / f"{step:0{_DIGITS}d}.png", self._draw(), _FRAME_FILE)
        return time.perf_counter() - began

    def write(self, video: Path, policy: OutputPolicy, step: int) -> None:
        """The frames from before this step, and then the scene as it stands."""
        with open_frame_writer({"color": video}, TIMELAPSE_FPS, policy=policy) as add:
            for path in self._files():
                if int(path.stem) < step:
                    add({"color": read_image(path)})
            add({"color": self._draw()})

    def _files(self) -> list[Path]:
        return sorted(self.frames.glob("[0-9]" * _DIGITS + ".png"))

    def _draw(self) -> ImageBuffer:
        scale = min(_LONGEST_SIDE / max(self.scene.size), 1)
        return render_image(self.scene, scale=scale).clip().over_checkerboard()
