"""The splat formats that renderkit recognises but does not read, so that an error can name them."""

from pathlib import Path
from typing import NamedTuple

from renderkit.errors import InputError

_CONVERT = "convert it to a .ply, as PlayCanvas's splat-transform does"
_EXPORT = "export a .ply from the program that wrote it"


class _Format(NamedTuple):
    """An unsupported format, and how to convert it."""

    description: str
    advice: str
    suffixes: tuple[str, ...]


_FORMATS = (
    _Format("a zipped streamed SOG file", _EXPORT, (".ssog",)),
    _Format("a KSPLAT file", _CONVERT, (".ksplat",)),
    _Format("a Postshot project", _EXPORT, (".psht",)),
    _Format("a LichtFeld Studio project", _EXPORT, (".licht",)),
    _Format("an XGRIDS LCC file", _CONVERT, (".lcc", ".lcc2")),
    _Format("a USD file", _EXPORT, (".usd", ".usda", ".usdc", ".usdz")),
    _Format("a PyTorch checkpoint", _EXPORT, (".pt", ".pth", ".ckpt")),
)


def describe_unsupported(path: Path) -> str | None:
    """The description, such as `a USD file`, of the unsupported format that has this path's suffix."""
    return next((format.description for format in _FORMATS if path.suffix.lower() in format.suffixes), None)


def reject_unsupported(path: Path) -> None:
    """Raises an `InputError` that names the format, if this file is in an unsupported one."""
    for format in _FORMATS:
        if path.suffix.lower() in format.suffixes and path.is_file():
            raise InputError(
                f"{path}: is {format.description}, which renderkit does not read; {format.advice}"
            )
