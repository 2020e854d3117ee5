"""Finding and decoding the photos' depth and normal maps, as sensors and monocular estimators write them."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from renderkit.errors import InputError
from renderkit.io.captures.file_warnings import warn_about_files
from renderkit.io.captures.finder import FileFinder, scaled_folders, strip_common_folders, strip_image_suffix
from renderkit.io.images.formats import IMAGE_SUFFIXES
from renderkit.io.images.reader import open_8_bit, read_high_bit_depth
from renderkit.io.npy import open_npy
from renderkit.limits import check_image_size

KINDS = ("depth", "normal")

# The most exact first, as an estimator may write a preview beside each array. The finder takes another image
# suffix for either of the last two.
_SUFFIXES = (".npy", ".exr", ".png")
_UINT16_MAX = 65_535
# Renderers give the background a depth such as 1e10, or the largest half float.
_MAX_DEPTH, _HALF_MAX = 1e9, 65_504
# The lengths of a vector that counts as a normal. Black, white and mid grey are outside them.
_NORMAL_LENGTHS = 0.7, 1.3


def find_priors(
    source: Path,
    photos: Mapping[str, Path],
    listed: Mapping[str, Mapping[str, str]],
    finder: FileFinder,
    roots: Sequence[Path],
) -> dict[str, dict[str, Path]]:
    """Each photo's maps by kind: the `listed` paths, or else those with its name in depths/ or normals/."""
    priors: dict[str, dict[str, Path]] = {name: {} for name in photos}
    for kind in KINDS:
        folders = [
            folder
            for root in roots
            for name in (f"{kind}s", kind)
            for folder in scaled_folders(root, name)
            if folder.is_dir()
        ]
        if paths := {name: own[kind] for name, own in listed.items() if kind in own}:
            files = finder.find_files([roots[0], *folders], list(paths.values()))[1]
            found = {name: files[path] for name, path in paths.items() if path in files}
            if missing := [path for path in paths.values() if path not in files]:
                warn_about_files(source, f"{len(missing):,} {kind} map(s) are missing", missing)
        else:
            found = _find_by_name(kind, photos, finder, folders)
            if folders and (unused := _unused_maps(folders[0], found)):
                advice = f"name that of a.jpg {kind}s/a.png, .exr or .npy"
                problem = f"{len(unused):,} {kind} map(s) match no photo or have another format"
                warn_about_files(source, f"{problem}, and are not used ({advice})", unused)
        for name, path in found.items():
            priors[name][kind] = path
    return priors


def _find_by_name(
    kind: str, photos: Mapping[str, Path], finder: FileFinder, folders: Sequence[Path]
) -> dict[str, Path]:
    found, photo_paths = {}, set(photos.values())
    for name, short in zip(photos, strip_common_folders(list(photos)), strict=True):
        candidates = (
            finder.find_file(folder, f"{base}{tag}{suffix}")
            for folder in folders
            for relative in dict.fromkeys([name, short])
            if not relative.startswith(("/", "../"))
            for suffix in _SUFFIXES
            for base in (strip_image_suffix(relative), relative)
            for tag in ("", f"_{kind}", f".{kind}", f"_{kind}s")
        )
        if path := next((path for path in candidates if path and path not in photo_paths), None):
            found[name] = path
    return found


def _unused_maps(folder: Path, found: Mapping[str, Path]) -> list[str]:
    """The folder's maps that are neither used nor another form of one that is."""
    used = {path.stem for path in found.values()}
    return [
        str(path)
        for path in folder.rglob("*")
        if path.suffix.lower() in (*IMAGE_SUFFIXES, ".npy", ".npz", ".pfm")
        and path.name[0] != "."
        and path.stem not in used
    ]


def read_depth_map(path: Path) -> NDArray[np.float32]:
    """`(H, W)`: the values as they are stored, with 0 for those that are unknown."""
    values, peak = _read_values(path, "a depth map")
    if (values != values[..., :1]).any(where=np.isfinite(values)):
        raise InputError(f"{path}: has colours, as a preview does; a depth map has one value for each pixel")
    depth = values[..., 0]
    is_known = (depth > 0) & (depth < _MAX_DEPTH) & (depth != (_UINT16_MAX if peak else _HALF_MAX))
    return np.where(is_known, depth, np.float32(0))


def read_normal_map(path: Path) -> NDArray[np.float32]:
    """`(H, W, 3)`: unit vectors in the file's own axes, and 0 for those that are unknown."""
    values, peak = _read_values(path, "a normal map")
    if values.shape[2] != 3:
        raise InputError(f"{path}: has one value for each pixel, and a normal map has three")
    values = np.nan_to_num(values, nan=0, posinf=0, neginf=0).clip(-_MAX_DEPTH, _MAX_DEPTH)
    # Whole numbers hold (n + 1) / 2, and so do floats that are never negative, unless they are unit vectors.
    decoded = 2 * values / np.float32(peak or 1) - 1
    if peak or (values.min() >= 0 and _length_error(decoded) < _length_error(values)):
        values = decoded
    lengths = np.linalg.norm(values, axis=2, keepdims=True)
    is_known = (_NORMAL_LENGTHS[0] < lengths) & (lengths < _NORMAL_LENGTHS[1])
    return np.where(is_known, values / lengths.clip(min=_NORMAL_LENGTHS[0]), np.float32(0))


def _length_error(vectors: NDArray[np.float32]) -> float:
    return float(np.abs(np.linalg.norm(vectors, axis=2) - 1).clip(max=0.1).mean())


def _read_values(path: Path, what: str) -> tuple[NDArray[np.float32], int | None]:
    """A map's values `(H, W, 1 or 3)` with no colour management, and their peak if they are whole numbers."""
    if path.suffix.lower() == ".npy":
        stored = np.squeeze(open_npy(path, what))
        if stored.ndim == 3 and stored.shape[0] == 3 != stored.shape[2]:
            stored = np.moveaxis(stored, 0, 2)
        if not (stored.ndim == 2 or (stored.ndim == 3 and stored.shape[2] == 3)):
            raise InputError(f"{path}: has shape {stored.shape}; expected (H, W), (H, W, 3) or (3, H, W)")
        check_image_size(stored.shape[1], stored.shape[0], path)
        with np.errstate(over="ignore"):
            values = np.array(np.atleast_3d(stored), np.float32, order="C")
        return (
            values,
            None if stored.dtype.kind == "f" else 255 if stored.dtype.itemsize == 1 else _UINT16_MAX,
        )
    with open_8_bit(path) as image:
        if image:
            return np.asarray(image.convert("RGBA"), np.float32)[..., :3], 255
    decoded = read_high_bit_depth(path, name=path.parent)[0].as_stored
    return (decoded.color, None) if decoded.is_float else (np.rint(decoded.color * _UINT16_MAX), _UINT16_MAX)
