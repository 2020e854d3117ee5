"""The command line: Typer commands that build a config, call the library and print.

`--help` and completion import every command's module, so those import the library inside their functions.
"""

import atexit
import gc
import io
import os
import sys
from collections.abc import Sequence
from contextlib import suppress

import typer

from renderkit.cli import startup
from renderkit.cli.app import app
from renderkit.cli.errors import ExitCode
from renderkit.cli.usage import report_usage_error


def program() -> int:
    """Entry point of a process that runs one command and exits."""
    code = None

    @atexit.register  # first, so that it runs after the other threads and the libraries' own handlers
    def fast_exit() -> None:
        """Ends the process without tearing down torch and CUDA object by object."""
        if code is not None:
            with suppress(OSError):  # which Python's own flush then reports
                for stream in filter(None, (sys.stdout, sys.stderr)):
                    stream.flush()
                os._exit(code)
        gc.unfreeze()  # nanobind would report frozen objects as leaks

    startup.owns_process = True
    code = main()
    return code


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command line, by default the process's own, and returns its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal cannot encode is no failure
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # Standalone, Typer would box and wrap usage errors, breaking paths across lines.
        code = typer.main.get_command(app).main(argv, prog_name="renderkit", standalone_mode=False)
    except typer.TyperException as error:
        code = report_usage_error(error)
    except SystemExit as stop:  # which is how Typer ends completion
        code = stop.code
    return int(code or ExitCode.OK)
