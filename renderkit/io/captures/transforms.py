"""transforms.json, as instant-ngp, nerfstudio and the NeRF Blender scenes write it."""

import json
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from renderkit.errors import InputError
from renderkit.io.captures import colmap
from renderkit.io.captures.data import Capture
from renderkit.io.captures.discovery import SPLITS, find_transforms_files, list_folder, sparse_models
from renderkit.io.captures.finder import FileFinder, normalize_path, scaled_folders, strip_image_suffix
from renderkit.io.captures.frames import FrameListing, RawFrame, filter_finite_points, resolve_frames
from renderkit.io.captures.transforms_intrinsics import ORTHOPHOTO, parse_crop_radius, parse_intrinsics
from renderkit.io.captures.transforms_keys import warn_ignored_keys
from renderkit.io.clouds import Cloud, read_cloud
from renderkit.io.marks import has_mark
from renderkit.io.writing import RENDER_KIND
from renderkit.limits import MAX_TRANSFORMS_BYTES, MAX_TRANSFORMS_VALUES, check_json_values, check_views

OPENGL_TO_OPENCV = np.array([1.0, -1.0, -1.0])
_MAX_SCALE_MISMATCH = 0.02
_POSE_KEYS = ("transform_matrix", "transform_matrix_start")
# instant-ngp's names, and then nerfstudio's.
_PRIOR_KEYS = {
    "depth_path": "depth",
    "depth_file_path": "depth",
    "normal_path": "normal",
    "normal_file_path": "normal",
}
_DEPTH_UNIT_KEYS = ("integer_depth_scale", "depth_unit_scale_factor")


def read(given: Path) -> Capture:
    """Reads one transforms.json, or the split files of a folder together."""
    listing, documents = _list_documents(given)
    first, source = listing.files[0], listing.source
    folder = first.parent
    posed_images, missing, _ = resolve_frames(source, listing.frames, listing.folders, [folder])
    if any(image.intrinsics.model == "ortho" for image in posed_images):
        raise InputError(
            f"{source}: the camera model {ORTHOPHOTO} is not supported in a fit; render the photos for a "
            "perspective or fisheye camera"
        )
    warn_ignored_keys(source, documents)
    points, points_files = _read_points(first, documents[first])
    if not points_files and (ply := list_folder(folder).get("points3d.ply")):
        warnings.warn(  # 3DGS leaves random points under this name, which initialise worse than none
            f'{ply}: is not used; to start from it, add "ply_file_path": "{ply.name}" to {first.name}',
            stacklevel=2,
        )
    is_rendered = len(documents) == 1 and has_mark(first, RENDER_KIND)
    files, background = (*listing.files, *points_files), _parse_background(documents[first])
    return Capture(folder, "transforms", posed_images, points, missing, files, background, is_rendered)


def list_frames(given: Path) -> FrameListing:
    return _list_documents(given)[0]


def _list_documents(given: Path) -> tuple[FrameListing, dict[Path, dict[str, Any]]]:
    files: Mapping[Path, str | None] = find_transforms_files(given) if given.is_dir() else {given: None}
    if len(files) > 1 and not any(files.values()):
        raise InputError(f"{given}: has {', '.join(file.name for file in files)}; name the one to read")
    documents = {path: _load_json(path) for path in files}
    first = next(iter(files))
    folder = first.parent
    source = first if len(files) == 1 else folder
    frames = [frame for path, split in files.items() for frame in _parse_frames(path, documents[path], split)]
    check_views(len(frames), source)
    return FrameListing(source, frames, [folder, *scaled_folders(folder, "images")], tuple(files)), documents


def _parse_background(meta: dict[str, Any]) -> list[float] | None:
    """The `background_color` of a file that renderkit wrote. Another program's may mean something else."""
    color = meta.get("background_color")
    if not (
        str(meta.get("generator")).startswith("renderkit ") and isinstance(color, list) and len(color) == 3
    ):
        return None
    if not all(type(value) in (int, float) and 0 <= value <= 1 for value in color):
        return None
    return [float(value) for value in (color[:1] if len(set(color)) == 1 else color)]


def _load_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_TRANSFORMS_BYTES:
        raise InputError(f"{path}: a transforms.json is at most {MAX_TRANSFORMS_BYTES >> 20} MiB")
    check_json_values(text := path.read_bytes(), MAX_TRANSFORMS_VALUES, path)
    try:
        meta = json.loads(text)
    except json.JSONDecodeError as error:
        near = error.doc[error.pos : error.pos + 20]
        location = f"at {near!r}" if near else "at its end, so it may be truncated"
        problem = error.msg.removesuffix(" at")
        raise InputError(f"{path}:{error.lineno}:{error.colno}: is not JSON: {problem} {location}") from None
    except UnicodeError:
        raise InputError(f"{path}: is not UTF-8 text; save it as that") from None
    except (ValueError, RecursionError):
        raise InputError(f"{path}: is nested too deeply, or has a number of too many digits") from None
    if not (isinstance(meta, dict) and isinstance(meta.get("frames"), list)):
        raise InputError(
            f"{path}: is not a capture; sought a list `frames`, each with file_path and transform_matrix, "
            f"and found {_describe_json(meta)}"
        )
    check_views(len(meta["frames"]), path)
    return meta


def _describe_json(value: Any) -> str:
    return f"the keys {', '.join(value):.200}" if isinstance(value, dict) and value else f"{value!r:.60}"


def _parse_path(value: Any, where: str) -> str:
    if not (isinstance(value, str) and value.strip()):
        raise InputError(f"{where}: expected a file's name, found {value!r:.60}")
    return normalize_path(value)


def _parse_frames(path: Path, meta: dict[str, Any], split: str | None) -> list[RawFrame]:
    splits, unlisted = _parse_split_lists(path, meta)
    frames = []
    for index, frame in enumerate(meta["frames"]):
        where = f"{path}: frames[{index}]"
        pose_key = (
            next((key for key in _POSE_KEYS if key in frame), None) if isinstance(frame, dict) else None
        )
        if not (pose_key and "file_path" in frame):
            raise InputError(
                f"{where}: sought file_path and transform_matrix, and found {_describe_json(frame)}"
            )
        name = _parse_path(frame["file_path"], f"{where}.file_path")
        listed_mask = frame.get("mask_path") or meta.get("mask_path")
        mask = _parse_path(listed_mask, f"{where}.mask_path") if listed_mask else None
        viewmat = _parse_viewmat(frame[pose_key], f"{where}.{pose_key}")
        intrinsics = partial(parse_intrinsics, frame, meta, where)
        radius = parse_crop_radius(frame, meta, where)
        frames.append(
            RawFrame(
                name,
                viewmat,
                intrinsics,
                mask,
                split or splits.get(strip_image_suffix(name), unlisted),
                radius,
                _parse_priors(frame),
                _parse_depth_unit(frame, meta),
                normalize_path(str(alpha)) if (alpha := frame.get("alpha_file_path")) else None,
                frame.get("time"),
            )
        )
    return frames


def _parse_priors(frame: dict[str, Any]) -> dict[str, str]:
    """The listed paths of a frame's depth and normal maps. A value that is no path counts as missing."""
    return {kind: normalize_path(str(frame[key])) for key, kind in _PRIOR_KEYS.items() if frame.get(key)}


def _parse_depth_unit(frame: dict[str, Any], meta: dict[str, Any]) -> float | None:
    """The stated unit of depth, if that is a positive number. Without one, it is measured."""
    units = (frame.get(key, meta.get(key, 0)) for key in _DEPTH_UNIT_KEYS)
    return next((float(unit) for unit in units if type(unit) in (int, float) and 1e-30 < unit < 1e30), None)


def _parse_split_lists(path: Path, meta: dict[str, Any]) -> tuple[dict[str, str], str | None]:
    """The split of each photo in nerfstudio's `*_filenames` lists, and the split of the unlisted ones."""
    splits: dict[str, str] = {}
    for split in SPLITS:
        names = meta.get(key := f"{split}_filenames") or []
        if not isinstance(names, list):
            raise InputError(f"{path}: {key}: expected a list of names, found {names!r:.60}")
        for name in names:
            splits.setdefault(strip_image_suffix(_parse_path(name, f"{path}: {key}")), split)
    if not splits:
        return splits, None
    return splits, "val" if "train" in splits.values() else "train"


def _parse_affine(value: Any, where: str) -> NDArray[np.float64]:
    """The top `(3, 4)` of a 3x4 or 4x4 matrix in JSON. A null becomes NaN."""
    try:
        matrix = np.array(value, np.float64)
    except (TypeError, ValueError, OverflowError):
        matrix = np.empty(0)
    if matrix.shape not in ((3, 4), (4, 4)):
        raise InputError(f"{where}: expected 3 or 4 rows of 4 numbers, found {value!r:.80}")
    if np.isfinite(matrix).all() and (np.abs(matrix[3:, :3]) > 1e-4).any():
        raise InputError(f"{where}: the last row must be 0 0 0 1; if it holds the position, transpose it")
    return matrix[:3]


def _parse_viewmat(value: Any, where: str) -> NDArray[np.float64]:
    """The rigid OpenCV world-to-camera matrix, from an OpenGL camera-to-world one (-z forward, y up).

    A uniform scale is removed by polar decomposition. A pose that is not finite gives all NaN.
    """
    c2w = _parse_affine(value, where)
    if not np.isfinite(c2w).all():
        return np.full((4, 4), np.nan)
    u, scales, vt = np.linalg.svd(c2w[:, :3] * OPENGL_TO_OPENCV)
    if not scales[2] > scales[0] * (1 - _MAX_SCALE_MISMATCH):
        raise InputError(f"{where}: is not a rotation and a position; it stretches the axes unequally")
    viewmat = np.eye(4)
    viewmat[:3, :3] = (u @ vt).T
    if np.linalg.det(viewmat) < 0:
        raise InputError(f"{where}: is a mirror image, not a rotation; one of its axes has the wrong sign")
    with np.errstate(all="ignore"):
        viewmat[:3, 3] = -viewmat[:3, :3] @ c2w[:, 3]
    return viewmat


def _read_points(path: Path, meta: dict[str, Any]) -> tuple[Cloud | None, tuple[Path, ...]]:
    """The SfM points in the frames' coordinates, and the files that were read.

    nerfstudio's PLY is in those coordinates already. COLMAP's points need `applied_transform`.
    """
    if meta.get("ply_file_path"):
        name = _parse_path(meta["ply_file_path"], f"{path}: ply_file_path")
        ply = FileFinder().find_files([path.parent], [name])[1].get(name)
        if ply:
            return filter_finite_points(read_cloud(ply), ply), (ply,)
        warnings.warn(f"{path}: its ply_file_path, {name}, is missing", stacklevel=2)
    model = path.parent / "colmap" / "sparse" / "0"
    if meta.get("applied_transform") is None or model not in sparse_models(path.parent / "colmap"):
        return None, ()
    applied = _parse_affine(meta["applied_transform"], f"{path}: applied_transform")
    points, files = colmap.read_points(model)
    if points is None:
        return None, files
    with np.errstate(all="ignore"):
        positions = points.positions @ applied[:, :3].T + applied[:, 3]
    return filter_finite_points(replace(points, positions=positions, normals=None), path), files
