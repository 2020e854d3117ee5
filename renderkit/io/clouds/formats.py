"""The table of point cloud formats, and the reading and writing of any of them. The suffix selects the row.

A format is one row of `FORMATS` and one module that implements `Codec`. That module is imported on first use,
so the table needs no NumPy.
"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol, cast

from renderkit.errors import InputError
from renderkit.io.files import require_file
from renderkit.io.splats import formats as splat_formats
from renderkit.io.writing import OVERWRITE, OutputPolicy

if TYPE_CHECKING:
    from renderkit.io.clouds.data import Cloud


class Codec(Protocol):
    """What a format's module defines. It needs `write` only if its row has `output_suffixes`."""

    def read(self, path: Path) -> "Cloud": ...

    def write(self, path: Path, cloud: "Cloud", policy: OutputPolicy) -> None: ...


class Format(NamedTuple):
    """A point cloud format: where its codec is, and the suffixes that it reads and writes."""

    module: str
    suffixes: tuple[str, ...]
    output_suffixes: tuple[str, ...] = ()
    stores_up: bool = False
    """Whether a written file declares its up axis."""

    @property
    def codec(self) -> Codec:
        return cast(Codec, import_module(self.module))


FORMATS = (
    Format("renderkit.io.clouds.ply", (".ply",), output_suffixes=(".ply",), stores_up=True),
    Format("renderkit.io.clouds.pcd", (".pcd",)),
    Format("renderkit.io.clouds.las", (".las", ".laz")),
    Format(
        "renderkit.io.clouds.text",
        (".xyz", ".pts", ".csv", ".tsv", ".txt", ".asc", ".xyzrgb", ".xyzn"),
        output_suffixes=(".xyz", ".csv"),
    ),
)

_READERS = {suffix: format for format in FORMATS for suffix in format.suffixes}
_WRITERS = {suffix: format for format in FORMATS for suffix in format.output_suffixes}
CLOUD_SUFFIXES = tuple(_READERS)
CLOUD_OUTPUT_SUFFIXES = tuple(_WRITERS)


def is_cloud(path: Path) -> bool:
    """Whether the path has a point cloud's suffix and does not hold splats.

    A .ply's header is read to tell, so a missing or damaged one raises an `InputError`.
    """
    return path.suffix.lower() in _READERS and not path.is_dir() and not _holds_splats(path)


def _holds_splats(path: Path) -> bool:
    return path.suffix.lower() in splat_formats.SPLAT_SUFFIXES and splat_formats.holds_splats(path)


def read_cloud(path: Path) -> "Cloud":
    """Reads a point cloud of any format."""
    require_file(path)
    if not (format := _READERS.get(path.suffix.lower())):
        raise InputError(f"{path}: is not a point cloud; expected one of {', '.join(CLOUD_SUFFIXES)}")
    if _holds_splats(path):
        raise InputError(f"{path}: holds 3D Gaussian splats, not a point cloud")
    return format.codec.read(path)


def validate_cloud_output(path: Path) -> None:
    """Raises an `InputError` unless a point cloud can be written with this suffix."""
    splats_only = tuple(suffix for suffix in splat_formats.SPLAT_OUTPUT_SUFFIXES if suffix not in _WRITERS)
    if path.suffix.lower() not in _WRITERS or path.name.lower().endswith(splats_only):
        raise InputError(
            f"{path}: the input is a point cloud, not splats, and is written as one of {', '.join(_WRITERS)}"
        )


def write_cloud(path: Path, cloud: "Cloud", policy: OutputPolicy = OVERWRITE) -> None:
    """Writes positions at full precision and colours in 8 bits, and warns about whatever is lost."""
    from renderkit.io.clouds.ignored import warn_not_written

    validate_cloud_output(path)
    format = _WRITERS[path.suffix.lower()]
    format.codec.write(path, cloud, policy)
    warn_not_written(path, cloud, stores_up=format.stores_up)
