"""Choosing a splat file's format: by its content to read it, and by its name to write it."""

import warnings
from pathlib import Path

from renderkit.errors import InputError
from renderkit.io import SPLAT_SUFFIXES, USUAL_SPZ_AXES
from renderkit.io.files import require_file
from renderkit.io.ply import open_ply
from renderkit.io.splats import compressed_ply, dot_splat, plain_ply, spz
from renderkit.io.splats.model import Splats
from renderkit.io.splats.spz_streams import signs_of

_ENDINGS = {".compressed.ply": "compressed ply", ".ply": "ply", ".splat": "splat", ".spz": "spz"}
# Real captures have some splats brighter than the formats of bytes hold. A warning is for losing much more.
_BRIGHTEST_BYTE, _LIGHT_KEPT = 1.44, 0.8
_PLY_SIGNATURES = (b"ply\n", b"ply\r")


def format_to_write(path: Path) -> str:
    """One of `ply`, `compressed ply`, `splat` and `spz`."""
    for ending, name in _ENDINGS.items():
        if path.name.lower().endswith(ending):
            return name
    raise InputError(f"{path}: the suffix picks the format; use one of {', '.join(_ENDINGS)}")


def format_of(path: Path) -> str:
    """Of a file that exists. The suffix decides only where there is no signature, as in .splat."""
    require_file(path)
    with path.open("rb") as file:
        head = file.read(4)
    if head.startswith(spz.SIGNATURES):
        return "spz"
    if head in _PLY_SIGNATURES or path.suffix.lower() == ".ply":
        return "compressed ply" if compressed_ply.is_compressed(open_ply(path)) else "ply"
    if path.suffix.lower() not in SPLAT_SUFFIXES:
        raise InputError(f"{path}: is not a splat file; expected one of {', '.join(SPLAT_SUFFIXES)}")
    return format_to_write(path)


def holds_splats(path: Path) -> bool:
    """Of a file with a splat file's suffix. A PLY may hold a cloud or a mesh instead."""
    return format_of(path) != "ply" or plain_ply.is_meant_as_splats(open_ply(path))


def read_splats(path: Path, *, spz_axes: str = USUAL_SPZ_AXES) -> Splats:
    """`spz_axes` is what an SPZ file holds: `rub` is turned to the PLY's axes, `rdf` is left as it is."""
    signs = signs_of(spz_axes)
    match format_of(path):
        case "spz":
            return spz.read(path, signs)
        case "splat":
            return dot_splat.read(path)
        case "compressed ply":
            return compressed_ply.read(open_ply(path))
        case _:
            return plain_ply.read(open_ply(path))


def write_splats(
    path: Path, splats: Splats, *, spz_axes: str = USUAL_SPZ_AXES, known_finite: bool = False
) -> None:
    """`spz_axes` is what an SPZ file is to hold. Every value must be finite; a caller may vouch for that."""
    signs, name = signs_of(spz_axes), format_to_write(path)
    if not known_finite and (broken := int((~splats.finite()).sum())):
        raise InputError(f"{path}: {broken:,} of the splats to write have a NaN or an infinity")
    _warn_of_losses(path, name, splats)
    match name:
        case "spz":
            spz.write(path, splats, signs)
        case "splat":
            dot_splat.write(path, splats)
        case "compressed ply":
            compressed_ply.write(path, splats)
        case _:
            plain_ply.write(path, splats)


def _warn_of_losses(path: Path, name: str, splats: Splats) -> None:
    if splats.antialiased and name != "spz":
        warnings.warn(
            f"{path}: only SPZ can mark splats as antialiased; set `antialiased` to draw it", stacklevel=3
        )
    if name not in ("splat", "spz"):
        return
    light = splats.colors.clip(min=0)
    if light.clip(max=_BRIGHTEST_BYTE).sum() < _LIGHT_KEPT * light.sum():
        warnings.warn(
            f"{path}: this format clips colours so far above white; a .ply keeps them", stacklevel=3
        )
