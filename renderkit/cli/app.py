"""The Typer application: its commands and its top-level options."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from typing import Annotated

import typer

from renderkit import __version__
from renderkit.cli import convert, diff, doctor, evaluate, fit, info, mesh, poses, render, schema, test, view
from renderkit.cli.errors import ExitCode
from renderkit.cli.printing import write_line
from renderkit.cli.usage import Command, Group, suppress_broken_pipe

app = typer.Typer(
    cls=Group,
    epilog="[bold]Examples[/]\nrenderkit render scene.yaml\nrenderkit fit clip.mp4\nrenderkit fit --help\n\n"
    "Exit codes: 0 done, 1 images differ, 2 bad input, 3 the machine failed, 130 interrupted.",
    pretty_exceptions_enable=False,
    context_settings={
        "help_option_names": ["--help", "-h"],
        # These default to None, which Typer would import pydantic to validate before any command's --help.
        "default_map": {"help": False, "install_completion": False, "show_completion": False},
    },
)

# Typer's script for zsh, when autoloaded, only defines its function, so a shell's first Tab would do nothing.
# There is no public way to change the script; should Typer move it, that one Tab is all that is lost.
with suppress(ImportError, KeyError):
    from typer._completion_shared import _completion_scripts

    _completion_scripts["zsh"] += "[[ $funcstack[1] != _%(prog_name)s ]] || %(complete_func)s\n"

_COMMANDS: list[tuple[Callable[..., None], list[str]]] = [
    (render.render, render.EXAMPLES),
    (fit.fit, fit.EXAMPLES),
    (poses.poses, poses.EXAMPLES),
    (evaluate.eval, evaluate.EXAMPLES),
    (view.view, view.EXAMPLES),
    (test.test, test.EXAMPLES),
    (diff.diff, diff.EXAMPLES),
    (info.info, info.EXAMPLES),
    (convert.convert, convert.EXAMPLES),
    (mesh.mesh, mesh.EXAMPLES),
    (schema.schema, schema.EXAMPLES),
    (doctor.doctor, doctor.EXAMPLES),
]
for command, examples in _COMMANDS:
    app.command(cls=Command, epilog="\n".join(["[bold]Examples[/]", *examples]))(command)


def _print_version(requested: bool) -> None:
    if requested:
        write_line(f"renderkit {__version__}", sys.stdout)
        raise typer.Exit


@app.callback(invoke_without_command=True)
def top_level(
    ctx: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Fast, exact differentiable rendering on CUDA and the CPU."""
    if ctx.invoked_subcommand is None:
        with redirect_stdout(sys.stderr), suppress_broken_pipe():
            write_line(ctx.get_help(), sys.stderr)
        raise typer.Exit(ExitCode.BAD_INPUT)
