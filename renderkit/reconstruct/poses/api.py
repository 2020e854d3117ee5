"""`renderkit.poses`, and the capture that a fit of a video or of photos without poses trains on."""

import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from renderkit.errors import InputError
from renderkit.extras import require_optional
from renderkit.io.writing import same_file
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
    footage: Footage, run: Path, earlier: Path | None, progress: Progress | None
) -> dict[str, Any]:
    """Gives a run its own capture of this footage, and returns the summary.

    That is the `earlier` capture if it lies in the run, or a copy of it, or with none a new one.
    The run's other captures are left as they are, as the run that is to be replaced still needs its own.
    """
    if earlier and same_file(earlier.parent, run):
        return _make_capture(footage, run / earlier.name, False, progress)
    names = (f"{RUN_CAPTURE}-{number}" if number > 1 else RUN_CAPTURE for number in itertools.count(1))
    output = next(run / name for name in names if files.is_vacant(run / name))
    if earlier:
        with files.staged_capture(output, overwrite=False) as staging:
            files.copy_capture(earlier, staging)
    return _make_capture(footage, output, False, progress)


def find_captures(footage: Footage, folders: Iterable[Path]) -> Iterator[Path]:
    """The captures of this footage that are one of these folders, or a run's among them: its latest first."""
    for folder in folders:
        own = sorted(folder.glob(f"{RUN_CAPTURE}*"), key=lambda path: (len(path.name), path), reverse=True)
        yield from (path for path in (*own, folder) if files.stored_summary(path, footage.digest))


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
