"""The capture folder that `poses` writes: its record, what it may replace, and putting it in place."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from renderkit.errors import InputError
from renderkit.interrupts import deferred_interrupt
from renderkit.io.files import to_json
from renderkit.io.locks import folder_lock
from renderkit.io.writing import check_folder, sync_file, sync_folder

RECORD = "poses.json"
IMAGES, MASKS, MODEL = "images", "masks", "sparse/0"
FORMAT_VERSION = 1

_STAGING = ".partial-poses"
# In the order in which they are put in place: without `sparse` the folder is no capture.
_ENTRIES = (RECORD, IMAGES, MASKS, "sparse")
_FILE_MANAGER_CACHES = ".DS_Store", "Thumbs.db"
_SUMMARY_KEYS = {"frames", "placed", "points", "reprojection_error"}


def read_record(folder: Path) -> dict[str, Any] | None:
    """The `digest`, `summary` and `files` of a capture that `poses` wrote; None for any other folder."""
    with suppress(OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        record = json.loads((folder / RECORD).read_bytes())
        if isinstance(record["digest"], str) and record["summary"].keys() >= _SUMMARY_KEYS:
            return dict(record, files=dict(record["files"]))
    return None


def stored_summary(folder: Path, digest: str) -> dict[str, Any] | None:
    """The summary of the folder's capture, if that was made from this footage and can still be trained on.

    The user may have deleted bad frames, or added masks.
    """
    record = read_record(folder)
    if not record or record["digest"] != digest:
        return None
    missing = {name for name in record["files"] if not (folder / name).is_file()}
    has_model = not any(name.startswith(MODEL) for name in missing)
    has_images = any(name.startswith(IMAGES) for name in record["files"].keys() - missing)
    return dict(record["summary"]) if has_model and has_images else None


def is_unedited(folder: Path) -> bool:
    """Whether a capture has just the files that `poses` wrote, at their sizes."""
    record, files = read_record(folder), dict(_list_files(folder))
    files.pop(RECORD, None)
    return record is not None and files == record["files"]


def is_vacant(folder: Path) -> bool:
    """Whether a path is free, or a folder with no files but those of a capture that was never finished."""
    return next(_list_files(folder), None) is None if folder.is_dir() else not os.path.lexists(folder)


def check_output(folder: Path, *, overwrite: bool) -> None:
    """Refuses a folder that holds anything but an earlier capture as `poses` wrote it, or that too."""
    check_folder(folder, folder)
    record = read_record(folder)
    own = {RECORD: None, **record["files"]} if record else {}
    for name, size in _list_files(folder):
        if name not in own or own[name] not in (None, size):
            raise InputError(
                f"{folder}: already holds {name}, which `renderkit poses` did not write; move it away, "
                "or give -o for another folder"
            )
    if record and not overwrite:
        raise InputError(
            f"{folder}: already holds another capture; give --overwrite to replace it, or -o for another "
            "folder"
        )


@contextmanager
def staged_capture(folder: Path, *, overwrite: bool) -> Iterator[Path]:
    """Gives an empty folder, whose capture takes the place of `folder`'s when the block ends well."""
    check_output(folder, overwrite=overwrite)
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    with folder_lock(folder, "is being posed by another command; wait for that, or stop it"):
        staging = folder / _STAGING
        try:
            shutil.rmtree(staging, ignore_errors=True)  # a killed command's
            staging.mkdir()
            yield staging
            for name, _ in _list_files(staging):
                sync_file(staging / name)
            check_output(folder, overwrite=overwrite)
            with deferred_interrupt():
                for name in reversed(_ENTRIES):
                    with suppress(FileNotFoundError):
                        (folder / name).rename(staging / f"old-{name}")
                for name in _ENTRIES:
                    with suppress(FileNotFoundError):
                        (staging / name).rename(folder / name)
                sync_folder(folder)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
            with suppress(OSError):  # only while they are empty
                for path in created:
                    path.rmdir()


def write_record(folder: Path, digest: str, summary: dict[str, Any]) -> None:
    """Notes what the folder's capture was made from, and the sizes of its files."""
    record = {
        "version": FORMAT_VERSION,
        "digest": digest,
        "summary": summary,
        "files": dict(_list_files(folder)),
    }
    (folder / RECORD).write_text(to_json(record, indent=2) + "\n", encoding="utf-8")


def copy_capture(source: Path, staging: Path) -> None:
    """Copies a capture with whatever the user has since changed in it, such as masks."""
    shutil.copyfile(source / RECORD, staging / RECORD)
    for name in _ENTRIES[1:]:
        if (source / name).is_dir():
            shutil.copytree(source / name, staging / name, copy_function=shutil.copyfile)


def _list_files(folder: Path) -> Iterator[tuple[str, int]]:
    """The name and the size of each file, but not of a capture that is still being made."""
    for path in folder.rglob("*"):
        name = path.relative_to(folder)
        is_listed = name.parts[0] != _STAGING and path.name not in _FILE_MANAGER_CACHES
        if is_listed and (path.is_symlink() or not path.is_dir()):
            yield name.as_posix(), path.lstat().st_size
