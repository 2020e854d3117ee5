"""Choosing a splat file's format: by its content to read it, and by its name to write it."""

from pathlib import Path

from renderkit.errors import InputError
from renderkit.io import SPLAT_SUFFIXES, USUAL_SPZ_AXES
from renderkit.io.files import require_file
from renderkit.io.ply import open_ply
from renderkit.io.splats import compressed_ply, dot_splat, plain_ply, spz
from renderkit.io.splats.losses import warn_of_losses
from renderkit.io.splats.model import DEFAULT_UP, Splats
from renderkit.io.splats.spz_streams import check_axes
from renderkit.io.splats.unsupported import refuse_unsupported, unsupported_format
from renderkit.io.writing import OVERWRITE, OutputPolicy

_ENDINGS = {".compressed.ply": "compressed ply", ".ply": "ply", ".splat": "splat", ".spz": "spz"}
_PLY_SIGNATURES = (b"ply\n", b"ply\r")
_ZIP_SIGNATURE = b"PK\x03\x04"


def format_to_write(path: Path) -> str:
    """One of `ply`, `compressed ply`, `splat` and `spz`."""
    for ending, name in _ENDINGS.items():
        if path.name.lower().endswith(ending):
            return name
    known = unsupported_format(path)
    why = f"renderkit cannot write {known}" if known else "the suffix picks the format"
    raise InputError(f"{path}: {why}; use one of {', '.join(_ENDINGS)}")


def states_up(name: str) -> bool:
    """Whether the format can say which way is up. In the others it is -y."""
    return name.endswith("ply")


def format_of(path: Path) -> str:
    """Of a file that exists. The suffix decides only where there is no signature, as in .splat."""
    require_file(path)
    with path.open("rb") as file:
        head = file.read(4)
    if head.startswith(spz.SIGNATURES):
        return "spz"
    if head in _PLY_SIGNATURES or path.suffix.lower() == ".ply":
        return "compressed ply" if compressed_ply.is_compressed(open_ply(path)) else "ply"
    refuse_unsupported(path)
    if head == _ZIP_SIGNATURE:
        raise InputError(f"{path}: is a ZIP archive; unpack it, and name the splat file that it holds")
    if path.suffix.lower() not in SPLAT_SUFFIXES:
        raise InputError(f"{path}: is not a splat file; expected one of {', '.join(SPLAT_SUFFIXES)}")
    return format_to_write(path)


def holds_splats(path: Path) -> bool:
    """Of a file with a splat file's suffix. A PLY may hold a cloud or a mesh instead."""
    return format_of(path) != "ply" or plain_ply.is_meant_as_splats(open_ply(path))


def read_splats(path: Path, *, spz_axes: str | None = None) -> Splats:
    """`spz_axes` overrides the axes of an SPZ file: `rub` is turned to a PLY's, `rdf` is left as it is."""
    check_axes(spz_axes or USUAL_SPZ_AXES)
    match format_of(path):
        case "spz":
            return spz.read(path, spz_axes)
        case "splat":
            return dot_splat.read(path)
        case "compressed ply":
            return compressed_ply.read(open_ply(path))
        case _:
            return plain_ply.read(open_ply(path))


def write_splats(
    path: Path,
    splats: Splats,
    policy: OutputPolicy = OVERWRITE,
    *,
    spz_axes: str = USUAL_SPZ_AXES,
    known_finite: bool = False,
) -> None:
    """Writes the format that the suffix picks, and warns of what it cannot hold.

    `spz_axes` is what an SPZ file is to hold. Every value must be finite; a caller may vouch for that.
    """
    check_axes(spz_axes)
    name = format_to_write(path)
    if splats.up != DEFAULT_UP and not states_up(name):
        raise ValueError(f"{path}: this format needs splats whose up is -y, got {splats.up}")
    if not known_finite and (broken := int((~splats.finite()).sum())):
        raise InputError(f"{path}: {broken:,} of the splats to write have a NaN or an infinity")
    match name:
        case "spz":
            spz.write(path, splats, spz_axes, policy)
        case "splat":
            dot_splat.write(path, splats, policy)
        case "compressed ply":
            compressed_ply.write(path, splats, policy)
        case _:
            plain_ply.write(path, splats, policy)
    warn_of_losses(path, name, splats)
