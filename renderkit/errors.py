"""The two kinds of failure that have a message for the user, and help in wording them."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A file, scene or argument is wrong. The command line exits with 2."""


class MachineError(RuntimeError):
    """The machine lacks something, such as a GPU. The command line exits with 3."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest choice, or all of them."""
    choices = list(choices)
    if close := difflib.get_close_matches(word.lower(), choices, n=1):
        return f"; did you mean {close[0]!r}?"
    return f"; the choices are {', '.join(choices)}" if choices else ""
