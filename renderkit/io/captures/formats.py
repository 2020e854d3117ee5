"""The table of capture formats: detecting a capture, reading it, and explaining why a path is not one.

A format is one row of `FORMATS` and one module that implements `Reader`. That module is imported on first
use, so detection needs no NumPy. The formats that are recognised only to be rejected are in `unsupported`.
"""

import shlex
import warnings
from collections.abc import Callable, Collection
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol, cast

from renderkit.errors import InputError
from renderkit.io.captures import unsupported
from renderkit.io.captures.discovery import (
    all_transforms_files,
    candidate_roots,
    find_colmap_models,
    find_photos,
    find_transforms_files,
    is_colmap_model,
    is_transforms_file,
    is_video_file,
    lexical_parent,
    list_folder,
)
from renderkit.io.files import require_file

if TYPE_CHECKING:
    from renderkit.io.captures.data import Capture
    from renderkit.io.captures.frames import FrameListing

_RUN_FILE = "scene.yaml"
_MAX_LISTED_ENTRIES = 6


class Reader(Protocol):
    """What a format's module defines."""

    def read(self, path: Path) -> "Capture":
        """Reads a folder in which the row's `find` finds something, or a file with one of its suffixes."""

    def list_frames(self, path: Path) -> "FrameListing":
        """Reads only the poses and intrinsics of such a path."""


class Format(NamedTuple):
    """A capture format: how to recognise it, and where its reader is."""

    description: str
    """How messages refer to it."""
    module: str
    find: Callable[[Path], Collection[Path]]
    """Lists the files or models of this format that hold a folder's poses."""
    suffixes: tuple[str, ...] = ()
    """The suffixes of a pose file that can be named in place of its folder."""
    sniff: Callable[[Path], bool] | None = None
    """Tells such a file from others with its suffix."""

    @property
    def reader(self) -> Reader:
        return cast(Reader, import_module(self.module))


FORMATS = (
    Format(
        "a COLMAP model (cameras and images, as .bin or .txt, in sparse/0)",
        "renderkit.io.captures.colmap",
        find_colmap_models,
    ),
    Format(
        "a transforms.json",
        "renderkit.io.captures.transforms",
        find_transforms_files,
        suffixes=(".json",),
        sniff=is_transforms_file,
    ),
)
"""The first row that matches a path is taken."""


def is_capture(path: Path) -> bool:
    """Whether a path is a capture's folder, a COLMAP model or a transforms.json. Nothing is parsed."""
    if not path.is_dir():
        return any(format.sniff and format.sniff(path) for format in FORMATS)
    return not (path / _RUN_FILE).is_file() and has_poses(path)


def has_poses(folder: Path) -> bool:
    """Whether a folder has camera poses in a supported format."""
    return any(format.find(folder) for format in FORMATS)


def read_capture(path: Path) -> "Capture":
    """Reads the cameras and SfM points, and locates the photos without decoding them."""
    return find_reader(path).read(path)


def find_reader(path: Path) -> Reader:
    """The module that reads a capture, or an `InputError` that says why the path is not one."""
    if path.is_dir():
        for format in FORMATS:
            if found := format.find(path):
                _warn_unused_pose_files(path, found)
                return format.reader
        raise not_a_capture_error(path)
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    require_file(path)
    reject_unsupported_capture(path)
    for format in FORMATS:
        if path.suffix.lower() in format.suffixes:
            return format.reader
    files = " or ".join(format.description for format in FORMATS if format.suffixes)
    raise InputError(f"{path}: is not a capture; name a capture's folder, or {files}")


def _warn_unused_pose_files(folder: Path, used: Collection[Path]) -> None:
    if others := [path.name for path in all_transforms_files(folder).values() if path not in used]:
        chosen = ", ".join(path.name for path in used if path.is_file()) or "its COLMAP model"
        warnings.warn(
            f"{folder}: read {chosen}, and left out {len(others):,} more file(s) of poses; name one to read "
            f"it, as in {folder / others[0]}",
            stacklevel=2,
        )


def capture_root(path: Path) -> Path:
    """A capture's top folder, given that folder, its COLMAP model or its transforms.json."""
    if not path.is_dir():
        return lexical_parent(path)
    is_nested_model = is_colmap_model(path) and (path.name.isdecimal() or path.name == "sparse")
    return candidate_roots(path)[-1] if is_nested_model else path


def is_unposed_photo_folder(path: Path) -> bool:
    """Whether a path is a folder of photos, as opposed to a run, finished or not, which has images too."""
    in_a_run = (name == _RUN_FILE or name.endswith((".safetensors", ".jsonl")) for name in list_folder(path))
    return not any(in_a_run) and bool(find_photos(path)[1])


def needs_poses(path: Path) -> bool:
    """Whether a path is a video, or a folder of photos that has no poses of any kind, in it or beside it."""
    if not path.is_dir():
        return is_video_file(path)
    near = (path, lexical_parent(path), *filter(Path.is_dir, list_folder(path).values()))
    return (
        is_unposed_photo_folder(path)
        and not any(map(is_capture, near))
        and not unsupported.describe_unsupported(path)
    )


def reject_unsupported_capture(path: Path) -> None:
    """Raises an `InputError` that names the format of an archive, a video or an unsupported capture."""
    if path.is_dir() and ((path / _RUN_FILE).exists() or has_poses(path)):
        return
    if problem := unsupported.describe_unsupported(path):
        raise InputError(f"{path}: {problem}")


def not_a_capture_error(folder: Path) -> InputError:
    """The error for a folder that is not a capture, with the likeliest cause and its remedy."""
    sought, entries = " or ".join(format.description for format in FORMATS), list_folder(folder)
    if inner := [path for path in entries.values() if path.is_dir() and is_capture(path)]:
        return InputError(f"{folder}: is not a capture, but holds one; name that, as in {inner[0]}")
    if is_capture(outer := lexical_parent(folder)):
        return InputError(f"{folder}: is not a capture, but lies in one; name that, as in {outer}")
    if problem := unsupported.describe_unsupported(folder):
        return InputError(f"{folder}: {problem}")
    if photos := find_photos(folder)[1]:
        return InputError(
            f"{folder}: has {len(photos):,} photo(s) but no camera poses, which come from {sought}; make "
            f"them with `renderkit poses {shlex.quote(str(folder))} -o scan`"
        )
    if videos := list(filter(is_video_file, entries.values())):
        return InputError(f"{folder}: is not a capture, but holds a video; name that, as in {videos[0]}")
    if archives := [path for name, path in entries.items() if name.endswith(unsupported.ARCHIVES)]:
        return InputError(f"{folder}: is not a capture; if {archives[0].name} holds one, unpack it first")
    names = [path.name + "/" * path.is_dir() for path in entries.values()]
    more = f" and {len(names) - _MAX_LISTED_ENTRIES:,} more" if len(names) > _MAX_LISTED_ENTRIES else ""
    found = ", ".join(names[:_MAX_LISTED_ENTRIES]) or "nothing"
    return InputError(f"{folder}: is not a capture; sought {sought}, and found {found}{more}")
