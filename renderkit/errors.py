"""The two kinds of failure that have a message for the user, and help in wording them."""

import difflib
import itertools
from collections.abc import Iterable

_MAX_QUOTED_CHARACTERS = 60
_MAX_LISTED = 12


class InputError(ValueError):
    """A file, scene or argument is wrong. The command line exits with 2."""


class MachineError(RuntimeError):
    """The machine lacks something, such as a GPU. The command line exits with 3."""


def quote_excerpt(text: str) -> str:
    """Quotes the start of a text from a file, with unprintable characters escaped."""
    return repr(text[:_MAX_QUOTED_CHARACTERS])


def join_truncated(items: Iterable[str], limit: int = _MAX_LISTED) -> str:
    """Joins the first `limit` items with commas, and adds `...` if there are more."""
    first = list(itertools.islice(items, limit + 1))
    return ", ".join(first[:limit] + ["..."] * (len(first) > limit))


def join_alternatives(words: Iterable[str]) -> str:
    """Joins two or more words as `a, b or c`."""
    *others, last = words
    return f"{', '.join(others)} or {last}"


def describe_first_bytes(head: bytes) -> str:
    """Describes a file's first bytes, to end a message about a file of the wrong kind."""
    return f"begins with {repr(head[: _MAX_QUOTED_CHARACTERS // 2])[1:]}" if head else "is empty"


def suggestion(word: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest choice, or all of them."""
    choices = list(choices)
    if close := difflib.get_close_matches(word.lower(), choices, n=1):
        return f"; did you mean {close[0]!r}?"
    return f"; the choices are {', '.join(choices)}" if choices else ""
