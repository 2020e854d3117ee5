"""Where a fit's timelapse goes, and which file it may replace there. Nothing here imports torch."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from renderkit.errors import InputError
from renderkit.io.video import check_video, is_video
from renderkit.io.writing import OutputPolicy, same_file
from renderkit.train.run.checkpoint import Checkpoint
from renderkit.train.run.folder import TIMELAPSE_FPS, RunFolder
from renderkit.train.run.manifest import file_checksum
from renderkit.train.run.resume import fixed_settings, resumed_video


@dataclass(frozen=True)
class TimelapseFile:
    path: Path
    policy: OutputPolicy
    is_result: bool
    """Whether it is the run's timelapse.mp4, which is put in place with the other results."""
    replaces: int | None = None
    """The CRC-32 of the file that `--overwrite` lets it replace, which a resumed fit may replace too."""


def check_timelapse_format(video: Path) -> None:
    if not is_video(video):
        raise InputError(f"{video}: a timelapse is a .mp4 or a .gif")
    check_video(video, TIMELAPSE_FPS)


def timelapse_kind(fingerprint: int, settings: Mapping[str, Any]) -> str:
    """The kind in the video's mark, by which a resumed fit tells its own timelapse from any other."""
    checksum = zlib.crc32(json.dumps(fixed_settings(settings), sort_keys=True).encode(), fingerprint)
    return f"timelapse of fit {checksum:08x}"


def plan_timelapse(
    video: Path | None,
    kind: str,
    folder: RunFolder | None,
    checkpoint: Checkpoint | None,
    inputs: tuple[Path, ...],
    *,
    overwrite: bool,
) -> TimelapseFile | None:
    """The video that was asked for, or else the checkpoint's. Refuses one that may not be written."""
    unfinished = resumed_video(folder, checkpoint) if folder else None
    if not (path := video or unfinished):
        return None
    check_timelapse_format(path)
    if folder and folder.is_own_timelapse(path):
        return TimelapseFile(path, OutputPolicy(kind), is_result=True)
    found = file_checksum(path) if path.is_file() else None
    if checkpoint and unfinished and same_file(path, unfinished):
        # renderkit 0.1.0 left no mark in a timelapse.
        overwrite = checkpoint.written_by_0_1 or checkpoint.timelapse_replaces == found
    policy = OutputPolicy(kind, overwrite, inputs, hint="move it away, or give --timelapse-file another name")
    policy.check(path)
    return TimelapseFile(path, policy, is_result=False, replaces=found if overwrite else None)
