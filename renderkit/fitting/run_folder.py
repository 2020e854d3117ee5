"""The files of a run, and the rules on replacing them. Nothing here imports torch."""

import fcntl
import json
import os
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from renderkit.errors import InputError
from renderkit.io.captures.layout import holds_poses
from renderkit.io.files import to_json
from renderkit.io.image_writer import WRITABLE_SUFFIXES
from renderkit.io.tensors import Arrays, read_tensors, write_tensors
from renderkit.io.video import check_video, is_video
from renderkit.io.writing import naming, remove_partial_files, replacing, write_text
from renderkit.scene.source import MODEL_FILE, SCENE_FILE

FORMAT_VERSION = 1

CHECKPOINT, LOG, SUMMARY = "checkpoint.safetensors", "log.jsonl", "summary.json"
RENDER, RENDER_FLOAT, COMPARE, CURVES = "render.png", "render.exr", "compare.png", "curves.png"
TIMELAPSE, TIMELAPSE_FPS = "timelapse.mp4", 30
# Until the fit has finished: a folder of the timelapse's frames, and in it the path of their video.
FRAMES, _VIDEO_PATH = ".timelapse", "video"
# While the fit runs: a folder through which it talks to a viewer, and two files in it. See live.py.
LIVE, LIVE_REQUEST, LIVE_PROGRESS = ".live", "request", "progress.json"
# Of a capture. The folder has each scored photo beside its render, under a name with this end.
SPLATS, CAMERAS, VIEWS, _VIEW_END = "splats.ply", "cameras.json", "views", ".compare.png"
_RESULTS = (SCENE_FILE, MODEL_FILE, RENDER, RENDER_FLOAT, COMPARE, CURVES, TIMELAPSE, SUMMARY)
_CAPTURE_RESULTS = (SPLATS, CAMERAS)

Record = dict[str, Any]


@dataclass(frozen=True)
class Checkpoint:
    options: dict[str, Any]
    """The overrides that the fit was begun with, and the defaults that it chose."""
    settings: dict[str, Any]
    """What they came to."""
    fingerprint: int
    step: int
    seconds: float
    finished: str | None
    """Why the fit ended, if it has."""
    log: list[Record]
    state: Arrays


@dataclass(frozen=True)
class RunFolder:
    path: Path
    of_capture: bool = False

    @property
    def _results(self) -> tuple[str, ...]:
        """Where no capture is or was fitted, files with the names of a capture's are the user's."""
        had_capture = (self.path / VIEWS).is_dir() and any(self._views())
        return (*_CAPTURE_RESULTS, *_RESULTS) if self.of_capture or had_capture else _RESULTS

    def _views(self) -> Iterable[Path]:
        return (self.path / VIEWS).glob(f"*{_VIEW_END}")

    def check_usable(self, *, resume: bool, overwrite: bool) -> None:
        if resume and overwrite:
            raise InputError("give --resume or --overwrite, not both")
        if not self.path.is_dir() and (self.path.exists() or self.path.suffix.lower() in WRITABLE_SUFFIXES):
            raise InputError(f"{self.path}: names a file, but a run is a folder, which gets {RENDER}")
        if self.of_capture and holds_poses(self.path):
            raise InputError(f"{self.path}: holds a capture; give -o for a folder of the run's own")
        if (self.path / LIVE).is_dir():
            with self._locked(fcntl.LOCK_SH):
                pass
        present = [name for name in (LOG, CHECKPOINT, *self._results) if (self.path / name).exists()]
        # A run that has only its log resumes from the start.
        if overwrite or not present or (resume and (CHECKPOINT in present or present == [LOG])):
            return
        go_on = "--resume to go on with it, " if CHECKPOINT in present else ""
        missing = " but no checkpoint" if resume else ""
        raise InputError(
            f"{self.path}: already holds {present[-1]}{missing}; give {go_on}--overwrite to replace it, "
            "or -o for another folder"
        )

    def check_spares(self, inputs: Iterable[Path]) -> None:
        own = {(self.path / name).resolve() for name in (CHECKPOINT, LOG, *self._results)}
        for path in inputs:
            if path.resolve() in own:
                raise InputError(f"{path}: the run would replace this input; give -o for another folder")

    def clear(self) -> None:
        """Removes a run's own files, and no others. The checkpoint goes last, in case of a kill."""
        for path in [*(self.path / name for name in self._results), *self._views()]:
            path.unlink(missing_ok=True)
        self.clear_frames()
        (self.path / CHECKPOINT).unlink(missing_ok=True)

    def clear_leftovers(self) -> None:
        """What a killed run was in the middle of writing."""
        for folder in (self.path, self.path / VIEWS):
            remove_partial_files(folder)

    @contextmanager
    def occupied(self) -> Iterator[None]:
        """Keeps other fits out, until this one ends or is killed."""
        self.path.mkdir(parents=True, exist_ok=True)
        with self._locked(fcntl.LOCK_EX):
            yield

    @contextmanager
    def _locked(self, mode: int) -> Iterator[None]:
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            with suppress(OSError):  # a network's file system may have no such locks
                try:
                    fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise InputError(
                        f"{self.path}: another fit is running there; stop it, or give -o for another folder"
                    ) from None
            yield
        finally:
            os.close(descriptor)

    @contextmanager
    def live(self) -> Iterator[Path]:
        """An empty folder, which lasts until the results have been written."""
        folder = self.path / LIVE
        shutil.rmtree(folder, ignore_errors=True)  # a killed run's
        folder.mkdir(exist_ok=True)
        try:
            with _flock(folder, fcntl.LOCK_EX):
                yield folder
        finally:
            # A viewer may leave a request between the folder's emptying and its removal, but not two.
            shutil.rmtree(folder, ignore_errors=True)
            shutil.rmtree(folder, ignore_errors=True)

    def begin_frames(self, video: Path) -> Path:
        """Returns their folder. A video within the run is noted by its place there, as a run may be moved."""
        own, video = self.path.resolve(), video.parent.resolve() / video.name
        with replacing(self.path / FRAMES / _VIDEO_PATH) as temporary:
            temporary.write_bytes(os.fsencode(video.relative_to(own) if video.is_relative_to(own) else video))
        return self.path / FRAMES

    def unfinished_video(self) -> Path | None:
        note = self.path / FRAMES / _VIDEO_PATH
        return timelapse_path(self.path / os.fsdecode(note.read_bytes()), self) if note.exists() else None

    def clear_frames(self) -> None:
        if (self.path / FRAMES).is_dir():
            shutil.rmtree(self.path / FRAMES)

    def begin_log(self, records: Iterable[Record]) -> None:
        write_text(self.path / LOG, "".join(to_json(record) + "\n" for record in records))

    def extend_log(self, record: Record) -> None:
        with naming(self.path / LOG), (self.path / LOG).open("a", encoding="utf-8") as log:
            log.write(to_json(record) + "\n")

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_text(self.path / SUMMARY, to_json(summary, indent=2) + "\n")

    def write_checkpoint(self, checkpoint: Checkpoint) -> None:
        header = {key: value for key, value in vars(checkpoint).items() if key != "state"}
        header["checksum"] = _checksum(header, checkpoint.state)
        write_tensors(self.path / CHECKPOINT, checkpoint.state, "checkpoint", header)

    def read_checkpoint(self) -> Checkpoint | None:
        if not (path := self.path / CHECKPOINT).exists():
            return None
        state, header = read_tensors(path, "checkpoint")
        if "checksum" in header and header["checksum"] != _checksum(header, state):
            raise InputError(f"{path}: is damaged; give --overwrite to start again")
        try:
            return Checkpoint(
                state=state, **{key: header[key] for key in Checkpoint.__annotations__ if key != "state"}
            )
        except KeyError:
            raise InputError(f"{path}: is not a renderkit checkpoint") from None


def fit_is_running(run: Path) -> bool:
    """Whether a fit is running in the folder. A killed one leaves `.live` behind, but not its lock."""
    try:
        with _flock(run / LIVE, fcntl.LOCK_SH | fcntl.LOCK_NB) as locked:
            return not locked  # where there are no locks, the folder is all there is to go by
    except BlockingIOError:
        return True
    except OSError:
        return False


@contextmanager
def _flock(folder: Path, mode: int) -> Iterator[bool]:
    """Gives whether the folder is locked: a network's file system may have no such locks."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, mode)
            locked = True
        except BlockingIOError:
            raise
        except OSError:
            locked = False
        yield locked
    finally:
        os.close(descriptor)


def _checksum(header: dict[str, Any], state: Arrays) -> int:
    """Of the header, and of the arrays' names, types and shapes. Their values would take long."""
    layout = {name: (array.dtype.name, array.shape) for name, array in sorted(state.items())}
    values = {key: value for key, value in header.items() if key not in ("kind", "version", "checksum")}
    return zlib.crc32(json.dumps([values, layout]).encode())


def view_path(folder: Path, stem: str) -> Path:
    return folder / VIEWS / f"{stem}{_VIEW_END}"


def timelapse_path(
    wanted: bool | str | os.PathLike[str] | None, folder: RunFolder | None, *, replace: bool = True
) -> Path | None:
    """Where the video goes, if one is wanted. Refuses one that could not be written."""
    if wanted is None or wanted is False:
        return None
    if wanted is not True:
        path = Path(wanted)
    elif folder:
        path = folder.path / TIMELAPSE
    else:
        raise InputError("timelapse: needs a path of its own, or `output`, the run folder")
    if not is_video(path):
        raise InputError(f"{path}: a timelapse is a .mp4 or a .gif")
    if path.is_dir():
        raise InputError(f"{path}: is a folder, not a file")
    if wanted is not True and path.exists() and not replace:
        raise InputError(f"{path}: is there already; give --overwrite to replace it with the timelapse")
    check_video(path, TIMELAPSE_FPS)
    return path
