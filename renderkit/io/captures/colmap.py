"""Reading a COLMAP sparse model. Rigs and frames are not read, since images.bin has every pose in full."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from renderkit.errors import InputError, join_truncated
from renderkit.geometry.quaternions import quats_to_rotmats
from renderkit.io.captures import colmap_binary, colmap_text
from renderkit.io.captures.data import Capture
from renderkit.io.captures.discovery import candidate_roots, find_colmap_models, list_folder
from renderkit.io.captures.finder import normalize_path, scaled_folders
from renderkit.io.captures.frames import FrameListing, RawFrame, filter_finite_points, resolve_frames
from renderkit.io.clouds import Cloud, read_cloud
from renderkit.io.files import require_file

_IMAGE_READERS = {".bin": colmap_binary.read_images, ".txt": colmap_text.read_images}
_CAMERA_READERS = {".bin": colmap_binary.read_cameras, ".txt": colmap_text.read_cameras}
_POINT_READERS = {".bin": colmap_binary.read_points, ".txt": colmap_text.read_points, ".ply": read_cloud}
_MASK_OPTION = re.compile(rb"^((?:camera_)?mask_path) *= *\S", re.MULTILINE)


def read(given: Path) -> Capture:
    """Reads the model with the most images."""
    listing = list_frames(given)
    roots = candidate_roots(model := listing.source.parent)
    posed_images, missing, folder = resolve_frames(listing.source, listing.frames, listing.folders, roots)
    if not any(posed_image.masked for posed_image in posed_images):
        _warn_project_masks(model, roots[-1])
    points, points_files = read_points(model)
    # `given` may be the model itself, which lies within the capture.
    top = max((_photo_folders(model)[folder], given), key=roots.index) if given in roots else given
    return Capture(top, "colmap", posed_images, points, missing, (*listing.files, *points_files))


def list_frames(given: Path) -> FrameListing:
    """Lists the model with the most images. Others have their own coordinates, so they only get a warning."""
    models = find_colmap_models(given)
    images_files = [path for model in models for path in _model_files(model, "images")[:1]]
    images_by_file = {
        path: _IMAGE_READERS[path.suffix.lower()](path)
        for path in images_files or [_require_model_file(models[0], "images")]
    }
    images_file = max(images_by_file, key=lambda path: len(images_by_file[path]))
    model, images = images_file.parent, images_by_file.pop(images_file)
    if images_by_file:
        others = join_truncated(
            f"{path.parent} ({len(views):,} views)" for path, views in images_by_file.items()
        )
        warnings.warn(
            f"{given}: read the largest model, {model} ({len(images):,} views), and left out "
            f"{len(images_by_file):,} more: {others}; name a model's folder to read that one",
            stacklevel=2,
        )
    cameras_file = _require_model_file(model, "cameras")
    cameras = _CAMERA_READERS[cameras_file.suffix.lower()](cameras_file)
    frames = []
    viewmats = _poses_to_viewmats([pose for _, _, pose in images])
    for (name, camera_id, _), viewmat in zip(images, viewmats, strict=True):
        if camera_id not in cameras:
            raise InputError(f"{images_file}: {name} has camera {camera_id}, which {cameras_file.name} lacks")
        frames.append(RawFrame(normalize_path(name), viewmat, cameras[camera_id]))
    return FrameListing(images_file, frames, list(_photo_folders(model)), (cameras_file, images_file))


def _photo_folders(model: Path) -> dict[Path, Path]:
    """The folders that may hold a model's photos, each with the root that it lies in."""
    roots = candidate_roots(model)
    root_by_folder = {folder: root for root in roots for folder in scaled_folders(root, "images")}
    return root_by_folder | {root: root for root in roots}


def read_points(model: Path) -> tuple[Cloud | None, tuple[Path, ...]]:
    """The SfM points of the first points3D file that has any, and the files that were read."""
    files = _model_files(model, "points3d", tuple(_POINT_READERS))
    for count, path in enumerate(files, 1):
        if points := filter_finite_points(_POINT_READERS[path.suffix.lower()](path), path):
            return points, files[:count]
    return None, files


def _warn_project_masks(model: Path, top: Path) -> None:
    """Warns if project.ini names masks. COLMAP takes them from anywhere, and records that only there."""
    project = list_folder(model).get("project.ini")
    if project and project.is_file() and (option := _MASK_OPTION.search(project.read_bytes())):
        warnings.warn(
            f"{project}: the masks of its {option[1].decode()} are not used; put that of each photo a.jpg "
            f"at {top / 'masks' / 'a.jpg.png'}",
            stacklevel=2,
        )


def _model_files(model: Path, name: str, suffixes: Sequence[str] = (".bin", ".txt")) -> tuple[Path, ...]:
    """The model's existing files with this stem, in the order of `suffixes`."""
    found = list_folder(model)
    files = tuple(found[name + suffix] for suffix in suffixes if name + suffix in found)
    for path in files:
        require_file(path)
    return files


def _require_model_file(model: Path, name: str) -> Path:
    if not (files := _model_files(model, name)):
        raise InputError(f"{model}: has no {name}.bin or {name}.txt, so it is not a whole COLMAP model")
    return files[0]


def _poses_to_viewmats(poses: Sequence[Sequence[float]]) -> NDArray[np.float64]:
    """World-to-camera matrices `(N, 4, 4)` from rows of qw qx qy qz tx ty tz. A zero quaternion gives NaN."""
    rows = np.array(poses, np.float64).reshape(-1, 7)
    viewmats = np.tile(np.eye(4), (len(rows), 1, 1))
    viewmats[:, :3, :3] = quats_to_rotmats(rows[:, :4])
    viewmats[:, :3, 3] = rows[:, 4:]
    return viewmats
