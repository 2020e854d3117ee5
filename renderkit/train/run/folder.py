"""A run's folder: which files in it are the run's, and putting new results in place.

Results are written to the subfolder `.pending`, and renamed into the run once all are whole. A fit that is to
replace an earlier run keeps its checkpoint and log there too, until it has finished. The manifest is written
last and moved last, so one that is found in `.pending` means that a killed fit left the renaming half done.

Nothing here imports torch.
"""

import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from renderkit.errors import InputError
from renderkit.interrupts import deferred_interrupt
from renderkit.io.captures.formats import has_poses
from renderkit.io.files import to_json
from renderkit.io.images.formats import WRITABLE_SUFFIXES
from renderkit.io.locks import flock, folder_lock, is_locked
from renderkit.io.writing import (
    OutputPolicy,
    check_folder,
    remove_partial_files,
    replace_file,
    same_file,
    sync_folder,
    with_filename,
    write_text,
)
from renderkit.scene.source import CAMERAS_FILE, MODEL_FILE, SCENE_FILE, SPLATS_FILE
from renderkit.train.callbacks import Record
from renderkit.train.run.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from renderkit.train.run.manifest import (
    MANIFEST,
    Checksums,
    file_checksum,
    is_unchanged,
    read_manifest,
    saved_scene_checksum,
    write_manifest,
)

# That of summary.json and cameras.json.
FORMAT_VERSION = 1

CHECKPOINT, LOG, SUMMARY = "checkpoint.safetensors", "log.jsonl", "summary.json"
RENDER, RENDER_FLOAT, COMPARE, CURVES = "render.png", "render.exr", "compare.png", "curves.png"
# With `bpp`.
IMAGE = "image.g2d"
TIMELAPSE, TIMELAPSE_FPS = "timelapse.mp4", 30
PENDING, TENSORBOARD = ".pending", "tensorboard"
# Until the fit has finished: a folder of the timelapse's frames.
FRAMES = ".timelapse"
# While the fit runs: a folder through which it talks to a viewer, and two files in it. See `ViewerLink`.
LIVE, LIVE_REQUEST, LIVE_PROGRESS = ".live", "request", "progress.json"
# A capture's folder of each scored photo beside its render, under a name with this suffix.
VIEWS, VIEW_SUFFIX = "views", ".compare.png"
# Each of these stands for the run's scene, as the model of `--init` or `eval`.
SCENE_FILES = (SCENE_FILE, MODEL_FILE, SPLATS_FILE, IMAGE)
_RESULTS = (SCENE_FILE, MODEL_FILE, RENDER, COMPARE, CURVES, SUMMARY)

# A link in a run is replaced, because the file that it names is not the run's.
RUN_FILE = OutputPolicy(overwrite=True, follow_links=False)

# What the first bytes of these files hold if a fit wrote them.
_SIGNATURES = {
    CHECKPOINT: (b'{"__metadata__":{"renderkit":',),
    LOG: (b'{"step": ', b'"seconds": ', b'"psnr": ', b'"count": '),
    SUMMARY: (b'"fit_seconds": ', b'"renderkit": '),
}
_SIGNATURE_BYTES = 4096
_BUSY = "another fit is running there; stop it, or give -o for another folder"
_SUMMARY_KEYS = {"psnr", "ssim", "fit_psnr", "steps", "count", "fit_seconds", "stopped", "device", "settings"}


@dataclass(frozen=True)
class RunFolder:
    path: Path
    of_capture: bool = False

    @property
    def is_replacing(self) -> bool:
        """Whether a fit has begun that will replace the run here once it finishes."""
        return (self.path / PENDING / CHECKPOINT).is_file()

    @property
    def holds_earlier_run(self) -> bool:
        """Whether a replacement has begun, and has not yet renamed any of its results."""
        return self.is_replacing and read_manifest(self.path / PENDING) is None

    @property
    def state_folder(self) -> Path:
        """Where the newest fit has its checkpoint, its log and its timelapse's frames."""
        return self.path / PENDING if self.is_replacing else self.path

    def check_usable(self, other_results: Iterable[str] = (), *, resume: bool, overwrite: bool) -> None:
        """Refuses a folder that a fit may not use. It changes nothing, and `occupied` checks again."""
        if resume and overwrite:
            raise InputError("give --resume or --overwrite, not both")
        if not self.path.is_dir() and (self.path.exists() or self.path.suffix.lower() in WRITABLE_SUFFIXES):
            raise InputError(f"{self.path}: names a file, but a run is a folder, which gets {RENDER}")
        if self.of_capture and has_poses(self.path):
            raise InputError(f"{self.path}: holds a capture; give -o for a folder of the run's own")
        if (self.path / LIVE).is_dir():
            with folder_lock(self.path, _BUSY, shared=True):
                pass
        self._check_earlier_run(resume=resume, overwrite=overwrite)
        if not (resume and (self.state_folder / CHECKPOINT).exists()):  # a finished one writes nothing
            self.check_writable(other_results, replace_run=overwrite)

    def holds(self, model: Path) -> bool:
        """Whether a path is this run, or its scene in any of its files."""
        return any(same_file(model, self.path / name) for name in ("", *SCENE_FILES))

    def check_spares(self, inputs: Iterable[Path]) -> None:
        """Refuses an input that is one of the run's own files."""
        own = {(self.path / name).resolve() for name in self._own_files()}
        pending = (self.path / PENDING).resolve()
        for path in inputs:
            if (resolved := path.resolve()) in own or resolved.is_relative_to(pending):
                raise InputError(f"{path}: the run would replace this input; give -o for another folder")

    def check_writable(self, other_results: Iterable[str] = (), *, replace_run: bool) -> None:
        """Refuses if a file is in the way that is write-protected, not the run's, or edited by the user.

        With `replace_run`, all the run's files go, edited or not.
        """
        check_folder(self.path, self.path / SCENE_FILE)
        own = self._own_files()
        names = [*_RESULTS, CHECKPOINT, LOG, *other_results, *(own if replace_run else ())]
        if self.of_capture:
            names += [SPLATS_FILE, CAMERAS_FILE, *self._views()]
            check_folder(self.path / VIEWS, self.path / VIEWS)
        if not own and read_manifest(self.path) is None:
            self._refuse_foreign([MANIFEST, PENDING, LIVE, FRAMES])
        self._refuse_foreign(name for name in names if name not in own)
        for name in filter(own.__contains__, dict.fromkeys(names)):
            RUN_FILE.check(path := self.path / name)
            if not (replace_run or own[name] is None or is_unchanged(path, own[name])):
                raise InputError(
                    f"{path}: was changed after the run wrote it, and the fit would replace it; move it away"
                )

    @contextmanager
    def occupied(self, *, resume: bool, overwrite: bool) -> Iterator[None]:
        """Keeps other fits out, until this one ends or is killed."""
        self.path.mkdir(parents=True, exist_ok=True)
        with folder_lock(self.path, _BUSY):
            if read_manifest(self.path / PENDING) is not None:
                self._move_results()
            self._check_earlier_run(resume=resume, overwrite=overwrite)
            yield

    @contextmanager
    def live(self) -> Iterator[Path]:
        """An empty folder, which lasts until the results have been written."""
        folder = self.path / LIVE
        shutil.rmtree(folder, ignore_errors=True)  # a killed run's
        folder.mkdir(exist_ok=True)
        try:
            with flock(folder):
                yield folder
        finally:
            # A viewer may leave a request between the folder's emptying and its removal, but not two.
            shutil.rmtree(folder, ignore_errors=True)
            shutil.rmtree(folder, ignore_errors=True)

    def begin(self, checkpoint: Checkpoint) -> None:
        """Starts a new fit with this checkpoint. An earlier run stays, but not an unfinished replacement."""
        _remove(self.path / PENDING)
        if self._own_files():
            write_checkpoint(self.path / PENDING / CHECKPOINT, checkpoint, RUN_FILE)
        else:
            _remove(self.path / FRAMES)
            write_manifest(self.path, {}, RUN_FILE)
            write_checkpoint(self.path / CHECKPOINT, checkpoint, RUN_FILE)

    def abandon_replacement(self) -> None:
        """Leaves the earlier run as if no fit had set out to replace it."""
        shutil.rmtree(self.path / PENDING, ignore_errors=True)

    def clear_leftovers(self) -> None:
        """Removes what a killed fit was in the middle of writing."""
        for folder in (self.path, self.path / VIEWS):
            remove_partial_files(folder)
        self._clear_staged_results()

    @contextmanager
    def staged_results(self, *, finished: bool) -> Iterator[Path]:
        """Gives a folder for the results, which take their places in the run when the block ends.

        Those of an unfinished replacement stay where they are.
        """
        pending, replace_run = self.path / PENDING, self.is_replacing
        pending.mkdir(exist_ok=True)
        try:
            yield pending
            if replace_run and not finished:
                return
            names = self._staged_results()
            self.check_writable(names, replace_run=replace_run)
            kept = {} if replace_run else self._own_files()
            checksums = {name: checksum for name, checksum in kept.items() if name not in (CHECKPOINT, LOG)}
            checksums |= {name: file_checksum(pending / name) for name in names}
            write_manifest(pending, checksums, RUN_FILE)
        except BaseException:
            self._clear_staged_results()
            raise
        with deferred_interrupt() as interrupted:
            self._move_results()
            if finished:
                _remove(self.path / FRAMES)
        if interrupted.is_set():
            raise KeyboardInterrupt

    def begin_log(self, records: Iterable[Record]) -> None:
        write_text(self.state_folder / LOG, "".join(to_json(record) + "\n" for record in records), RUN_FILE)

    def extend_log(self, record: Record) -> None:
        with with_filename(path := self.state_folder / LOG), path.open("a", encoding="utf-8") as log:
            log.write(to_json(record) + "\n")

    def write_checkpoint(self, checkpoint: Checkpoint) -> None:
        write_checkpoint(self.state_folder / CHECKPOINT, checkpoint, RUN_FILE)

    def read_checkpoint(self) -> Checkpoint | None:
        path = self.state_folder / CHECKPOINT
        return read_checkpoint(path) if path.exists() else None

    def checkpoint_stamp(self) -> tuple[int, int] | None:
        """A value that changes whenever a fit writes the checkpoint."""
        if not (path := self.state_folder / CHECKPOINT).exists():
            return None
        status = path.stat()
        return status.st_ino, status.st_mtime_ns

    def final_summary(self, checkpoint: Checkpoint) -> dict[str, Any] | None:
        """The run's summary, if the results of this finished checkpoint are all in place."""
        unfinished = (self.path / PENDING / CHECKPOINT, self.path / PENDING / MANIFEST, self.path / FRAMES)
        if any(path.exists() for path in unfinished) or not (self.path / MODEL_FILE).exists():
            return None
        if checkpoint.settings.get("bpp") and not (self.path / IMAGE).exists():
            return None
        try:
            summary = dict(json.loads((self.path / SUMMARY).read_bytes()))
        except (FileNotFoundError, ValueError, TypeError, RecursionError):
            return None
        ending = summary.get("steps"), summary.get("stopped")
        if ending != (checkpoint.step, checkpoint.finished) or not summary.keys() >= _SUMMARY_KEYS:
            return None
        return summary | {key: math.inf for key in ("psnr", "fit_psnr") if summary[key] is None}

    def is_own_timelapse(self, video: Path) -> bool:
        """Whether the video has the name that makes it one of the run's results."""
        return video.name == TIMELAPSE and (video.parent == self.path or same_file(video.parent, self.path))

    def _check_earlier_run(self, *, resume: bool, overwrite: bool) -> None:
        own, resumable = self._own_files(), (self.state_folder / CHECKPOINT).exists()
        # A run that has only its log resumes from the start.
        if overwrite or not (own or self.is_replacing) or (resume and (resumable or list(own) == [LOG])):
            return
        unfinished = f"the fit in {PENDING}, which will replace it" if self.is_replacing else "it"
        go_on = f"--resume to go on with {unfinished}, " if resumable else ""
        missing = " but no checkpoint" if resume else ""
        raise InputError(
            f"{self.path}: already holds {[PENDING, *own][-1]}{missing}; give {go_on}--overwrite to replace "
            "it, or -o for another folder"
        )

    def _refuse_foreign(self, names: Iterable[str]) -> None:
        for name in names:
            if os.path.lexists(self.path / name):
                raise InputError(
                    f"{self.path}: already holds {name}, which is not part of a run; move it away, or "
                    "give -o for another folder"
                )

    def _own_files(self) -> Checksums:
        """The files here that a fit wrote, though the user may have edited them since."""
        listed = read_manifest(self.path)
        if not any(_has_signature(self.path / name, parts) for name, parts in _SIGNATURES.items()):
            # No run is left, so what has one of its names may be a new file of the user's.
            return {name: crc for name, crc in (listed or {}).items() if is_unchanged(self.path / name, crc)}
        if listed is None:
            views = self._views()
            of_capture = [SPLATS_FILE, CAMERAS_FILE, *views] if views else []
            listed = dict.fromkeys([*of_capture, RENDER_FLOAT, TIMELAPSE, *_RESULTS])
            listed[SCENE_FILE] = saved_scene_checksum(self.path)
        files = {LOG: None, CHECKPOINT: None, **listed, **(read_manifest(self.path / PENDING) or {})}
        return {name: checksum for name, checksum in files.items() if os.path.lexists(self.path / name)}

    def _views(self) -> list[str]:
        return [f"{VIEWS}/{path.name}" for path in (self.path / VIEWS).glob(f"*{VIEW_SUFFIX}")]

    def _staged_results(self) -> list[str]:
        """The summary comes last, so that whoever waits for it finds the rest."""
        pending = self.path / PENDING
        paths = (path.relative_to(pending) for path in pending.rglob("*") if path.is_file())
        names = (str(path) for path in paths if path.parts[0] not in (CHECKPOINT, LOG, FRAMES, MANIFEST))
        return sorted(names, key=lambda name: (name == SUMMARY, name))

    def _clear_staged_results(self) -> None:
        pending = self.path / PENDING
        if not self.is_replacing:
            _remove(pending)
        for name in (MANIFEST, *self._staged_results()):
            (pending / name).unlink(missing_ok=True)

    def _move_results(self) -> None:
        """Renames the files of `.pending` into the run. After a kill, calling it again does the rest."""
        pending = self.path / PENDING
        listed = read_manifest(pending) or {}
        stale = {
            name: crc for name, crc in self._own_files().items() if name not in (*listed, CHECKPOINT, LOG)
        }
        if self.is_replacing:
            _remove(self.path / FRAMES)
        for name in (*self._staged_results(), LOG, CHECKPOINT):
            if (pending / name).exists():
                with with_filename(self.path / name):
                    (self.path / name).parent.mkdir(exist_ok=True)
                    replace_file(pending / name, self.path / name)
        for name, checksum in stale.items():
            path = self.path / name
            if path.parent.resolve().is_relative_to(self.path.resolve()) and is_unchanged(path, checksum):
                path.unlink()
        for folder in {(self.path / name).parent for name in listed}:
            sync_folder(folder)
        replace_file(pending / MANIFEST, self.path / MANIFEST)
        _remove(pending)


def view_path(folder: Path, stem: str) -> Path:
    return folder / VIEWS / f"{stem}{VIEW_SUFFIX}"


def fit_is_running(run: Path) -> bool:
    """Whether a fit is running in the folder. A killed one leaves `.live` behind, but not its lock."""
    return is_locked(run / LIVE)


def _has_signature(path: Path, parts: tuple[bytes, ...]) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(_SIGNATURE_BYTES)
    return all(part in head for part in parts)


def _remove(folder: Path) -> None:
    if folder.is_symlink():
        folder.unlink()
    elif folder.is_dir():
        shutil.rmtree(folder)
