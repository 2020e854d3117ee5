"""What comes before a fit or an evaluation: its checks. Nothing here imports torch."""

import os
from dataclasses import dataclass
from pathlib import Path

from renderkit.errors import InputError
from renderkit.io.captures.formats import (
    is_capture,
    needs_poses,
    not_a_capture_error,
    reject_unsupported_capture,
)
from renderkit.io.files import require_file
from renderkit.io.g2d import is_g2d
from renderkit.io.images.buffer import ImageBuffer
from renderkit.io.images.formats import IMAGE_SUFFIXES
from renderkit.io.writing import OutputPolicy, check_folder, same_file
from renderkit.scene.source import (
    Overrides,
    SceneSource,
    overrides_from_values,
    read_source,
)
from renderkit.train.config import INIT_KEY, capture_of, describe_fit, fit_overrides, init_path
from renderkit.train.run.folder import FRAMES, IMAGE, LIVE, PENDING, TIMELAPSE, RunFolder
from renderkit.train.run.posing import Posing, check_run_spares
from renderkit.train.run.resume import resumed_overrides
from renderkit.train.run.timelapse_file import check_timelapse_format


@dataclass(frozen=True)
class FitPaths:
    """Where a fit reads and writes."""

    folder: RunFolder | None
    video: Path | None
    """Where the timelapse goes."""
    image: Path | None
    """The image file to match, if the target is one."""
    posing: Posing | None
    """Present if the target is a video, or a folder of photos with no poses."""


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
    if output and is_g2d(output) and not output.is_dir():
        raise InputError(f"{output}: a fit writes a folder; `renderkit convert` writes a lone .g2d file")
    checkpoint = None
    if output and resume and not overwrite:
        checkpoint = RunFolder(output).read_checkpoint()
        if checkpoint and isinstance(target, Path) and same_file(target, output) and not is_capture(target):
            raise InputError(
                f"{target}: is the run itself; to resume it, name the photo, capture or scene that it began "
                f"with, and give -o {output}"
            )
        overrides = resumed_overrides(RunFolder(output), checkpoint, overrides)
    source = describe_fit(target, overrides)
    capture, named = capture_of(source), source.spec.fit.target
    of_capture, footage = capture is not None, capture if capture and needs_poses(capture) else None
    folder = RunFolder(output, of_capture) if output else None
    video = _video_path(timelapse, folder)
    video_is_result = bool(video and folder and folder.is_own_timelapse(video))
    if video and footage:
        OutputPolicy(overwrite=True, inputs=(footage,)).check(video)
    if video and not video_is_result:
        # Whether a resumed run wrote the video is known once its target has been read.
        OutputPolicy(overwrite=overwrite or checkpoint is not None).check(video)
    image = None if of_capture or named is None else source.path(named)
    if image:
        require_file(image)
    if folder:
        results = [TIMELAPSE] * video_is_result + [IMAGE] * bool(source.spec.fit.bpp)
        folder.check_usable(results, resume=resume, overwrite=overwrite)
    if folder and footage:
        check_run_spares(folder, footage)
    init = init_path(overrides[INIT_KEY]) if INIT_KEY in overrides else None
    return FitPaths(folder, video, image, Posing(footage, init, checkpoint is not None) if footage else None)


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


def check_eval(model: Path, capture: Path, output: Path | None, overrides: Overrides) -> SceneSource:
    """The scene that scores a model on a capture. A run, or a file of one, brings the run's settings."""
    reject_unsupported_capture(capture)
    if not is_capture(capture):
        if is_capture(model):
            raise InputError(f"{model}: is a capture; give the model first, and then the capture")
        if not capture.exists():
            require_file(capture)
        hint = "; `renderkit diff` compares two images" if capture.suffix.lower() in IMAGE_SUFFIXES else ""
        raise InputError(f"{not_a_capture_error(capture)}{hint}")
    if output:
        check_folder(output, output)
    if not read_source(model).spec.is_3d:
        raise InputError(f"{model}: is 2D, so a capture's cameras cannot see it")
    for key, node in overrides.items():
        if key.partition(".")[0] == "fit" and key not in ("fit.holdout", "fit.max_side", "fit.refine"):
            raise InputError(f"{node.location}: {key} is for a fit, and has no part in a score")
    unrefined = overrides_from_values({"fit.refine": None})  # the run's own corrections are read
    return describe_fit(capture, unrefined | overrides | fit_overrides("{}", init=model))
