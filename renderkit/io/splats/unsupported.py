"""The splat formats that renderkit recognises but does not read, so that an error can name them."""

from pathlib import Path
from typing import NamedTuple

from renderkit.errors import InputError

_CONVERT = "convert it to a .ply, as PlayCanvas's splat-transform does"
_EXPORT = "export a .ply from the program that wrote it"
_SNIFFED_BYTES = 2**16


class _Format(NamedTuple):
    """An unsupported format, and how to convert it."""

    description: str
    advice: str
    suffixes: tuple[str, ...] = ()
    index_name: str | None = None
    """The name of its JSON index, if the format may be a folder, as an unbundled SOG is."""
    index_keys: tuple[bytes, ...] = ()
    """Keys that the index must contain, since other programs use the same file name."""


_FORMATS = (
    _Format("a streamed SOG file", _CONVERT, (), "lod-meta.json", (b'"filenames"',)),
    _Format("a streamed SOG file", _EXPORT, (".ssog",)),
    _Format("a SOG file", _CONVERT, (), "meta.json", (b'"means"', b'"files"')),
    _Format("a KSPLAT file", _CONVERT, (".ksplat",)),
    _Format("a glTF (GLB) file", _EXPORT, (".glb",)),
    _Format("a glTF file", _EXPORT, (".gltf",)),
    _Format("a Postshot project", _EXPORT, (".psht",)),
    _Format("a LichtFeld Studio project", _EXPORT, (".licht",)),
    _Format("an XGRIDS LCC file", _CONVERT, (".lcc", ".lcc2")),
    _Format("a USD file", _EXPORT, (".usd", ".usda", ".usdc", ".usdz")),
    _Format("a PyTorch checkpoint", _EXPORT, (".pt", ".pth", ".ckpt")),
)


def describe_unsupported(path: Path) -> str | None:
    """The description, such as `a SOG file`, of the unsupported format that has this path's suffix."""
    return next((format.description for format in _FORMATS if path.suffix.lower() in format.suffixes), None)


def reject_unsupported(path: Path) -> None:
    """Raises an `InputError` that names the format, if this file or folder is in an unsupported one."""
    for format in _FORMATS:
        if (path.suffix.lower() in format.suffixes and path.is_file()) or _has_index(path, format):
            raise InputError(
                f"{path}: is {format.description}, which renderkit does not read; {format.advice}"
            )


def _has_index(path: Path, format: _Format) -> bool:
    """Whether the path is the format's index file, or a folder that contains it."""
    if not format.index_name:
        return False
    index = path if path.name == format.index_name else path / format.index_name
    if not index.is_file():
        return False
    with index.open("rb") as file:
        head = file.read(_SNIFFED_BYTES)
    return all(key in head for key in format.index_keys)
