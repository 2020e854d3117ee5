"""Finding the photos' masks, by the names that capture tools give them."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from renderkit.io import PICTURE_SUFFIXES
from renderkit.io.captures.finder import Finder, scales_of, shortened, stem
from renderkit.io.captures.notices import warn_of_files

_FOLDERS = ("masks", "mask", ".mask", "_mask")
# RealityScan's folder of photos, beside which it looks for that of masks.
_GEOMETRY_LAYERS = (".geometry", "_geometry")
# What follows a photo's name or stem in a mask's name. In a folder of masks, nothing need follow.
_MARKS = (".mask", "_mask")
_DYNAMIC = "dynamic_mask_"
_NAMED_AS_MASK = re.compile(r"(^|[._-])masks?([._-]|$)", re.IGNORECASE)


def find_masks(
    source: Path, photos: Mapping[str, Path], stated: Mapping[str, str], finder: Finder, roots: Sequence[Path]
) -> tuple[dict[str, Path], dict[str, Path]]:
    """Finds the masks and the dynamic masks, by photo name, and warns about missing and unused ones.

    `listed` has the mask paths that the pose file gives, which are relative to the first of the `roots`.
    """
    photo_folders = sorted({photo.parent for photo in photos.values()})
    places = dict.fromkeys([*roots, *map(_layers_of, photos.values())])
    scales = {place: [found for name in _FOLDERS if (found := scales_of(place, name))] for place in places}
    folders_in = {place: [folder for found in scales[place] for folder in found] for place in places}
    folders = [folder for root in roots for folder in folders_in[root]]
    if stated:
        masks = _stated_masks(source, stated, finder, roots[0], folders)
    else:
        masks = _masks_by_name(photos, finder, folders, folders_in)
    dynamic = {
        name: mask
        for name, photo in photos.items()
        if (mask := finder.file(photo.parent, f"{_DYNAMIC}{photo.stem}.png"))
    }
    used = {*photos.values(), *masks.values(), *dynamic.values()}
    # Only the largest scale of each folder, as the others are copies.
    in_folders = (
        path for place in places for found in scales[place] for path in _pictures(found[0].rglob("*"))
    )
    beside = (
        path
        for folder in dict.fromkeys([*roots, *photo_folders])
        for path in _pictures(finder.listed(folder))
        if _NAMED_AS_MASK.search(path.stem)
    )
    if unused := _unused({*in_folders, *beside}, used):
        advice = "that of images/a.jpg is its mask_path" if stated else "name that of a.jpg masks/a.jpg.png"
        warn_of_files(source, f"{len(unused):,} mask(s) match no photo, and are not used ({advice})", unused)
    return masks, dynamic


def _layers_of(photo: Path) -> Path:
    """The folder whose mask subfolders apply only to this photo and those beside it."""
    return photo.parent.parent if photo.parent.name.lower() in _GEOMETRY_LAYERS else photo.parent


def _pictures(paths: Iterable[Path]) -> Iterator[Path]:
    """The image files among the paths, without hidden ones such as the `._a.png` that macOS adds."""
    return (path for path in paths if path.suffix.lower() in PICTURE_SUFFIXES and path.name[0] != ".")


def _unused(masks: set[Path], used: Collection[Path]) -> list[str]:
    if not (masks := masks.difference(used)):
        return []
    resolved = {path.resolve() for path in used}
    return [str(mask) for mask in masks if mask.resolve() not in resolved]


def _stated_masks(
    source: Path, stated: Mapping[str, str], finder: Finder, root: Path, folders: Sequence[Path]
) -> dict[str, Path]:
    found = {mask: path for mask in stated.values() if (path := finder.file(root, mask))}
    found = found or finder.files([*folders, root], list(stated.values()))[1]
    if lost := [mask for mask in stated.values() if mask not in found]:
        warn_of_files(source, f"{len(lost):,} mask(s) are missing, so their photos count in full", lost)
    return {name: found[mask] for name, mask in stated.items() if mask in found}


def _masks_by_name(
    photos: Mapping[str, Path], finder: Finder, shared: Sequence[Path], folders_in: Mapping[Path, list[Path]]
) -> dict[str, Path]:
    """Looks in the capture's `shared` folders of masks, in those beside each photo, and among the photos."""
    taken, masks = set(photos.values()), {}
    for (name, photo), short in zip(photos.items(), shortened(list(photos)), strict=True):
        inside = [whole for whole in dict.fromkeys([name, short]) if not whole.startswith(("/", "../"))]
        places = [(folder, whole, ("", *_MARKS)) for folder in shared for whole in inside]
        places += [(folder, photo.name, ("", *_MARKS)) for folder in folders_in[_layers_of(photo)]]
        candidates = (
            finder.file(folder, f"{base}{mark}.png")
            for folder, whole, marks in [*places, (photo.parent, photo.name, _MARKS)]
            for mark in marks
            for base in (whole, stem(whole), whole + photo.suffix)
        )
        if mask := next((path for path in candidates if path and path not in taken), None):
            masks[name] = mask
    return masks
