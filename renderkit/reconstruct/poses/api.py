"""`renderkit.poses`, and the capture that a fit of a video or of photos without poses trains on."""

import itertools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from renderkit.errors import InputError
from renderkit.extras import require_optional
from renderkit.reconstruct.poses import folder as files
from renderkit.reconstruct.poses.footage import Footage, find_footage
from renderkit.reconstruct.poses.worker import Progress, run_worker

RUN_CAPTURE = "capture"
"""The folder in a run that holds the capture which its fit posed."""


def poses(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    frames: int | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Makes a COLMAP capture of a video or a folder of photos, as `renderkit poses` does.

    Args:
        output: a new or empty folder. If it already holds the capture of this source, that is kept.
        frames: how many frames to take from a video. The default suits its motion.
        overwrite: lets the capture replace one that an earlier call wrote.
        progress: is called with the fraction that is done and the stage's name.

    Returns:
        The summary, with the number of `frames` and of those `placed`.

    Raises:
        ValueError: for a wrong file or option, or footage that cannot be posed, with how to shoot it again.
    """
    return _make_capture(find_footage(Path(source), frames), Path(output), overwrite, progress)


def pose_for_run(
    source: Path, run: Path, other_runs: Iterable[Path], progress: Progress | None
) -> dict[str, Any]:
    """Gives a run its own capture of this source, and returns the summary.

    The poses are the run's, or a copy of those of one of the other runs or captures, or else new.
    A capture of other footage is left as it is, as the run that is to be replaced still needs it.
    """
    footage = find_footage(source)
    if found := find_capture(footage, [run]):
        return _make_capture(footage, found, False, progress)
    names = (f"{RUN_CAPTURE}-{number}" if number > 1 else RUN_CAPTURE for number in itertools.count(1))
    output = next(run / name for name in names if files.is_vacant(run / name))
    if found := find_capture(footage, other_runs):
        with files.staged_capture(output, overwrite=False) as staging:
            files.copy_capture(found, staging)
    return _make_capture(footage, output, False, progress)


def find_capture(footage: Footage, folders: Iterable[Path]) -> Path | None:
    """The first capture of this footage that is one of these folders, or a run's among them."""
    candidates = (path for folder in folders for path in (*sorted(folder.glob(f"{RUN_CAPTURE}*")), folder))
    return next((path for path in candidates if files.stored_summary(path, footage.digest)), None)


def _make_capture(
    footage: Footage, output: Path, overwrite: bool, progress: Progress | None
) -> dict[str, Any]:
    if not overwrite and (summary := files.stored_summary(output, footage.digest)):
        return {"output": str(output), **summary, "reused": True}
    if any(path.resolve().is_relative_to(output.resolve()) for path in footage.files):
        raise InputError(f"{output}: holds the input; give -o for a folder of the capture's own")
    for module in ("pycolmap", *["av"] * footage.is_video):
        require_optional(module, f"{footage.path}: has no camera poses, and making them", extra="poses")
    with files.staged_capture(output, overwrite=overwrite) as staging:
        summary = run_worker(footage, staging, progress or (lambda done, stage: None))
        files.write_record(staging, footage.digest, summary)
    return {"output": str(output), **summary, "reused": False}
