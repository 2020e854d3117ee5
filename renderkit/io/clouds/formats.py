"""Choosing a cloud's format, by its name."""

from pathlib import Path

from renderkit.errors import InputError
from renderkit.io import CLOUD_SUFFIXES, TEXT_CLOUD_SUFFIXES
from renderkit.io.clouds import las, pcd, text, vertices
from renderkit.io.clouds.ignored import warn_of_unwritten
from renderkit.io.clouds.model import Cloud
from renderkit.io.files import require_file
from renderkit.io.ply import open_ply
from renderkit.io.splats.formats import holds_splats
from renderkit.io.writing import OVERWRITE, OutputPolicy

_WRITERS = {".ply": vertices.write, ".xyz": text.write, ".csv": text.write}


def is_cloud(path: Path) -> bool:
    """By the suffix. A .ply's header is read too, so a missing or damaged one raises an `InputError`."""
    suffix = path.suffix.lower()
    return suffix in CLOUD_SUFFIXES and not path.is_dir() and not (suffix == ".ply" and holds_splats(path))


def read_cloud(path: Path) -> Cloud:
    require_file(path)
    match path.suffix.lower():
        case ".ply" if holds_splats(path):
            raise InputError(f"{path}: holds 3D Gaussian splats, not a point cloud")
        case ".ply":
            return vertices.read(open_ply(path))
        case ".pcd":
            return pcd.read(path)
        case ".las" | ".laz":
            return las.read(path)
        case suffix if suffix in TEXT_CLOUD_SUFFIXES:
            return text.read(path)
        case _:
            raise InputError(f"{path}: is not a point cloud; expected one of {', '.join(CLOUD_SUFFIXES)}")


def check_cloud_output(path: Path) -> None:
    if path.suffix.lower() not in _WRITERS or path.name.lower().endswith(".compressed.ply"):
        raise InputError(
            f"{path}: the input is a point cloud, not splats, and is written as one of {', '.join(_WRITERS)}"
        )


def write_cloud(path: Path, cloud: Cloud, policy: OutputPolicy = OVERWRITE) -> None:
    """Writes positions with every digit and colours in 8 bits, and warns of what the file will lack."""
    check_cloud_output(path)
    _WRITERS[path.suffix.lower()](path, cloud, policy)
    warn_of_unwritten(path, cloud)
