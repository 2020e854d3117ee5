"""The command line. A command is a module with `add_arguments` and `run`, and imports torch late or never."""

import argparse
import atexit
import errno
import gc
import io
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress

from renderkit import __version__
from renderkit.cli import convert, diff, doctor, fit, info, render, schema, test, view
from renderkit.cli.common import BAD_INPUT, INTERRUPTED, MACHINE_FAILED, complain
from renderkit.device_names import parse_device
from renderkit.errors import InputError, MachineError
from renderkit.interrupts import sigterm_as_interrupt

_COMMANDS = (render, fit, view, test, diff, info, convert, schema, doctor)

_WRONG_PATH = {errno.ENOENT, errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.EISDIR, errno.EEXIST}
_WRONG_PATH |= {errno.ENAMETOOLONG, errno.ELOOP, errno.EROFS}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="renderkit",
        description="Fast, exact differentiable rendering on CUDA and the CPU.",
        epilog="Exit codes: 0 done, 1 pictures differ, 2 bad input, 3 the machine failed, 130 interrupted.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"renderkit {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in _COMMANDS:
        name, about = module.__name__.rpartition(".")[2], module.__doc__
        command = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        command.set_defaults(run=module.run, refuse=command.error)
        module.add_arguments(command)
        shared = command.add_argument_group("shared options")
        shared.add_argument("--device", default="auto", help="auto (default), cpu, cuda or cuda:N")
        shared.add_argument("--json", action="store_true", help="print one JSON summary on stdout")
        shared.add_argument("--quiet", "-q", action="store_true", help="print only errors")
        shared.add_argument("--debug", action="store_true", help="show a traceback on failure")
    return parser


def program() -> int:
    """The entry of a process that runs one command and exits."""
    code = None

    @atexit.register  # first, so that it runs after the other threads and the libraries' own handlers
    def leave() -> None:
        """Without taking torch and CUDA apart, object by object."""
        if code is not None:
            with suppress(OSError):  # which Python's own flush then reports
                for stream in filter(None, (sys.stdout, sys.stderr)):
                    stream.flush()
                os._exit(code)
        gc.unfreeze()  # nanobind would report frozen objects as leaks

    code = main(own_process=True)
    return code


def main(arguments: Sequence[str] | None = None, *, own_process: bool = False) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal cannot spell is no failure
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = build_parser()
    arguments = sys.argv[1:] if arguments is None else arguments
    if not arguments:
        parser.print_help(sys.stderr)
        return BAD_INPUT
    options, unknown = parser.parse_known_args(convert.join_box(arguments))
    if unknown:  # under the command's own usage
        options.refuse(f"unrecognized arguments: {' '.join(unknown)}")
    options.own_process = own_process
    with warnings.catch_warnings(), sigterm_as_interrupt():
        warnings.showwarning = lambda message, *_, **__: (
            None if options.quiet else complain(message, "warning")
        )
        try:
            parse_device(options.device)
            return int(options.run(options))
        except KeyboardInterrupt:
            complain("interrupted", "renderkit")
            return INTERRUPTED
        except Exception as error:
            if options.debug:
                raise
            code, message = _explain(error)
            complain("\n".join([message, *getattr(error, "__notes__", [])]))
            return code


def _explain(error: Exception) -> tuple[int, str]:
    if isinstance(error, InputError):
        return BAD_INPUT, str(error)
    if isinstance(error, MachineError):
        return MACHINE_FAILED, str(error)
    if isinstance(error, OSError):
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        return BAD_INPUT if error.errno in _WRONG_PATH else MACHINE_FAILED, message
    if isinstance(error, MemoryError) or any(
        text in str(error) for text in ("out of memory", "allocate memory")
    ):
        return MACHINE_FAILED, "out of memory; try a smaller size or count, or another --device"
    return MACHINE_FAILED, f"{type(error).__name__}: {error}\nRun it again with --debug for the traceback."
