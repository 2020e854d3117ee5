"""The table of splat formats, and the reading and writing of any of them.

A format is one row of `FORMATS` and one module that implements `Codec`. That module is imported on first use,
so the table needs no NumPy. The formats that are recognised only to be rejected are in `unsupported`.
"""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol, cast, get_args

from renderkit.errors import InputError, suggestion
from renderkit.io import DEFAULT_SPZ_AXES, SpzAxes
from renderkit.io.files import require_file
from renderkit.io.splats.unsupported import describe_unsupported, reject_unsupported
from renderkit.io.writing import OVERWRITE, OutputPolicy

if TYPE_CHECKING:
    import torch

    from renderkit.io.splats.data import Splats

GZIP_MAGIC, SPZ_MAGIC = b"\x1f\x8b\x08", b"NGSP"
GLB_MAGIC = b"glTF"
SOG_META_NAME, _LOD_META_NAME = "meta.json", "lod-meta.json"
_PLY_MAGIC = (b"ply\n", b"ply\r")
_ZIP_MAGIC = b"PK\x03\x04"
_MAGIC_BYTES = 4
_SNIFFED_JSON_BYTES = 2**16


class Options(NamedTuple):
    """Format-specific options. Every codec is given them all, and ignores those of other formats."""

    spz_axes: str | None = None
    """An SPZ file's coordinate system. `None` reads the one that it declares, and writes the default."""
    device: "str | torch.device" = "auto"
    """Where a SOG's values are clustered."""


class ClipRange(NamedTuple):
    """The values of one array that a format can store."""

    low: float
    high: float
    tolerance: float = 0
    """How far outside a value may lie and still count as rounded, not clipped."""


class Codec(Protocol):
    """What a format's module defines. Only one that is `writable` needs more than `read`."""

    CLIP_RANGES: Mapping[str, ClipRange]
    """The range of each array of `Splats` that writing clips."""

    def read(self, path: Path, options: Options) -> "Splats": ...

    def write(self, path: Path, splats: "Splats", policy: OutputPolicy, options: Options) -> None: ...

    def referenced_files(self, path: Path) -> list[Path]:
        """The other files that this one names. Only a format that `names_files` defines it."""


class Format(NamedTuple):
    """A splat format: how to recognise it, where its codec is, and what it can store."""

    name: str
    """The `format` that `--json` prints."""
    suffix: str
    module: str
    magic: tuple[bytes, ...] = ()
    """The bytes that a file may begin with."""
    sniff: Callable[[Path], bool] | None = None
    """A further test of the content, where a later row has the same magic bytes or last suffix."""
    stores_up: bool = False
    """Whether a file can declare its up axis. If not, up is -y."""
    stores_sh: bool = True
    stores_filter: bool = True
    """Whether a file can declare `antialiased` and `blur`."""
    writable: bool = True
    names_files: bool = False
    """Whether a file may name others that hold its data."""

    @property
    def last_suffix(self) -> str:
        """The suffix as `Path.suffix` gives it: `.ply` for `.compressed.ply`."""
        return self.suffix[self.suffix.rindex(".") :]

    @property
    def codec(self) -> Codec:
        return cast(Codec, import_module(self.module))


def _is_compressed_ply(path: Path) -> bool:
    from renderkit.io.ply import open_ply
    from renderkit.io.splats.compressed_ply import is_compressed

    return is_compressed(open_ply(path))


def _is_zipped_sog(path: Path) -> bool:
    from renderkit.io.splats.sog_files import is_zipped_sog

    return path.suffix.lower() == ".sog" or is_zipped_sog(path)


FORMATS = (
    Format(
        "compressed ply",
        ".compressed.ply",
        "renderkit.io.splats.compressed_ply",
        _PLY_MAGIC,
        sniff=_is_compressed_ply,
        stores_up=True,
    ),
    Format("ply", ".ply", "renderkit.io.splats.plain_ply", _PLY_MAGIC, stores_up=True),
    Format("splat", ".splat", "renderkit.io.splats.dot_splat", stores_sh=False, stores_filter=False),
    Format("spz", ".spz", "renderkit.io.splats.spz", (SPZ_MAGIC, GZIP_MAGIC)),
    Format("sog", ".sog", "renderkit.io.splats.sog", (_ZIP_MAGIC,), sniff=_is_zipped_sog),
    Format("glb", ".glb", "renderkit.io.splats.gltf", (GLB_MAGIC,), names_files=True),
    Format("gltf", ".gltf", "renderkit.io.splats.gltf", writable=False, names_files=True),
)
"""The first row that matches a file is taken."""

# JSON has no magic bytes and a scene may be JSON too, so these are known by keys near their start.
_JSON_FORMATS = {
    (b'"filenames"',): Format(
        "streamed sog", ".json", "renderkit.io.splats.streamed_sog", writable=False, names_files=True
    ),
    (b'"means"', b'"files"'): Format(
        "sog", ".json", "renderkit.io.splats.sog", writable=False, names_files=True
    ),
}

SPLAT_SUFFIXES = tuple(dict.fromkeys(format.last_suffix for format in FORMATS))
SPLAT_OUTPUT_SUFFIXES = tuple(format.suffix for format in FORMATS if format.writable)


def _json_format(path: Path) -> Format | None:
    """The format of a loose SOG's meta.json or a lod-meta.json, under any name; None for any other path."""
    if path.suffix.lower() != ".json" or not path.is_file():
        return None
    with path.open("rb") as file:
        head = file.read(_SNIFFED_JSON_BYTES).replace(b"\0", b"")
    if b'"objects"' in head and b'"sh0"' not in head and b'"lodLevels"' not in head:  # a scene
        return None
    return next((format for keys, format in _JSON_FORMATS.items() if all(key in head for key in keys)), None)


def resolve_sog_folder(path: Path) -> Path:
    """The lod-meta.json or meta.json of a SOG's folder. Any other path is returned as it is."""
    if not os.path.isdir(path):  # noqa: PTH112 - pathlib's raises on a name that is too long
        return path
    return next(filter(_json_format, (path / _LOD_META_NAME, path / SOG_META_NAME)), path)


def is_splat_path(path: Path) -> bool:
    """Whether the path has a splat file's suffix, or is a loose SOG's folder or JSON file."""
    path = resolve_sog_folder(path)
    return (path.suffix.lower() in SPLAT_SUFFIXES and not path.is_dir()) or _json_format(path) is not None


def referenced_files(path: Path) -> list[Path]:
    """The files that a loose SOG or a glTF names. There are none for any other file, or a damaged one."""
    with suppress(InputError, OSError, ValueError):
        if is_splat_path(path) and (format := _input_format(path)).names_files:
            return format.codec.referenced_files(resolve_sog_folder(path))
    return []


def select_output_format(path: Path) -> Format:
    """The format that an output path's suffix selects."""
    for format in FORMATS:
        if format.writable and path.name.lower().endswith(format.suffix):
            return format
    known = "a .gltf file" if path.suffix.lower() == ".gltf" else describe_unsupported(path)
    why = f"renderkit cannot write {known}" if known else "the suffix picks the format"
    raise InputError(f"{path}: {why}; use one of {', '.join(SPLAT_OUTPUT_SUFFIXES)}")


def detect_format(path: Path) -> str:
    """The name of an existing file's format, as `--json` prints it."""
    return _input_format(path).name


def _input_format(path: Path) -> Format:
    """An existing file's format, by its magic bytes, or by its suffix if none match."""
    if found := _json_format(resolve_sog_folder(path)):
        return found
    require_file(path)
    with path.open("rb") as file:
        head = file.read(_MAGIC_BYTES)
    if found := _sniff(path, (format for format in FORMATS if head.startswith(format.magic))):
        return found
    reject_unsupported(path)
    if head.startswith(_ZIP_MAGIC):
        raise InputError(f"{path}: is a ZIP archive; unpack it, and name the splat file that it holds")
    if found := _sniff(path, (format for format in FORMATS if path.suffix.lower() == format.last_suffix)):
        return found
    raise InputError(f"{path}: is not a splat file; expected one of {', '.join(SPLAT_SUFFIXES)}")


def _sniff(path: Path, candidates: Iterable[Format]) -> Format | None:
    return next((format for format in candidates if not format.sniff or format.sniff(path)), None)


def holds_splats(path: Path) -> bool:
    """Whether a file with a splat suffix holds splats. A PLY may hold a point cloud or a mesh instead."""
    from renderkit.io.ply import open_ply
    from renderkit.io.splats.plain_ply import has_splat_columns

    return detect_format(path) != "ply" or has_splat_columns(open_ply(path))


def read_splats(path: Path, *, spz_axes: str | None = None) -> "Splats":
    """Reads a splat file of any format, or a loose SOG's folder.

    `spz_axes` overrides an SPZ file's coordinate system: `rub` is converted to a PLY's, which is `rdf`.
    """
    _validate_spz_axes(spz_axes or DEFAULT_SPZ_AXES)
    return _input_format(path).codec.read(resolve_sog_folder(path), Options(spz_axes))


def write_splats(
    path: Path,
    splats: "Splats",
    policy: OutputPolicy = OVERWRITE,
    *,
    spz_axes: str = DEFAULT_SPZ_AXES,
    known_finite: bool = False,
    device: "str | torch.device" = "auto",
) -> None:
    """Writes the format that the suffix selects, and warns about whatever it clips or drops.

    `spz_axes` is the coordinate system of an SPZ file. Every value must be finite; `known_finite` skips
    that check. A SOG is quantised on `device`, and no other format imports torch.
    """
    from renderkit.io.splats.clipping import warn_clipped_or_dropped
    from renderkit.io.splats.data import DEFAULT_UP

    _validate_spz_axes(spz_axes)
    format = select_output_format(path)
    if splats.up != DEFAULT_UP and not format.stores_up:
        raise ValueError(f"{path}: this format needs splats whose up is -y, got {splats.up}")
    if not known_finite and (not_finite := int((~splats.finite()).sum())):
        raise InputError(f"{path}: {not_finite:,} of the splats to write have a NaN or an infinity")
    format.codec.write(path, splats.with_culled_transparent(), policy, Options(spz_axes, device))
    warn_clipped_or_dropped(path, format, splats)


def _validate_spz_axes(axes: str) -> None:
    if axes not in get_args(SpzAxes):
        raise InputError(f"spz_axes: unknown axes {axes!r}{suggestion(axes, get_args(SpzAxes))}")
