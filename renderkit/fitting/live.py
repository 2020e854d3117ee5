"""Showing a fit in progress to a viewer, which is another process.

While it runs, a fit has a folder `.live` in its run. A viewer leaves a request there, and the fit answers
with its scene as it stands, and then its progress. So a fit that nobody watches writes nothing.
"""

import time
from dataclasses import asdict
from pathlib import Path

from renderkit.fitting.events import Progress
from renderkit.fitting.run_folder import LIVE_PROGRESS, LIVE_REQUEST
from renderkit.io.files import to_json
from renderkit.io.writing import write_text
from renderkit.primitives.stepper import Stepper
from renderkit.scene.module import Scene
from renderkit.scene.serialization import save_scene

# After an answer, the fit works for this many times as long as that took.
_WORK_PER_ANSWER = 9


class Live:
    def __init__(self, folder: Path, scene: Scene) -> None:
        self.folder, self.scene = folder, scene
        self._free_at = 0.0

    def answer(self, stepper: Stepper, progress: Progress) -> float:
        """If a viewer has asked. Returns the seconds that it took."""
        began, request = time.perf_counter(), self.folder / LIVE_REQUEST
        if began < self._free_at or not request.exists():
            return 0.0
        stepper.publish()
        save_scene(self.scene, self.folder)
        request.unlink(missing_ok=True)
        write_text(self.folder / LIVE_PROGRESS, to_json(asdict(progress)))
        seconds = time.perf_counter() - began
        self._free_at = began + (1 + _WORK_PER_ANSWER) * seconds
        return seconds
