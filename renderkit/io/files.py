"""Opening files with clear errors, and strict JSON."""

import json
import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from renderkit.errors import InputError
from renderkit.limits import MAX_RECORD_CHARACTERS


def require_file(path: Path) -> None:
    """Raises `InputError` unless the path is a regular file."""
    if path.is_dir():
        raise InputError(f"{path}: is a folder, not a file")
    if not path.is_file():
        raise InputError(f"{path}: {'is not a regular file' if path.exists() else 'no such file'}")


@contextmanager
def utf8_name(path: Path, mode: str = "rb") -> Iterator[str]:
    """A name by which a library that takes only UTF-8 can open this file or folder, until the block ends."""
    if not any("\ud800" <= char <= "\udfff" for char in str(path)):
        yield str(path)
        return
    descriptor = os.open(path, os.O_RDWR if "+" in mode else os.O_RDONLY)
    try:
        yield f"/dev/fd/{descriptor}"
    finally:
        os.close(descriptor)


def distinct_names(paths: Iterable[Path]) -> dict[Path, str]:
    """Names each path by its stem, adding the suffix and then the folder if names clash. Some still may."""
    # Not resolved, as a symbolic link gives its own name.
    absolute = {path: Path(os.path.normpath(path.absolute())) for path in paths}
    names = dict.fromkeys(absolute, "")
    for template in ("{0.stem}", "{0.name}", "{0.parent.name}-{0.name}"):
        uses = Counter(names.values())
        for path, name in names.items():
            if not name or uses[name] > 1:
                names[path] = template.format(absolute[path]).replace(".", "-")
    return names


def numbered_lines(file: TextIO, path: Path, first: int = 1) -> Iterator[tuple[int, str]]:
    """Yields each line of a text file after its number, and refuses one that is past the limit.

    So a file with no line ends, such as the zeros of a failed download, is not read whole.
    """
    for number, line in enumerate(iter(partial(file.readline, MAX_RECORD_CHARACTERS), ""), first):
        if len(line) == MAX_RECORD_CHARACTERS:
            raise InputError(f"{path}:{number}: a line has fewer than {MAX_RECORD_CHARACTERS:,} characters")
        yield number, line


def to_json(data: Any, indent: int | None = None) -> str:
    """Serialises strict JSON: a number that is not finite, such as the PSNR of equal images, is null."""

    def sanitize(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: sanitize(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [sanitize(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(sanitize(data), indent=indent)
