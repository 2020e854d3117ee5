"""What the commands share: exit codes, options and printing."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

from renderkit.io.files import to_json

DONE, DIFFERENT, BAD_INPUT, MACHINE_FAILED, INTERRUPTED = 0, 1, 2, 3, 130


def add_set_option(parser: argparse.ArgumentParser, example: str) -> None:
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help=f"override a key of the scene, as in {example}; may be repeated",
    )


def printable(text: object) -> str:
    """Spells out control characters, so that a name from a file cannot drive the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in str(text))


def emit(text: str, stream: TextIO) -> None:
    """If the pipe's reader has gone, the command goes on unheard, so its files and exit code stay true.

    So it does if stderr fails in any way, as there is nowhere left to say so.
    """
    try:
        print(text, file=stream, flush=True)
    except OSError as error:
        with Path(os.devnull).open("wb") as nowhere:  # or the buffer would fail again at the exit
            os.dup2(nowhere.fileno(), stream.fileno())
        if stream is sys.stdout and not isinstance(error, BrokenPipeError):
            raise OSError(error.errno, error.strerror, "stdout") from error


def complain(message: object, label: str = "error") -> None:
    for line in printable(message).splitlines():
        emit(f"{label}: {line}", sys.stderr)


def say(options: argparse.Namespace, text: str) -> None:
    """A line for people, which `--json` and `--quiet` leave out."""
    if not (options.json or options.quiet):
        emit(printable(text), sys.stdout)


def conclude(options: argparse.Namespace, summary: Any, text: str = "") -> None:
    if options.json:
        emit(to_json(summary, indent=2), sys.stdout)
    elif text:
        say(options, text)


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[printable(cell).replace("\n", " ") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
