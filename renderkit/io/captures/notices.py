"""Warnings of what a reader leaves out."""

import warnings
from collections.abc import Iterable


def warn_of_files(source: object, problem: str, names: Iterable[str]) -> None:
    """One warning for many files, which names the first."""
    warnings.warn(f"{source}: {problem}; the first is {min(names)}", stacklevel=3)
