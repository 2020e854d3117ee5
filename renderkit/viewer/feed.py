"""The newest state of what is viewed: a file that is being edited, or a run. Nothing here imports torch."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from renderkit.errors import InputError
from renderkit.fitting.run_folder import LIVE, LIVE_PROGRESS, LIVE_REQUEST, fit_is_running
from renderkit.scene.source import SCENE_FILE, Overrides, Source, read_source

# Changes when a file does. None if there is no such file.
_Stamp = tuple[int, int, int] | None

_KILLED = "The fit is not running: it was killed. To continue it, repeat its command with `--resume`."


@dataclass(frozen=True)
class News:
    source: Source | None
    """None for a fit that was killed before it wrote a scene."""
    progress: str
    """Of a fit that is going on or was killed, or else empty."""


class Feed:
    def __init__(self, path: Path, overrides: Overrides) -> None:
        self.path, self.overrides = path, overrides
        self._live = path / LIVE
        self._seen: dict[Path, _Stamp] = {}
        self._was_killed = False

    def ask(self) -> None:
        """Has a fit that is going on write its scene. Call it only once the last one has been built."""
        with suppress(FileNotFoundError):
            if fit_is_running(self.path):
                (self._live / LIVE_REQUEST).touch()

    def news(self) -> News | None:
        """None if nothing has changed since the last call, or a fit has yet to answer."""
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
    try:
        progress = json.loads(answer.read_bytes())
        quality = "" if progress["psnr"] is None else f", {progress['psnr']:.2f} dB"
        return f"{progress['position']:.0%}, step {progress['step']:,}{quality}"
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{answer}: is damaged") from error
