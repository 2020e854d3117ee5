"""Polls a scene file that is being edited, or a run, for its newest state. Nothing here imports torch."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from renderkit.errors import InputError
from renderkit.fitting.run_folder import LIVE, LIVE_PROGRESS, LIVE_REQUEST, fit_is_running
from renderkit.scene.source import SCENE_FILE, Overrides, Source, read_source

# A file's inode, size and modification time. None if there is no such file.
_Stamp = tuple[int, int, int] | None

_KILLED = "The fit is not running: it was killed. To continue it, repeat its command with `--resume`."


@dataclass(frozen=True)
class News:
    """A new state of the watched scene."""

    source: Source | None
    """The scene, or None for a fit that was killed before it wrote one."""
    progress: str
    """The status text of a fit that is running or was killed, or else empty."""


class Feed:
    """Watches a scene and the files that it names, or the snapshots of a running fit."""

    def __init__(self, path: Path, overrides: Overrides) -> None:
        self.path, self.overrides = path, overrides
        self._live = path / LIVE
        self._seen: dict[Path, _Stamp] = {}
        self._was_killed = False

    def ask(self) -> None:
        """Asks a running fit to write a snapshot. Call it only once the last one has been built."""
        with suppress(FileNotFoundError):
            if fit_is_running(self.path):
                (self._live / LIVE_REQUEST).touch()

    def news(self) -> News | None:
        """The new state, or None if nothing changed since the last call or a fit has yet to write one."""
        answer = self._live / LIVE_PROGRESS
        own = self.path / SCENE_FILE if self.path.is_dir() else self.path
        running = fit_is_running(self.path)
        killed = not running and self._live.is_dir()
        newest = answer if answer.exists() and (running or not own.exists()) else own
        unchanged = newest in self._seen and all(_stamp(path) == stamp for path, stamp in self._seen.items())
        if unchanged and killed == self._was_killed:
            return None
        if not (newest.exists() or killed) and (running or (self._seen and self.path.is_dir())):
            return None  # a run is being begun or replaced
        self._seen, self._was_killed = {newest: _stamp(newest)}, killed
        if killed and not newest.exists():
            return News(None, _KILLED)
        source = read_source(self._live if newest is answer else self.path, self.overrides)
        source.require_values()
        if newest is answer:
            progress = _described(answer)
            return News(source, f"{_KILLED}\nLast seen: {progress}" if killed else f"Fitting: {progress}")
        self._seen.update({path: _stamp(path) for path in source.object_files()})
        return News(source, _KILLED if killed else "")


def _stamp(path: Path) -> _Stamp:
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


def _described(answer: Path) -> str:
    """A snapshot's progress file as one line of text."""
    try:
        progress = json.loads(answer.read_bytes())
        quality = "" if progress["psnr"] is None else f", {progress['psnr']:.2f} dB"
        return f"{progress['position']:.0%}, step {progress['step']:,}{quality}"
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{answer}: is damaged") from error
