"""Reading a COLMAP sparse model. Rigs and frames are not read, since images.bin has every pose in full."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from renderkit.errors import InputError, abridged
from renderkit.geometry.quaternions import quats_to_rotmats
from renderkit.io.captures import colmap_binary, colmap_text
from renderkit.io.captures.discovery import candidate_roots, find_colmap_models, list_folder
from renderkit.io.captures.finder import scales_of, tidy
from renderkit.io.captures.frames import Frame, find_shots, finite_points
from renderkit.io.captures.model import Capture
from renderkit.io.clouds import Cloud, read_cloud
from renderkit.io.files import require_file

_IMAGES = {".bin": colmap_binary.read_images, ".txt": colmap_text.read_images}
_CAMERAS = {".bin": colmap_binary.read_cameras, ".txt": colmap_text.read_cameras}
_POINTS = {".bin": colmap_binary.read_points, ".txt": colmap_text.read_points, ".ply": read_cloud}
_MASK_OPTION = re.compile(rb"^((?:camera_)?mask_path) *= *\S", re.MULTILINE)


def read(given: Path) -> Capture:
    """Reads the model with the most images. Others have their own coordinates, so they only get a warning."""
    models = find_colmap_models(given)
    listings = [path for model in models for path in _files(model, "images")[:1]]
    listed = {
        path: _IMAGES[path.suffix.lower()](path) for path in listings or [_required(models[0], "images")]
    }
    images_file = max(listed, key=lambda path: len(listed[path]))
    model, images = images_file.parent, listed.pop(images_file)
    if listed:
        others = abridged(f"{path.parent} ({len(views):,} views)" for path, views in listed.items())
        warnings.warn(
            f"{given}: read the largest model, {model} ({len(images):,} views), and left out {len(listed):,} "
            f"more: {others}; name a model's folder to read that one",
            stacklevel=2,
        )
    cameras_file = _required(model, "cameras")
    lenses = _CAMERAS[cameras_file.suffix.lower()](cameras_file)
    frames = []
    for (name, camera, _), viewmat in zip(images, _viewmats([image[2] for image in images]), strict=True):
        if camera not in lenses:
            raise InputError(f"{images_file}: {name} has camera {camera}, which {cameras_file.name} lacks")
        frames.append(Frame(tidy(name), viewmat, lenses[camera]))

    roots = candidate_roots(model)
    places = {folder: root for root in roots for folder in scales_of(root, "images")}
    places |= {root: root for root in roots}
    shots, missing, folder = find_shots(images_file, frames, list(places), roots)
    if not any(shot.masked for shot in shots):
        _warn_of_project_masks(model, roots[-1])
    points, points_files = read_points(model)
    # `given` may be the model itself, which lies within the capture.
    top = max((places[folder], given), key=roots.index) if given in roots else given
    return Capture(top, "colmap", shots, points, missing, (cameras_file, images_file, *points_files))


def read_points(model: Path) -> tuple[Cloud | None, tuple[Path, ...]]:
    """The SfM points of the first points3D file that has any, and the files that were read."""
    files = _files(model, "points3d", tuple(_POINTS))
    for count, path in enumerate(files, 1):
        if points := finite_points(_POINTS[path.suffix.lower()](path), path):
            return points, files[:count]
    return None, files


def _warn_of_project_masks(model: Path, top: Path) -> None:
    """Warns if project.ini names masks. COLMAP takes them from anywhere, and records that only there."""
    project = list_folder(model).get("project.ini")
    if project and project.is_file() and (option := _MASK_OPTION.search(project.read_bytes())):
        warnings.warn(
            f"{project}: the masks of its {option[1].decode()} are not used; put that of each photo a.jpg "
            f"at {top / 'masks' / 'a.jpg.png'}",
            stacklevel=2,
        )


def _files(model: Path, name: str, suffixes: Sequence[str] = (".bin", ".txt")) -> tuple[Path, ...]:
    """The model's existing files with this stem, in the order of `suffixes`."""
    found = list_folder(model)
    files = tuple(found[name + suffix] for suffix in suffixes if name + suffix in found)
    for path in files:
        require_file(path)
    return files


def _required(model: Path, name: str) -> Path:
    if not (files := _files(model, name)):
        raise InputError(f"{model}: has no {name}.bin or {name}.txt, so it is not a whole COLMAP model")
    return files[0]


def _viewmats(poses: Sequence[Sequence[float]]) -> NDArray[np.float64]:
    """World-to-camera matrices `(N, 4, 4)` from rows of qw qx qy qz tx ty tz. A zero quaternion gives NaN."""
    rows = np.array(poses, np.float64).reshape(-1, 7)
    viewmats = np.tile(np.eye(4), (len(rows), 1, 1))
    viewmats[:, :3, :3] = quats_to_rotmats(rows[:, :4])
    viewmats[:, :3, 3] = rows[:, 4:]
    return viewmats
