"""Telling a capture by its files, and finding those that hold its poses."""

import os
import shlex
from pathlib import Path

from renderkit.errors import InputError
from renderkit.io import PICTURE_SUFFIXES
from renderkit.io.captures import unsupported

SPLITS = ("train", "test", "val")
"""A photo that is in several belongs to the first."""

_RUN_FILE = "scene.yaml"
_MODEL_FILES = {"cameras.bin", "cameras.txt", "images.bin", "images.txt"}
_SNIFFED_BYTES = 2**16
_SHOWN_ENTRIES = 6


def is_capture(path: Path) -> bool:
    """Whether it is a capture's folder, a COLMAP model's folder or a transforms.json. Nothing is parsed."""
    if not path.is_dir():
        return _is_transforms(path)
    return not (path / _RUN_FILE).is_file() and holds_poses(path)


def holds_poses(folder: Path) -> bool:
    return bool(colmap_models(folder) or transforms_files(folder))


def home_of(path: Path) -> Path:
    """The folder that a capture is known by, given that or its poses."""
    if not path.is_dir():
        return _above(path)
    return (
        roots_of(path)[-1] if _is_model(path) and (path.name.isdecimal() or path.name == "sparse") else path
    )


def entries(folder: Path) -> dict[str, Path]:
    """By name in lower case; none if it is no folder."""
    return {path.name.lower(): path for path in sorted(folder.iterdir())} if folder.is_dir() else {}


def _is_transforms(path: Path) -> bool:
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(_SNIFFED_BYTES)
    named = path.name.lower().startswith("transforms")
    return b'"transform_matrix"' in head or (named and b'"objects"' not in head)


def all_transforms_files(folder: Path) -> dict[str, Path]:
    """By name in lower case."""
    return {
        name: path
        for name, path in entries(folder).items()
        if name.startswith("transforms") and _is_transforms(path)
    }


def transforms_files(folder: Path) -> dict[Path, str | None]:
    """The files to read together, each with its split."""
    found = all_transforms_files(folder)
    if "transforms_train.json" in found:
        return {found[name]: split for split in SPLITS if (name := f"transforms_{split}.json") in found}
    return {found["transforms.json"]: None} if "transforms.json" in found else dict.fromkeys(found.values())


def _is_model(folder: Path) -> bool:
    return not _MODEL_FILES.isdisjoint(entries(folder))


def models_in(folder: Path) -> list[Path]:
    """The COLMAP models in `folder/sparse`, or else that folder if it is one."""
    sparse = entries(folder).get("sparse", folder / "sparse")
    inner = [path for path in entries(sparse).values() if _is_model(path)]
    return inner or ([sparse] if _is_model(sparse) else [])


def colmap_models(folder: Path) -> list[Path]:
    """The models in the first of the usual places that has any."""
    dense = folder / "dense"
    return (
        models_in(folder)
        or models_in(folder / "colmap")
        or ([folder] if _is_model(folder) else [])
        or [model for place in (dense, *entries(dense).values()) for model in models_in(place)]
        or [path for name, path in entries(folder).items() if name.isdecimal() and _is_model(path)]
    )


def roots_of(model: Path) -> list[Path]:
    """The folders that may hold a model's photos, nearest first: its own, and up past `colmap/sparse`."""
    roots = [model, _above(model)]
    for name in ("sparse", "colmap"):
        if Path(os.path.normpath(roots[-1].absolute())).name.lower() == name:
            roots.append(_above(roots[-1]))
    return roots


def _above(folder: Path) -> Path:
    """As the path is spelled, wherever a link leads."""
    return Path(os.path.normpath(folder / ".."))


def _bare_photos(folder: Path) -> list[Path]:
    """The photos in `images`, `input` or the folder itself."""
    for place in (folder / "images", folder / "input", folder):
        if photos := [path for name, path in entries(place).items() if name.endswith(PICTURE_SUFFIXES)]:
            return photos
    return []


def lacks_only_poses(path: Path) -> bool:
    """Whether it is a folder of photos, as opposed to a run, finished or not, which has pictures too."""
    in_a_run = (name == _RUN_FILE or name.endswith((".safetensors", ".jsonl")) for name in entries(path))
    return not any(in_a_run) and bool(_bare_photos(path))


def check_format(path: Path) -> None:
    """Refuses by name an archive, a video, or a capture in a format that is not read."""
    if path.is_dir() and ((path / _RUN_FILE).exists() or holds_poses(path)):
        return
    if problem := unsupported.describe(path):
        raise InputError(f"{path}: {problem}")


def no_capture(folder: Path) -> InputError:
    sought = "a COLMAP model (cameras and images, as .bin or .txt, in sparse/0) or a transforms.json"
    names = [path.name + "/" * path.is_dir() for path in entries(folder).values()]
    if inner := [path for path in entries(folder).values() if path.is_dir() and is_capture(path)]:
        return InputError(f"{folder}: is not a capture, but holds one; name that, as in {inner[0]}")
    if is_capture(outer := _above(folder)):
        return InputError(f"{folder}: is not a capture, but lies in one; name that, as in {outer}")
    if problem := unsupported.describe(folder):
        return InputError(f"{folder}: {problem}")
    if photos := _bare_photos(folder):
        workspace, images = shlex.quote(str(folder)), shlex.quote(str(photos[0].parent))
        return InputError(
            f"{folder}: has {len(photos):,} photo(s) but no camera poses, which come from {sought}; make "
            f"them with `colmap automatic_reconstructor --workspace_path {workspace} --image_path {images} "
            "--dense 0`"
        )
    if archives := [path for name, path in entries(folder).items() if name.endswith(unsupported.ARCHIVES)]:
        return InputError(f"{folder}: is not a capture; if {archives[0].name} holds one, unpack it first")
    more = f" and {len(names) - _SHOWN_ENTRIES:,} more" if len(names) > _SHOWN_ENTRIES else ""
    found = ", ".join(names[:_SHOWN_ENTRIES]) or "nothing"
    return InputError(f"{folder}: is not a capture; sought {sought}, and found {found}{more}")
