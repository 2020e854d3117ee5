"""Locating a capture's COLMAP models, transforms.json files and photos, without parsing them."""

import os
import re
from pathlib import Path

from renderkit.io.images.formats import IMAGE_SUFFIXES

SPLITS = ("train", "test", "val")
"""The dataset splits. A photo that is listed in several belongs to the first."""
INPUT_VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".3gp", ".mkv", ".webm", ".avi", ".mts", ".m2ts")
NAMED_AS_MASK = re.compile(r"(^|[._-])masks?([._-]|$)", re.IGNORECASE)

_MODEL_FILES = {"cameras.bin", "cameras.txt", "images.bin", "images.txt"}
_SNIFFED_BYTES = 2**16


def list_folder(folder: Path) -> dict[str, Path]:
    """A folder's entries by lower-case name; empty if the path is not a folder."""
    return {path.name.lower(): path for path in sorted(folder.iterdir())} if folder.is_dir() else {}


def lexical_parent(path: Path) -> Path:
    """The parent folder, also of `.` and `..`, without resolving symbolic links."""
    return Path(os.path.normpath(path / ".."))


def is_video_file(path: Path) -> bool:
    return path.suffix.lower() in INPUT_VIDEO_SUFFIXES and path.is_file()


def find_photos(folder: Path) -> tuple[Path, list[Path]]:
    """The photos anywhere in `images` or `input`, or else in the folder itself, and which of these it is.

    They are in natural order, so that 2.jpg precedes 10.jpg. Masks and hidden files are left out.
    """
    entries = list_folder(folder)
    places = [(entries[name], "**/*") for name in ("images", "input") if name in entries] + [(folder, "*")]
    for parent, pattern in places:
        names = [
            path.relative_to(parent)
            for path in parent.glob(pattern)
            if path.suffix.lower() in IMAGE_SUFFIXES and path.is_file()
        ]
        names = [name for name in names if not any(part.startswith(".") for part in name.parts)]
        if photos := [name for name in names if not _is_mask(name)] or names:
            return parent, [parent / name for name in sorted(photos, key=_natural_order)]
    return folder, []


def _is_mask(name: Path) -> bool:
    in_mask_folder = any(part.lower().strip("_") in ("mask", "masks") for part in name.parent.parts)
    return in_mask_folder or (name.suffix.lower() == ".png" and bool(NAMED_AS_MASK.search(name.stem)))


def _natural_order(name: Path) -> tuple[list[int | str], Path]:
    parts = re.split(r"([0-9]+)", str(name))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def is_transforms_file(path: Path) -> bool:
    """Whether a file is a transforms.json, by its name and first bytes. A scene's JSON has `objects`."""
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(_SNIFFED_BYTES)
    named = path.name.lower().startswith("transforms")
    return b'"transform_matrix"' in head or (named and b'"objects"' not in head)


def all_transforms_files(folder: Path) -> dict[str, Path]:
    """Every transforms*.json in a folder, by lower-case name."""
    return {
        name: path
        for name, path in list_folder(folder).items()
        if name.startswith("transforms") and is_transforms_file(path)
    }


def find_transforms_files(folder: Path) -> dict[Path, str | None]:
    """The transforms*.json files to read together, each with its split."""
    found = all_transforms_files(folder)
    if "transforms_train.json" in found:
        return {found[name]: split for split in SPLITS if (name := f"transforms_{split}.json") in found}
    return {found["transforms.json"]: None} if "transforms.json" in found else dict.fromkeys(found.values())


def is_colmap_model(folder: Path) -> bool:
    return not _MODEL_FILES.isdisjoint(list_folder(folder))


def sparse_models(folder: Path) -> list[Path]:
    """The COLMAP models in `folder/sparse`, or else that folder if it is one."""
    sparse = list_folder(folder).get("sparse", folder / "sparse")
    inner = [path for path in list_folder(sparse).values() if is_colmap_model(path)]
    return inner or ([sparse] if is_colmap_model(sparse) else [])


def find_colmap_models(folder: Path) -> list[Path]:
    """The COLMAP models in the first of the usual locations that has any.

    Only `sparse` takes precedence over a transforms.json. A model elsewhere, as in `colmap`, is what that
    file was made from, and may be out of date.
    """
    if (models := sparse_models(folder)) or find_transforms_files(folder):
        return models
    dense = folder / "dense"
    return (
        sparse_models(folder / "colmap")
        or ([folder] if is_colmap_model(folder) else [])
        or [model for parent in (dense, *list_folder(dense).values()) for model in sparse_models(parent)]
        or [path for name, path in list_folder(folder).items() if name.isdecimal() and is_colmap_model(path)]
    )


def candidate_roots(model: Path) -> list[Path]:
    """The folders that may hold a model's photos, nearest first: its own, and up past `colmap/sparse`."""
    roots = [model, lexical_parent(model)]
    for name in ("sparse", "colmap"):
        if Path(os.path.normpath(roots[-1].absolute())).name.lower() == name:
            roots.append(lexical_parent(roots[-1]))
    return roots
