"""The files that make up a capture, which an output must not replace."""

import warnings
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from renderkit.errors import InputError
from renderkit.io.captures.discovery import all_transforms_files, find_colmap_models
from renderkit.io.captures.finder import FileFinder
from renderkit.io.captures.formats import capture_root, find_reader
from renderkit.io.captures.frames import FrameListing
from renderkit.io.marks import has_mark
from renderkit.io.writing import RENDER_KIND


class CaptureFiles(NamedTuple):
    """The paths of one capture's files."""

    photos: tuple[Path, ...]
    others: tuple[Path, ...]
    """The pose files, and the masks and maps that they list."""


def list_capture_files(path: Path) -> CaptureFiles:
    """The files of a capture, with those of its other splits and pose formats, unless a render wrote them."""
    root = capture_root(path)
    siblings = [file for file in all_transforms_files(root).values() if not has_mark(file, RENDER_KIND)]
    models = [root] if root != path and find_colmap_models(root) else []
    photos: list[Path] = []
    others, finder = list(siblings), FileFinder()
    for listing in _list_readable([path, *models, *siblings]):
        photos += finder.find_files(listing.folders, [frame.name for frame in listing.frames])[1].values()
        others += listing.files
        others += (root / name for frame in listing.frames for name in frame.maps.values())
    return CaptureFiles(tuple(photos), tuple(others))


def _list_readable(paths: list[Path]) -> list[FrameListing]:
    """Lists each set of pose files once. One that is damaged matters only to whoever reads its cameras."""
    listings: list[FrameListing] = []
    for path in paths:
        if not any(path in listing.files for listing in listings):
            with suppress(InputError, OSError), warnings.catch_warnings(action="ignore"):
                listings.append(find_reader(path).list_frames(path))
    return listings
