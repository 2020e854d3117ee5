"""One warning for many skipped files."""

import warnings
from collections.abc import Iterable


def warn_about_files(source: object, problem: str, names: Iterable[str]) -> None:
    """Warns once about many files, and names the first in sorted order."""
    warnings.warn(f"{source}: {problem}; the first is {min(names)}", stacklevel=3)
