"""From the views that a file lists to the shots that can be used, for both formats."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from renderkit.errors import InputError
from renderkit.io.captures.finder import Finder, scales_of, shortened, stem
from renderkit.io.captures.lens import Lens
from renderkit.io.captures.model import Shot
from renderkit.io.clouds import Cloud


@dataclass(frozen=True, eq=False)
class Frame:
    name: str
    """The photo's tidy path, as listed."""
    viewmat: NDArray[np.float64]
    lens: Lens | Callable[[Path], Lens]
    """Or how to make it from the photo, if the file states no size."""
    mask: str | None = None
    split: str | None = None


def find_shots(
    source: Path, frames: Sequence[Frame], folders: Sequence[Path], roots: Sequence[Path]
) -> tuple[list[Shot], int, Path]:
    """The shots, how many photos are missing, and which folder has the others. Masks are under `roots`."""
    frames = _usable(source, frames)
    finder = Finder()
    folder, photos = finder.files(folders, [frame.name for frame in frames])
    if folder is None:
        raise InputError(
            f"{source}: found none of its {len(frames):,} photo(s), such as {frames[0].name:.200}; "
            f"looked in {', '.join(map(str, folders))}; put them in {roots[-1] / 'images'}"
        )
    missing = [frame.name for frame in frames if frame.name not in photos]
    if missing:
        _warn(source, f"{len(missing):,} of {len(frames):,} photos are missing, and are left out", missing)
    frames = [frame for frame in frames if frame.name in photos]
    if not frames:
        raise InputError(f"{source}: its photos' names differ only in letter case or suffix")
    masks = _masks(source, frames, finder, roots)
    shots: dict[str, Shot] = {}
    for frame in frames:
        photo = photos[frame.name]
        name = _shot_name(frame.name, photo)
        if name in shots:
            raise InputError(f"{source}: {shots[name].photo} and {photo} are both {name}; rename one")
        lens = frame.lens if isinstance(frame.lens, Lens) else frame.lens(photo)
        shots[name] = Shot(name, photo, masks.get(frame.name), frame.viewmat, lens, frame.split)
    return [shots[name] for name in sorted(shots)], len(missing), folder


def finite_points(cloud: Cloud) -> Cloud | None:
    finite = cloud.finite()
    if not finite.any():
        return None
    return cloud if finite.all() else cloud.select(finite)


def _warn(source: Path, problem: str, names: Sequence[str]) -> None:
    warnings.warn(f"{source}: {problem}; the first is {min(names)}", stacklevel=3)


def _usable(source: Path, frames: Sequence[Frame]) -> list[Frame]:
    """Those with a finite pose, and of several for one photo the first."""
    if not frames:
        raise InputError(f"{source}: lists no photos")
    kept: dict[str, Frame] = {}
    unposed, repeated = [], []
    for frame in frames:
        if not np.isfinite(frame.viewmat).all():
            unposed.append(frame.name)
        elif kept.setdefault(frame.name, frame) is not frame:
            repeated.append(frame.name)
    if not kept:
        raise InputError(f"{source}: every pose has a NaN or infinite value")
    if unposed:
        _warn(source, f"skipped {len(unposed):,} view(s) with a NaN or infinite pose", unposed)
    if repeated:
        _warn(source, f"skipped {len(repeated):,} view(s) of a photo that is already listed", repeated)
    return list(kept.values())


def _shot_name(listed: str, photo: Path) -> str:
    parts = [part for part in listed.split("/") if part not in ("", "..") and not part.endswith(":")]
    return "/".join(parts) + (photo.suffix if listed.endswith(photo.stem) and stem(listed) == listed else "")


def _masks(source: Path, frames: Sequence[Frame], finder: Finder, roots: Sequence[Path]) -> dict[str, Path]:
    """By the name of the frame."""
    folders = [folder for root in roots for folder in scales_of(root, "masks")]
    if stated := {frame.name: frame.mask for frame in frames if frame.mask}:
        found = {mask: path for mask in stated.values() if (path := finder.file(roots[0], mask))}
        found = found or finder.files(folders, list(stated.values()))[1]
        if lost := [mask for mask in stated.values() if mask not in found]:
            _warn(source, f"{len(lost):,} mask(s) are missing, so their photos count in full", lost)
        return {name: found[mask] for name, mask in stated.items() if mask in found}
    names = [frame.name for frame in frames]
    for folder in folders:
        masks = {}
        for name, short in zip(names, shortened(names), strict=True):
            spellings = (f"{base}.png" for whole in (name, short) for base in (whole, stem(whole)))
            inside = (spelling for spelling in spellings if not spelling.startswith(("/", "../")))
            if mask := next(filter(None, (finder.file(folder, spelling) for spelling in inside)), None):
                masks[name] = mask
        if masks:
            return masks
    return {}
