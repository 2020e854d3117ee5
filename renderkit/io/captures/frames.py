"""Resolving the frames that a pose file lists into posed images, for every capture format."""

import math
import posixpath
import re
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from renderkit.errors import InputError
from renderkit.io.captures.data import PosedImage
from renderkit.io.captures.file_warnings import warn_about_files
from renderkit.io.captures.finder import FileFinder, strip_image_suffix
from renderkit.io.captures.intrinsics import Intrinsics
from renderkit.io.captures.masks import find_masks
from renderkit.io.captures.priors import find_priors
from renderkit.io.clouds import Cloud

_EXTERNAL_PATH = re.compile(r"/|\.\./|[^/]*:/")
# Images that lie among the photos but are not photos, such as masks and depth maps.
_AUXILIARY_IMAGE = re.compile(r"^\.|mask|depth|normal|disp|\.alpha\.", re.IGNORECASE)
# instant-ngp's files beside a photo that replace its alpha or its camera.
_UNSUPPORTED_SIDECAR = re.compile(r"\.alpha\.\w+$|^rays_.*\.dat$", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class RawFrame:
    """One entry of a pose file, before its photo has been located."""

    name: str
    """The photo's path as listed, normalised."""
    viewmat: NDArray[np.float64]
    intrinsics: Intrinsics | Callable[[Path | None], Intrinsics]
    """The intrinsics, or a function that computes them from the photo's path, in case no size is listed."""
    mask_path: str | None = None
    split: str | None = None
    crop_radius: float | None = None
    priors: Mapping[str, str] = field(default_factory=dict)
    """The listed paths of its `depth` and `normal` maps."""
    depth_unit: float | None = None
    alpha_path: str | None = None
    """A listed map of its alpha, which is not read."""
    time: Any = None
    """As listed, and unchecked, since a fit ignores it."""

    @property
    def maps(self) -> dict[str, str]:
        """The listed paths of its `depth`, `normal`, `alpha` and `mask`, of those that it has."""
        others = {"alpha": self.alpha_path, "mask": self.mask_path}
        return {**self.priors, **{kind: path for kind, path in others.items() if path}}


@dataclass(frozen=True)
class FrameListing:
    """The frames of a capture's pose files."""

    source: Path
    """What messages name."""
    frames: Sequence[RawFrame]
    folders: Sequence[Path]
    """Where the photos may be."""
    files: tuple[Path, ...]
    """The pose files."""


def resolve_frames(
    source: Path, listed: Sequence[RawFrame], folders: Sequence[Path], roots: Sequence[Path]
) -> tuple[list[PosedImage], int, Path]:
    """Locates each frame's photo in `folders` and its masks under `roots`, and drops the unusable frames.

    Returns the posed images, the number of missing photos, and the folder in which the others were found.
    """
    frames = _filter_posed(source, listed)
    finder = FileFinder()
    folder, photos = finder.find_files(folders, [frame.name for frame in frames])
    if folder is None:
        raise InputError(
            f"{source}: found none of its {len(frames):,} photo(s), such as {frames[0].name:.200}; "
            f"looked in {', '.join(map(str, folders))}; put them in {roots[-1] / 'images'}"
        )
    if missing := [frame.name for frame in frames if frame.name not in photos]:
        problem = f"{len(missing):,} of {len(frames):,} photos are missing, and are left out"
        warn_about_files(source, problem, missing)
    frames = [frame for frame in frames if frame.name in photos]
    if not frames:
        raise InputError(f"{source}: its photos' names differ only in letter case or suffix")
    cameras = _valid_intrinsics(source, frames, photos)
    listed_masks = {frame.name: frame.mask_path for frame in frames if frame.mask_path}
    masks, dynamic_masks = find_masks(source, photos, listed_masks, finder, roots)
    priors = find_priors(source, photos, {frame.name: frame.priors for frame in frames}, finder, roots)
    used = {
        *masks.values(),
        *dynamic_masks.values(),
        *(path for own in priors.values() for path in own.values()),
        *(roots[0] / frame.alpha_path for frame in frames if frame.alpha_path),
    }
    _warn_unlisted_files(source, listed, photos, used, finder)
    posed_images = [
        PosedImage(
            name,
            photos[frame.name],
            masks.get(frame.name),
            frame.viewmat,
            cameras[frame.name],
            frame.split,
            dynamic_masks.get(frame.name),
            frame.crop_radius,
            priors=priors[frame.name],
            depth_unit=frame.depth_unit,
        )
        for name, frame in _assign_names(_by_relative_path(source, frames, photos))
        if frame.name in cameras
    ]
    return posed_images, len(missing), folder


def resolve_cameras(listing: FrameListing) -> tuple[list[PosedImage], dict[str, float | None]]:
    """Every usable frame, whether or not its photo is there, and each one's time by its name.

    A frame with no size and no photo takes the size of another's.
    """
    frames = _filter_posed(listing.source, listing.frames)
    found = FileFinder().find_files(listing.folders, [frame.name for frame in frames])[1]
    stand_in = next(iter(found.values()), None)
    cameras = _valid_intrinsics(
        listing.source, frames, {one.name: found.get(one.name, stand_in) for one in frames}
    )
    photos = {frame.name: found.get(frame.name, listing.folders[0] / frame.name) for frame in frames}
    named = _assign_names(
        _by_relative_path(listing.source, [one for one in frames if one.name in cameras], photos)
    )
    images = [
        PosedImage(name, photos[frame.name], None, frame.viewmat, cameras[frame.name], frame.split)
        for name, frame in named
    ]
    return images, {name: _parse_time(frame.time, f"{listing.source}: {name}") for name, frame in named}


def _parse_time(value: Any, where: str) -> float | None:
    """A frame's time in seconds. Any before 0 is 0, as the first keyframes hold until then."""
    if value is None:
        return None
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(time := float(value)):
            return max(time, 0.0)
    raise InputError(f"{where}: time must be a number of seconds, found {value!r:.40}")


def _by_relative_path(
    source: Path, frames: Sequence[RawFrame], photos: Mapping[str, Path]
) -> dict[str, RawFrame]:
    by_path: dict[str, RawFrame] = {}
    for frame in frames:
        path = _relative_path(frame.name, photos[frame.name])
        if (other := by_path.setdefault(path, frame)) is not frame:
            raise InputError(
                f"{source}: {photos[other.name]} and {photos[frame.name]} are both {path}; rename one"
            )
    return by_path


def filter_finite_points(cloud: Cloud, source: Path) -> Cloud | None:
    """The points with a finite position, if there are any. The others are counted in a warning."""
    finite = cloud.finite()
    if dropped := len(finite) - int(finite.sum()):
        warnings.warn(f"{source}: skipped {dropped:,} point(s) with a NaN or infinite position", stacklevel=2)
    if not finite.any():
        return None
    return cloud.select(finite) if dropped else cloud


def _filter_posed(source: Path, frames: Sequence[RawFrame]) -> list[RawFrame]:
    """The frames that have a finite pose, without any second one for the same photo."""
    if not frames:
        raise InputError(f"{source}: lists no photos")
    by_name: dict[str, RawFrame] = {}
    unposed, duplicates = [], []
    for frame in frames:
        if not np.isfinite(frame.viewmat).all():
            unposed.append(frame.name)
        elif by_name.setdefault(frame.name, frame) is not frame:
            duplicates.append(frame.name)
    if not by_name:
        raise InputError(f"{source}: every pose has a NaN or infinite value")
    if unposed:
        warn_about_files(source, f"skipped {len(unposed):,} view(s) with a NaN or infinite pose", unposed)
    if duplicates:
        warn_about_files(
            source, f"skipped {len(duplicates):,} view(s) of a photo that is already listed", duplicates
        )
    return list(by_name.values())


def _valid_intrinsics(
    source: Path, frames: Sequence[RawFrame], photos: Mapping[str, Path | None]
) -> dict[str, Intrinsics]:
    """The intrinsics of the frames by name, without the invalid ones, which get a warning."""
    cameras = {
        frame.name: frame.intrinsics
        if isinstance(frame.intrinsics, Intrinsics)
        else frame.intrinsics(photos[frame.name])
        for frame in frames
    }
    if problems := {
        name: problem for name, intrinsics in cameras.items() if (problem := intrinsics.validation_error())
    }:
        first = problems[min(problems)]
        if len(problems) == len(cameras):
            raise InputError(f"{source}: no view has a usable camera; in that of {min(problems)}, {first}")
        warn_about_files(
            source, f"skipped {len(problems):,} view(s) with an unusable camera ({first})", problems
        )
    return {name: intrinsics for name, intrinsics in cameras.items() if name not in problems}


def _warn_unlisted_files(
    source: Path,
    listed: Sequence[RawFrame],
    photos: Mapping[str, Path],
    used: Collection[Path],
    finder: FileFinder,
) -> None:
    """Warns about the files beside the photos that the capture does not use."""
    suffixes = {photo.suffix.lower() for photo in photos.values()}
    folders = {photo.parent for photo in photos.values()}
    others = {path for folder in folders for path in finder.list_files(folder)}.difference(
        photos.values(), used
    )
    skipped = {
        strip_image_suffix(posixpath.basename(frame.name)).lower()
        for frame in listed
        if frame.name not in photos
    }
    unposed = [
        str(path)
        for path in others
        if path.suffix.lower() in suffixes
        and path.stem.lower() not in skipped
        and not _AUXILIARY_IMAGE.search(path.name)
    ]
    if unposed:
        warn_about_files(source, f"has no pose for {len(unposed):,} photo(s), which are left out", unposed)
    if sidecars := [str(path) for path in others if _UNSUPPORTED_SIDECAR.search(path.name)]:
        warn_about_files(
            source, f"ignored {len(sidecars):,} separate file(s) of a photo's alpha or rays", sidecars
        )


def _relative_path(listed: str, photo: Path) -> str:
    """The listed path without its root, and with the photo's suffix if it had none."""
    parts = [part for part in listed.split("/") if part not in ("", "..") and not part.endswith(":")]
    return "/".join(parts) + (
        photo.suffix if listed.endswith(photo.stem) and strip_image_suffix(listed) == listed else ""
    )


def _assign_names(by_path: Mapping[str, RawFrame]) -> list[tuple[str, RawFrame]]:
    """The frames sorted by path, each with a unique name for a run to store.

    A path from outside the capture reveals its author's folders, so it keeps only as many trailing parts as
    make the names unique.
    """
    paths, depth = sorted(by_path), 1
    while True:
        names = [
            "/".join(path.split("/")[-depth:]) if _EXTERNAL_PATH.match(by_path[path].name) else path
            for path in paths
        ]
        if len(set(names)) == len(names):
            return [(name, by_path[path]) for name, path in zip(names, paths, strict=True)]
        depth += 1
