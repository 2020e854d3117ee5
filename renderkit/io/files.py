"""Opening files with clear errors, and writing them whole or not at all."""

import itertools
import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from renderkit.errors import InputError
from renderkit.limits import MAX_RECORD_CHARACTERS

_PARTIAL = ".partial-"
# Keeps apart the files that one process is writing at once.
_serials = itertools.count()


def require_file(path: Path) -> None:
    if path.is_dir():
        raise InputError(f"{path}: is a folder, not a file")
    if not path.is_file():
        raise InputError(f"{path}: {'is not a regular file' if path.exists() else 'no such file'}")


def numbered_lines(file: TextIO, path: Path, first: int = 1) -> Iterator[tuple[int, str]]:
    """A file with no line ends, such as the zeros of a failed download, is not read whole."""
    for number, line in enumerate(iter(partial(file.readline, MAX_RECORD_CHARACTERS), ""), first):
        if len(line) == MAX_RECORD_CHARACTERS:
            raise InputError(f"{path}:{number}: a line has fewer than {MAX_RECORD_CHARACTERS:,} characters")
        yield number, line


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a temporary path with the same suffix, which takes the place of `path` once it is written."""
    if path.is_dir():
        raise InputError(f"{path}: is a folder, not a file")
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{_PARTIAL}{os.getpid()}-{next(_serials)}{path.suffix}")
    try:
        with naming(path):
            temporary.touch()
            yield temporary
            temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def remove_partial_files(folder: Path) -> None:
    """Those that `replacing` leaves when its process is killed."""
    for path in folder.glob(f"{_PARTIAL}*"):
        path.unlink(missing_ok=True)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Has a failure to write, such as a full disk, name this file."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def to_json(data: Any, indent: int | None = None) -> str:
    """Strict JSON, in which a number that is not finite, such as the PSNR of equal pictures, is null."""

    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: finite(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [finite(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(finite(data), indent=indent)
