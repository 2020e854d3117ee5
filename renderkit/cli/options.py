"""The options that commands share, and the parsers and completers that options are made with."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from renderkit.device_names import DEVICE_KINDS, parse_device
from renderkit.errors import InputError, suggestion


def complete_choice(choices: Iterable[str]) -> Callable[[], list[str]]:
    """Makes a completer that offers the choices. Typer keeps those that begin with what was typed."""
    return lambda: list(choices)


def complete_list(choices: Sequence[str]) -> Callable[[str], list[str]]:
    """Makes a completer for the last word of a comma-separated list."""

    def complete(incomplete: str) -> list[str]:
        head, comma, _ = incomplete.rpartition(",")
        return [head + comma + choice for choice in choices if choice not in head.split(",")]

    return complete


def choice_parser(noun: str, choices: Sequence[str]) -> Callable[[str], str]:
    """Makes a parser that takes a choice in any case, and suggests the nearest for any other word."""

    def parse(text: str) -> str:
        if (word := text.strip().lower()) not in choices:
            raise typer.BadParameter(f"unknown {noun} {word!r}{suggestion(word, choices)}")
        return word

    return parse


def positive_parser(expected: str, maximum: float = math.inf) -> Callable[[str], float]:
    """Makes a parser of finite numbers in (0, maximum]. Typer's own `min` cannot exclude 0."""

    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not (math.isfinite(value) and 0 < value <= maximum):
            raise typer.BadParameter(f"expected {expected}, got {text!r}")
        return value

    return parse


def check_path(text: str | Path) -> str:
    """Refuses what `-o "$UNSET"`, `-o $UNSET --resume` and `-o=out.png` give in place of a path."""
    if not text:
        raise typer.BadParameter("expected a path, got nothing")
    if str(text).startswith("="):
        raise typer.BadParameter(f"write a space before the path, not '='; a file named {text} is ./{text}")
    if re.fullmatch(r"--.*|-[A-Za-z]+", str(text)):
        raise typer.BadParameter(f"expected a path, got {text!r}; a file of that name is ./{text}")
    return str(text)


def _parse_path(text: str | Path) -> Path:
    return Path(check_path(text))


def _validate_device(name: str) -> str:
    try:
        parse_device(name)
    except InputError as error:
        raise typer.BadParameter(str(error).removeprefix("device: ")) from None
    return name


# Typer's own checks of a path are off: the library's say more, and let a batch go on past one bad file.
path_argument = partial(typer.Argument, readable=False)
path_option = partial(typer.Option, parser=_parse_path)


SHARED_PANEL = "Shared options"
_shared_option = partial(typer.Option, rich_help_panel=SHARED_PANEL)

DeviceOption = Annotated[
    str,
    _shared_option(
        "--device",
        metavar="DEVICE",
        parser=_validate_device,
        autocompletion=complete_choice(DEVICE_KINDS),
        help="auto, cpu, cuda or cuda:N.",
    ),
]
IgnoredDeviceOption = Annotated[str, typer.Option("--device", parser=_validate_device, hidden=True)]
"""Accepted and not shown by the commands that use no device, as scripts pass one `--device` to them all."""

SetOption = Annotated[
    list[str] | None,
    _shared_option(
        "--set",
        metavar="KEY=VALUE",
        help="Override a key of the scene, as in image.background=white. May be repeated.",
    ),
]
JsonOption = Annotated[bool, _shared_option("--json", help="Print one JSON summary on stdout.")]
QuietOption = Annotated[bool, _shared_option("--quiet", "-q", help="Print only errors.")]
DebugOption = Annotated[bool, _shared_option("--debug", help="Show a traceback on failure.")]
