"""Which capture a fit or an evaluation of footage uses. Nothing here imports torch.

Each posing has coordinates of its own, so a model is only ever given the capture that it was trained on.
"""

from pathlib import Path
from typing import Any, NamedTuple

from renderkit.errors import InputError
from renderkit.io.captures.discovery import find_photos
from renderkit.io.captures.formats import needs_poses
from renderkit.io.writing import same_file
from renderkit.reconstruct.poses.api import find_captures, pose_for_run
from renderkit.reconstruct.poses.folder import is_unedited, read_record, stored_summary
from renderkit.reconstruct.poses.footage import Footage, find_footage
from renderkit.reconstruct.poses.worker import Progress
from renderkit.train.run.folder import RunFolder
from renderkit.train.run.stored import StoredRun

_OTHER_COORDINATES = "new poses would have other coordinates"


class Posing(NamedTuple):
    """A fit's video or folder of photos, with its `--init`, and whether it goes on from a checkpoint."""

    source: Path
    init: Path | None
    resumes: bool

    def run(self, run: Path, progress: Progress | None = None, *, is_kept: bool = True) -> dict[str, Any]:
        """Gives the run a capture, and returns its summary. A run that is not kept has no neighbours."""
        footage = find_footage(self.source)
        beside = sorted(run.absolute().parent.glob("*/")) if is_kept else []
        return pose_for_run(footage, run, self._earlier_capture(footage, run, beside), progress)

    def _earlier_capture(self, footage: Footage, run: Path, beside: list[Path]) -> Path | None:
        own = next(find_captures(footage, [run]), None)
        if self.resumes and not own:
            raise InputError(
                f"{run}: was not trained on {self.source} as it is now, and {_OTHER_COORDINATES}; give "
                "--overwrite in place of --resume to start anew"
            )
        if self.init and not self.resumes and StoredRun(self.init).capture:
            trained = _trained_capture(self.init, footage)
            is_copy = own and not same_file(trained.parent, run) and read_record(own) == read_record(trained)
            return own if is_copy else trained
        found = own or next(filter(is_unedited, find_captures(footage, beside)), None)
        if self.init and not found:
            raise InputError(
                f"{self.source}: has no camera poses yet, and {_OTHER_COORDINATES} than {self.init}; fit the "
                "capture that it was trained on"
            )
        return found


def check_run_spares(folder: RunFolder, source: Path) -> None:
    """Refuses a run whose files would replace the footage, or be taken for more of it."""
    folder.check_spares([source])
    if source.is_dir():
        photos = find_photos(source)[0]
        is_among_photos = photos != source and folder.path.resolve().is_relative_to(photos.resolve())
        if is_among_photos or same_file(folder.path, source):
            raise InputError(f"{folder.path}: is among the photos; give -o for a folder of the run's own")


def posed_capture(model: Path, capture: Path) -> Path:
    """The capture that a run made of a video or of photos. Any other path is returned as it is."""
    return _trained_capture(model, find_footage(capture)) if needs_poses(capture) else capture


def _trained_capture(model: Path, footage: Footage) -> Path:
    if not (capture := StoredRun(model).capture):
        raise InputError(
            f"{footage.path}: has no camera poses, and {model} is not a run that posed it; name the capture "
            "that it was trained on, such as RUN/capture"
        )
    if not stored_summary(capture, footage.digest):
        raise InputError(
            f"{model}: was not trained on {footage.path} as it is now, and {_OTHER_COORDINATES}; name its "
            f"own capture, {capture}"
        )
    return capture
