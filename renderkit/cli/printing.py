"""Plain text for stdout and stderr. Nothing is wrapped or read as markup, so paths stay whole."""

import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO


def escape_controls(text: object) -> str:
    """Escapes control characters, so that a name from a file cannot drive the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in str(text))


def discard_output(stream: TextIO) -> None:
    """Points a stream that has failed at /dev/null, or its buffer would fail again at the exit."""
    with Path(os.devnull).open("wb") as devnull:
        os.dup2(devnull.fileno(), stream.fileno())


def write_line(text: str, stream: TextIO) -> None:
    """Prints and flushes a line.

    After a broken pipe the output is discarded and the command goes on, so its files and exit code stay true.
    The same holds for any failure of stderr, as there is nowhere left to report it.
    """
    try:
        print(text, file=stream, flush=True)
    except OSError as error:
        discard_output(stream)
        if stream is sys.stdout and not isinstance(error, BrokenPipeError):
            raise OSError(error.errno, error.strerror, "stdout") from error


def print_error(message: object, label: str = "error") -> None:
    """Prints a message on stderr, with the label before each of its lines."""
    for line in escape_controls(message).splitlines():
        write_line(f"{label}: {line}", sys.stderr)


def format_psnr(psnr: float) -> str:
    return f"{psnr:.2f} dB" if math.isfinite(psnr) else "exact"


def format_table(rows: Sequence[Sequence[object]]) -> str:
    """Lays out rows in left-aligned columns."""
    cells = [[escape_controls(cell).replace("\n", " ") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
