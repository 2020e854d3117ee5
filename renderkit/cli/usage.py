"""Usage: the wording of what Typer refuses, and our changes to how it parses and shows help."""

import difflib
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

from renderkit.cli.errors import ExitCode, explain_exception
from renderkit.cli.options import SHARED_PANEL
from renderkit.cli.printing import discard_output, print_error, write_line

RAW_ARGS = "renderkit.raw_args"
"""The key in `ctx.meta` of the command's words as they were typed, for error messages."""

TIMELAPSE_HINT = "--timelapse takes no FILE; give the video's name with --timelapse-file"
CROP_HINT = "the box of --crop is one word, as in --crop -1,-2,-1,1,0,1"

_COMPLETION_FLAGS = ("--install-completion", "--show-completion")

# What was expected, by the type of pydantic's error. Typer converts values with pydantic.
_EXPECTED = {
    "int_parsing": "a whole number",
    "float_parsing": "a number",
    "greater_than_equal": "{0.min} to {0.max}",
    "less_than_equal": "{0.min} to {0.max}",
}


class Group(TyperGroup):
    """The top-level command."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if len(args) > 1 and args[0] in _COMPLETION_FLAGS and not ctx.resilient_parsing:
            ctx.fail(f"{args[0]} takes no value; run it in the shell that it is for")
        with _eager_options():
            return super().parse_args(ctx, args)

    def format_help(self, ctx: Any, formatter: Any) -> None:
        _hide_flag_types(ctx)
        super().format_help(ctx, formatter)


class Command(TyperCommand):
    """A command, such as `render`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if ctx.resilient_parsing:  # completion needs no values, and converting them would import pydantic
            return []
        ctx.meta[RAW_ARGS] = tuple(args)
        with _eager_options():
            return super().parse_args(ctx, args)

    def format_help(self, ctx: Any, formatter: Any) -> None:
        _hide_flag_types(ctx)
        if isinstance(help_option := self.get_help_option(ctx), TyperOption):
            help_option.rich_help_panel = SHARED_PANEL  # and not in a panel of its own, above the others
        super().format_help(ctx, formatter)


def _hide_flag_types(ctx: Any) -> None:
    """Typer's `<bool>` beside a flag reads as if the flag took a value."""
    for param in ctx.command.get_params(ctx):
        if getattr(param, "is_flag", False):
            param.metavar = ""


@contextmanager
def suppress_broken_pipe() -> Iterator[None]:
    """Ends a block quietly if stdout's reader has gone. Typer and rich would exit with 1."""
    try:
        yield
    except (BrokenPipeError, SystemExit) as error:
        if not isinstance(error, BrokenPipeError) and not isinstance(error.__context__, BrokenPipeError):
            raise
        discard_output(sys.stdout)


@contextmanager
def _eager_options() -> Iterator[None]:
    """Gives the usual exit codes to the options that act while parsing: help, version and completion."""
    try:
        with suppress_broken_pipe():
            yield
            return
    except OSError as error:
        if not error.filename:  # stdout's own failure, which its buffer would repeat at the exit
            discard_output(sys.stdout)
        code, message = explain_exception(error)
        print_error(message)
        raise typer.Exit(code) from None
    except UnicodeDecodeError:
        print_error("the shell's start-up file is not UTF-8; add the script of --show-completion yourself")
        raise typer.Exit(ExitCode.BAD_INPUT) from None
    except typer.Exit as stop:  # with 1, Typer has said that it does not know the shell
        raise typer.Exit(stop.exit_code and ExitCode.BAD_INPUT) from None
    raise typer.Exit


def report_usage_error(error: typer.TyperException) -> ExitCode:
    """Prints the command's usage line and the error on stderr."""
    if ctx := getattr(error, "ctx", None):
        write_line(f"{ctx.get_usage()}\nTry '{ctx.command_path} --help' for help.", sys.stderr)
    print_error(_explain_usage_error(error))
    return ExitCode.BAD_INPUT


def _explain_usage_error(error: typer.TyperException) -> str:
    if isinstance(error, typer.BadParameter) and error.param and error.message:
        return f"{max(error.param.opts, key=len)}: {_explain_bad_value(error)}"
    option, ctx = getattr(error, "option_name", ""), getattr(error, "ctx", None)
    if ctx and ctx.parent is None and option in _command_options(ctx.command):
        return f"{error.message}; an option goes after its command"
    if candidates := getattr(error, "possibilities", None):
        # Typer counts the dashes towards likeness, and so offers --version for --json.
        nearest = difflib.get_close_matches(option.lstrip("-"), [name[2:] for name in candidates], n=1)
        return f"{error.message}; did you mean '--{nearest[0]}'?" if nearest else error.message
    if option == "--timelapse" and not hasattr(error, "possibilities"):  # --timelapse=FILE
        return TIMELAPSE_HINT
    if ctx and "--crop" in ctx.meta.get(RAW_ARGS, ()) and re.match(r"-[\d.i]", option):  # -1, -.5 or -inf
        return f"{error.message}; {CROP_HINT}"
    if ctx and "extra argument" in error.message and "-o" in _options(ctx.command):
        return f"{error.message}; to name the output, write -o before it"
    return error.format_message()


def _options(command: Any) -> set[str]:
    return {name for param in command.params for name in param.opts}


def _command_options(group: Any) -> set[str]:
    return {name for command in group.commands.values() for name in _options(command)}


def _explain_bad_value(error: typer.BadParameter) -> str:
    from pydantic import ValidationError

    if isinstance(error.__cause__, ValidationError):
        detail = error.__cause__.errors()[0]
        if expected := _EXPECTED.get(detail["type"]):
            return f"expected {expected.format(error.param)}, got {detail['input']!r}"
    return error.message
