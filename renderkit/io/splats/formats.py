"""The table of splat formats, and the reading and writing of any of them.

A format is one row of `FORMATS` and one module that implements `Codec`. That module is imported on first use,
so the table needs no NumPy. The formats that are recognised only to be rejected are in `unsupported`.
"""

from collections.abc import Callable, Iterable, Mapping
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
_PLY_MAGIC = (b"ply\n", b"ply\r")
_ZIP_MAGIC = b"PK\x03\x04"
_MAGIC_BYTES = 4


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
    """What a format's module defines."""

    CLIP_RANGES: Mapping[str, ClipRange]
    """The range of each array of `Splats` that writing clips."""

    def read(self, path: Path, options: Options) -> "Splats": ...

    def write(self, path: Path, splats: "Splats", policy: OutputPolicy, options: Options) -> None: ...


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
    Format(
        "sog",
        ".sog",
        "renderkit.io.splats.sog",
        (_ZIP_MAGIC,),
        sniff=lambda path: path.suffix.lower() == ".sog",
    ),
)
"""The first row that matches a file is taken."""

SPLAT_SUFFIXES = tuple(dict.fromkeys(format.last_suffix for format in FORMATS))
SPLAT_OUTPUT_SUFFIXES = tuple(format.suffix for format in FORMATS)


def select_output_format(path: Path) -> Format:
    """The format that an output path's suffix selects."""
    for format in FORMATS:
        if path.name.lower().endswith(format.suffix):
            return format
    known = describe_unsupported(path)
    why = f"renderkit cannot write {known}" if known else "the suffix picks the format"
    raise InputError(f"{path}: {why}; use one of {', '.join(SPLAT_OUTPUT_SUFFIXES)}")


def detect_format(path: Path) -> str:
    """The name of an existing file's format, as `--json` prints it."""
    return _input_format(path).name


def _input_format(path: Path) -> Format:
    """An existing file's format, by its magic bytes, or by its suffix if none match."""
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
    """Reads a splat file of any format.

    `spz_axes` overrides an SPZ file's coordinate system: `rub` is converted to a PLY's, which is `rdf`.
    """
    _validate_spz_axes(spz_axes or DEFAULT_SPZ_AXES)
    return _input_format(path).codec.read(path, Options(spz_axes))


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
    format.codec.write(path, splats, policy, Options(spz_axes, device))
    warn_clipped_or_dropped(path, format, splats)


def _validate_spz_axes(axes: str) -> None:
    if axes not in get_args(SpzAxes):
        raise InputError(f"spz_axes: unknown axes {axes!r}{suggestion(axes, get_args(SpzAxes))}")
