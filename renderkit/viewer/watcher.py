"""Polls a scene file that is being edited, or a run, for its newest state. Nothing here imports torch."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from renderkit.errors import InputError
from renderkit.scene.source import SCENE_FILE, Overrides, SceneSource, read_source
from renderkit.train.run.folder import LIVE, LIVE_PROGRESS, LIVE_REQUEST, fit_is_running

# A file's inode, size and modification time. None if there is no such file.
_FileStamp = tuple[int, int, int] | None

_KILLED = "The fit is not running: it was killed. To continue it, repeat its command with `--resume`."


@dataclass(frozen=True)
class SceneUpdate:
    """A new state of the watched scene."""

    source: SceneSource | None
    """The scene, or None for a fit that was killed before it wrote one."""
    progress: str
    """The status text of a fit that is running or was killed, or else empty."""


class SceneWatcher:
    """Watches a scene and the files that it names, or the snapshots of a running fit."""

    def __init__(self, path: Path, overrides: Overrides) -> None:
        self.path, self.overrides = path, overrides
        self._live = path / LIVE
        self._stamps: dict[Path, _FileStamp] = {}
        self._was_killed = False

    def request_snapshot(self) -> None:
        """Asks a running fit to write a snapshot. Call it only once the last one has been built."""
        with suppress(FileNotFoundError):
            if fit_is_running(self.path):
                (self._live / LIVE_REQUEST).touch()

    def poll(self) -> SceneUpdate | None:
        """The new state, or None if nothing changed since the last call or a fit has yet to write one."""
        progress_file = self._live / LIVE_PROGRESS
        scene_file = self.path / SCENE_FILE if self.path.is_dir() else self.path
        running = fit_is_running(self.path)
        killed = not running and self._live.is_dir()
        newest = (
            progress_file if progress_file.exists() and (running or not scene_file.exists()) else scene_file
        )
        unchanged = newest in self._stamps and all(
            _file_stamp(path) == stamp for path, stamp in self._stamps.items()
        )
        if unchanged and killed == self._was_killed:
            return None
        if not (newest.exists() or killed) and (running or (self._stamps and self.path.is_dir())):
            return None  # a run is being begun or replaced
        self._stamps, self._was_killed = {newest: _file_stamp(newest)}, killed
        if killed and not newest.exists():
            return SceneUpdate(None, _KILLED)
        source = read_source(self._live if newest is progress_file else self.path, self.overrides)
        source.require_values()
        if newest is progress_file:
            progress = _format_progress(progress_file)
            return SceneUpdate(
                source, f"{_KILLED}\nLast seen: {progress}" if killed else f"Fitting: {progress}"
            )
        self._stamps.update({path: _file_stamp(path) for path in source.object_files()})
        return SceneUpdate(source, _KILLED if killed else "")


def _file_stamp(path: Path) -> _FileStamp:
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


def _format_progress(progress_file: Path) -> str:
    """A snapshot's progress file as one line of text."""
    try:
        progress = json.loads(progress_file.read_bytes())
        quality = "" if progress["psnr"] is None else f", {progress['psnr']:.2f} dB"
        return f"{progress['position']:.0%}, step {progress['step']:,}{quality}"
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{progress_file}: is damaged") from error
