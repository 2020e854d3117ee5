"""A running command's messages, warnings and failures, as `--json`, `--quiet` and `--debug` shape them."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import typer

from renderkit.cli.errors import ExitCode, explain_exception
from renderkit.cli.printing import escape_controls, print_error, write_line
from renderkit.interrupts import sigterm_as_interrupt


@dataclass
class Console:
    """Prints what the options leave to be printed."""

    as_json: bool
    quiet: bool
    """Also set on every rank but the first."""

    def info(self, text: str) -> None:
        """Prints a line for people on stdout, except under `--json` and `--quiet`."""
        if not (self.as_json or self.quiet):
            write_line(escape_controls(text), sys.stdout)

    def warning(self, message: object) -> None:
        if not self.quiet:
            print_error(message, "warning")

    def print_result(self, summary: Any, text: str = "") -> None:
        """Prints the summary under `--json`, and otherwise the text."""
        from renderkit.io.files import to_json

        if self.as_json:
            write_line(to_json(summary, indent=2), sys.stdout)
        elif text:
            self.info(text)


@contextmanager
def open_console(as_json: bool, quiet: bool, debug: bool) -> Iterator[Console]:
    """Wraps a command's body: prints its warnings, and turns an exception into a message and an exit code."""
    console = Console(as_json, quiet)
    with warnings.catch_warnings(), sigterm_as_interrupt():
        warnings.showwarning = lambda message, *_, **__: console.warning(message)
        try:
            yield console
        except KeyboardInterrupt:
            print_error("interrupted", "renderkit")
            raise typer.Exit(ExitCode.INTERRUPTED) from None
        except Exception as error:
            if debug or isinstance(error, typer.Exit):
                raise
            code, message = explain_exception(error)
            print_error("\n".join([message, *getattr(error, "__notes__", [])]))
            raise typer.Exit(code) from None
