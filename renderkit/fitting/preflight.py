"""The checks of a fit that come before any work. Nothing here imports torch."""

import os
from dataclasses import dataclass
from pathlib import Path

from renderkit.errors import InputError
from renderkit.fitting.job import capture_of, describe_job
from renderkit.fitting.resume import resumed_overrides
from renderkit.fitting.run_folder import FRAMES, LIVE, PENDING, TIMELAPSE, RunFolder
from renderkit.fitting.timelapse_file import check_timelapse_format
from renderkit.io.captures.formats import is_capture
from renderkit.io.files import require_file
from renderkit.io.images.buffer import ImageBuffer
from renderkit.io.writing import OutputPolicy, same_file
from renderkit.scene.source import Overrides


@dataclass(frozen=True)
class FitPaths:
    folder: RunFolder | None
    video: Path | None
    """Where the timelapse goes."""
    picture: Path | None
    """The image file to match, if the target is one."""


def check_fit(
    target: Path | ImageBuffer,
    overrides: Overrides,
    output: Path | None,
    *,
    timelapse: bool | str | os.PathLike[str] | None,
    resume: bool,
    overwrite: bool,
) -> FitPaths:
    """Refuses a wrong scene, a missing target, and a run folder or a timelapse that may not be written."""
    checkpoint = None
    if output and resume and not overwrite:
        checkpoint = RunFolder(output).read_checkpoint()
        if checkpoint and isinstance(target, Path) and same_file(target, output) and not is_capture(target):
            raise InputError(
                f"{target}: is the run itself; to resume it, name the photo, capture or scene that it began "
                f"with, and give -o {output}"
            )
        overrides = resumed_overrides(RunFolder(output), checkpoint, overrides)
    source = describe_job(target, overrides)
    of_capture, named = capture_of(source) is not None, source.spec.fit.target
    folder = RunFolder(output, of_capture) if output else None
    video = _video_path(timelapse, folder)
    video_is_result = bool(video and folder and folder.is_own_timelapse(video))
    if video and not video_is_result:
        # Whether a resumed run wrote the video is known once its target has been read.
        OutputPolicy(overwrite=overwrite or checkpoint is not None).check(video)
    picture = None if of_capture or named is None else source.path(named)
    if picture:
        require_file(picture)
    if folder:
        folder.check_usable([TIMELAPSE] * video_is_result, resume=resume, overwrite=overwrite)
    return FitPaths(folder, video, picture)


def _video_path(wanted: bool | str | os.PathLike[str] | None, folder: RunFolder | None) -> Path | None:
    if wanted is None or wanted is False:
        return None
    if wanted is not True:
        path = Path(wanted)
    elif folder:
        path = folder.path / TIMELAPSE
    else:
        raise InputError("timelapse: needs a path of its own, or `output`, the run folder")
    check_timelapse_format(path)
    for name in (FRAMES, LIVE, PENDING):
        if folder and path.resolve().is_relative_to((folder.path / name).resolve()):
            raise InputError(
                f"{path}: {name} is the fit's own, and is removed; give --timelapse-file another folder"
            )
    return path
