"""The rule for every file that renderkit writes: what may be replaced, and how. See docs/formats.md.

A command calls `OutputPolicy.check` on each output before it does any work, and hands the same policy to the
writer, whose `atomic_write` checks again just before the rename.
"""

import itertools
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from renderkit.errors import InputError
from renderkit.io.marks import blank_mark, has_mark, seal_mark

RENDER_KIND = "render"
"""The kind of what `render` and `diff --heatmap` write."""

_PARTIAL_PREFIX = ".partial-"
_WRITE_BITS = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH
# Keeps apart the files that one process is writing at once.
_serials = itertools.count()


@dataclass(frozen=True)
class OutputPolicy:
    """Which existing files an output may replace. By default, none."""

    kind: str | None = None
    """The kind in the output's mark. It may replace an empty file, or an unchanged output of this kind."""
    overwrite: bool = False
    """Whether it replaces any other file too, unless that is write-protected or one of `inputs`."""
    inputs: tuple[Path, ...] = ()
    """Files that are never replaced, under any of their names."""
    hint: str = "give --overwrite to replace it"
    """How the message of a refusal ends."""
    follow_links: bool = True
    """Whether a symbolic link stays and the file that it names is replaced, or the link itself is."""
    syncs_folder: bool = True
    """Whether the folder is synced after the rename. A writer of many files calls `sync_folder` once."""

    @property
    def mark(self) -> str | None:
        """The text that the writer must store in the file's metadata."""
        return blank_mark(self.kind) if self.kind else None

    def check(self, path: Path) -> None:
        """Raises `InputError` unless an output may be written to this path."""
        status = self._status(path)
        if status and _is_stream(status):
            return
        if status and not stat.S_ISREG(status.st_mode):
            what = "is a folder, not a file" if stat.S_ISDIR(status.st_mode) else "is not a regular file"
            raise InputError(f"{path}: {what}")
        check_folder(self._destination(path).parent, path)
        if status is None:
            return
        if any(same_file(path, file) for file in self.inputs):
            raise InputError(f"{path}: the output would replace this input; give it another name")
        if _is_protected(path):
            raise InputError(f"{path}: is write-protected; make it writable, or give the output another name")
        if self.overwrite or (self.kind and (status.st_size == 0 or has_mark(path, self.kind))):
            return
        foreign = f", and is not an earlier {self.kind}" if self.kind else ""
        raise InputError(f"{path}: is there already{foreign}; {self.hint}")

    def _status(self, path: Path) -> os.stat_result | None:
        """The status of the file that the output would replace; None if there is none."""
        return None if not self.follow_links and path.is_symlink() else _status(path)

    def _destination(self, path: Path) -> Path:
        return path.resolve() if self.follow_links and path.is_symlink() else path


OVERWRITE = OutputPolicy(overwrite=True)
"""The policy for a file that is known to be renderkit's own."""


def same_file(first: Path, second: Path) -> bool:
    """Whether both exist and are one file, be it through a link or another spelling."""
    try:
        return first.samefile(second)
    except (OSError, ValueError):
        return False


def shared_files(files: Iterable[Path], others: Iterable[Path]) -> list[Path]:
    """Those of the files that are also among the others, by the rule of `same_file`."""

    def identity(path: Path) -> tuple[int, int] | None:
        with suppress(OSError, ValueError):
            return (status := path.stat()).st_dev, status.st_ino
        return None

    known = {*map(identity, others)} - {None}
    return [file for file in files if identity(file) in known]


def check_folder(folder: Path, output: Path) -> None:
    """Raises `InputError`, naming `output`, unless files can be made in `folder`, which need not exist."""
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir():
        raise InputError(f"{output}: {nearest} is a file, not a folder")
    if _is_protected(nearest):
        raise InputError(f"{output}: the folder {nearest} is write-protected")


@contextmanager
def atomic_write(path: Path, policy: OutputPolicy = OVERWRITE) -> Iterator[Path]:
    """Gives a temporary path with the same suffix, which atomically replaces `path` once it is written.

    A pipe or a device, such as /dev/null, gets the bytes of the finished file.
    """
    replace(policy, overwrite=True).check(path)  # the mark is read once, at the rename
    status = policy._status(path)
    streamed = status is not None and _is_stream(status)
    with (
        with_filename(path),
        (_write_and_stream if streamed else _write_and_rename)(path, policy) as temporary,
    ):
        yield temporary
        if policy.kind:
            seal_mark(temporary, policy.kind)


def write_text(path: Path, text: str, policy: OutputPolicy = OVERWRITE) -> None:
    """Writes UTF-8. If the policy has a mark, the text must hold it."""
    with atomic_write(path, policy) as temporary:
        temporary.write_text(text, encoding="utf-8")


def write_bytes(path: Path, data: bytes | memoryview, policy: OutputPolicy = OVERWRITE) -> None:
    """Writes a whole file. If the policy has a mark, the data must hold it."""
    with atomic_write(path, policy) as temporary:
        temporary.write_bytes(data)


def replace_file(finished: Path, path: Path) -> None:
    """Renames a file that is already synced. It takes the mode and the owner of the one that it replaces."""
    if (status := _status(path)) and stat.S_ISREG(status.st_mode):
        _copy_permissions(status, finished)
    finished.replace(path)


def sync_file(path: Path) -> None:
    """Waits until a file's data is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_folder(folder: Path) -> None:
    """Waits until the renames in a folder are on the disk."""
    with suppress(OSError):  # some file systems cannot, and the files themselves are whole
        sync_file(folder)


def remove_partial_files(folder: Path) -> None:
    """Removes the temporary files that `atomic_write` leaves when its process is killed."""
    for path in folder.glob(f"{_PARTIAL_PREFIX}*"):
        path.unlink(missing_ok=True)


@contextmanager
def with_filename(path: Path) -> Iterator[None]:
    """Gives any `OSError` in the block, such as that of a full disk, this file's name."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


@contextmanager
def _write_and_rename(path: Path, policy: OutputPolicy) -> Iterator[Path]:
    destination = policy._destination(path)
    destination.parent.mkdir(parents=True, exist_ok=True)
    temporary = destination.with_name(f"{_PARTIAL_PREFIX}{os.getpid()}-{next(_serials)}{path.suffix}")
    try:
        temporary.unlink(missing_ok=True)  # left by a killed process that had the same PID
        temporary.touch(0o600 if destination.is_file() else 0o666)  # the old file may be private
        yield temporary
        sync_file(temporary)
        policy.check(path)
        replace_file(temporary, destination)
        if policy.syncs_folder:
            sync_folder(destination.parent)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def _write_and_stream(path: Path, _: OutputPolicy) -> Iterator[Path]:
    with TemporaryDirectory() as folder:
        temporary = Path(folder, f"output{path.suffix}")
        yield temporary
        with temporary.open("rb") as finished, path.open("wb") as stream:
            shutil.copyfileobj(finished, stream)


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None


def _is_stream(status: os.stat_result) -> bool:
    return stat.S_ISCHR(status.st_mode) or stat.S_ISFIFO(status.st_mode)


def _is_protected(path: Path) -> bool:
    """Whether a path is write-protected. The mode counts too, as `os.access` lets root write anything."""
    return not (path.stat().st_mode & _WRITE_BITS and os.access(path, os.W_OK))


def _copy_permissions(status: os.stat_result, path: Path) -> None:
    # Only root may give a file away, and some file systems have neither owners nor modes.
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):
            os.chown(path, owner, group)
    with suppress(OSError):
        path.chmod(status.st_mode & 0o777)
