"""Advisory locks on folders, which end with the process that holds them."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from renderkit.errors import InputError


@contextmanager
def folder_lock(folder: Path, busy: str, *, shared: bool = False) -> Iterator[None]:
    """Locks a folder, or raises `InputError` with the text `busy` at once if another process holds it."""
    with ExitStack() as stack:
        try:
            stack.enter_context(flock(folder, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB))
        except BlockingIOError:
            raise InputError(f"{folder}: {busy}") from None
        yield


def is_locked(folder: Path) -> bool:
    """Whether the folder is locked exclusively. On a file system with no locks, whether it exists."""
    try:
        with flock(folder, fcntl.LOCK_SH | fcntl.LOCK_NB) as locked:
            return not locked
    except BlockingIOError:
        return True
    except OSError:
        return False


@contextmanager
def flock(folder: Path, mode: int = fcntl.LOCK_EX) -> Iterator[bool]:
    """Locks a folder, and gives whether that worked: a network's file system may have no such locks."""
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
