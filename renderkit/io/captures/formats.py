"""Choosing a capture's reader, by its files."""

import warnings
from collections.abc import Collection
from pathlib import Path

from renderkit.errors import InputError
from renderkit.io.captures import colmap, layout, transforms
from renderkit.io.captures.model import Capture
from renderkit.io.files import require_file


def read_capture(path: Path) -> Capture:
    """Reads the poses and points, and finds the photos without decoding them."""
    if not path.is_dir():
        if not path.exists():
            raise InputError(f"{path}: no such file or folder")
        require_file(path)
        layout.check_format(path)
        if path.suffix.lower() != ".json":
            raise InputError(f"{path}: is not a capture; name a capture's folder, or a transforms.json")
        return transforms.read({path: None})
    # Beside a transforms.json, a model in colmap/ is what that file was made from, and may be out of date.
    if not layout.models_in(path) and (files := layout.transforms_files(path)):
        if len(files) > 1 and not any(files.values()):
            raise InputError(f"{path}: has {', '.join(file.name for file in files)}; name the one to read")
        _warn_of_other_poses(path, files)
        return transforms.read(files)
    if models := layout.colmap_models(path):
        _warn_of_other_poses(path, ())
        return colmap.read(path, models)
    raise layout.no_capture(path)


def _warn_of_other_poses(folder: Path, read: Collection[Path]) -> None:
    if others := [path.name for path in layout.all_transforms_files(folder).values() if path not in read]:
        chosen = ", ".join(path.name for path in read) or "its COLMAP model"
        warnings.warn(
            f"{folder}: read {chosen}, and left out {len(others):,} more file(s) of poses; name one to read "
            f"it, as in {folder / others[0]}",
            stacklevel=2,
        )
