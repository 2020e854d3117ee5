"""Finding the photos' masks, by the names that capture tools give them."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from renderkit.io.captures.discovery import NAMED_AS_MASK
from renderkit.io.captures.file_warnings import warn_about_files
from renderkit.io.captures.finder import FileFinder, scaled_folders, strip_common_folders, strip_image_suffix
from renderkit.io.images.formats import IMAGE_SUFFIXES

_MASK_FOLDERS = ("masks", "mask", ".mask", "_mask")
# RealityScan's folder of photos, beside which it looks for that of masks.
_GEOMETRY_LAYERS = (".geometry", "_geometry")
# What follows a photo's name or stem in a mask's name. In a folder of masks, nothing need follow.
_MASK_TAGS = (".mask", "_mask")
DYNAMIC_MASK_PREFIX = "dynamic_mask_"


def find_masks(
    source: Path,
    photos: Mapping[str, Path],
    listed: Mapping[str, str],
    finder: FileFinder,
    roots: Sequence[Path],
) -> tuple[dict[str, Path], dict[str, Path]]:
    """Finds the masks and the dynamic masks, by photo name, and warns about missing and unused ones.

    `listed` has the mask paths that the pose file gives, which are relative to the first of the `roots`.
    """
    photo_folders = sorted({photo.parent for photo in photos.values()})
    parents = dict.fromkeys([*roots, *map(_layer_parent, photos.values())])
    scales = {
        parent: [found for name in _MASK_FOLDERS if (found := scaled_folders(parent, name))]
        for parent in parents
    }
    folders_in = {parent: [folder for found in scales[parent] for folder in found] for parent in parents}
    folders = [folder for root in roots for folder in folders_in[root]]
    if listed:
        masks = _find_listed_masks(source, listed, finder, roots[0], folders)
    else:
        masks = _find_masks_by_name(photos, finder, folders, folders_in)
    dynamic = {
        name: mask
        for name, photo in photos.items()
        if (mask := finder.find_file(photo.parent, f"{DYNAMIC_MASK_PREFIX}{photo.stem}.png"))
    }
    used = {*photos.values(), *masks.values(), *dynamic.values()}
    # Only the largest scale of each folder, as the others are copies.
    in_folders = (
        path for parent in parents for found in scales[parent] for path in _image_files(found[0].rglob("*"))
    )
    beside = (
        path
        for folder in dict.fromkeys([*roots, *photo_folders])
        for path in _image_files(finder.list_files(folder))
        if NAMED_AS_MASK.search(path.stem)
    )
    if unused := _unused_masks({*in_folders, *beside}, used):
        advice = "that of images/a.jpg is its mask_path" if listed else "name that of a.jpg masks/a.jpg.png"
        warn_about_files(
            source, f"{len(unused):,} mask(s) match no photo, and are not used ({advice})", unused
        )
    return masks, dynamic


def _layer_parent(photo: Path) -> Path:
    """The folder whose mask subfolders apply only to this photo and those beside it."""
    return photo.parent.parent if photo.parent.name.lower() in _GEOMETRY_LAYERS else photo.parent


def _image_files(paths: Iterable[Path]) -> Iterator[Path]:
    """The image files among the paths, without hidden ones such as the `._a.png` that macOS adds."""
    return (path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES and path.name[0] != ".")


def _unused_masks(masks: set[Path], used: Collection[Path]) -> list[str]:
    if not (masks := masks.difference(used)):
        return []
    resolved = {path.resolve() for path in used}
    return [str(mask) for mask in masks if mask.resolve() not in resolved]


def _find_listed_masks(
    source: Path, listed: Mapping[str, str], finder: FileFinder, root: Path, folders: Sequence[Path]
) -> dict[str, Path]:
    found = {mask: path for mask in listed.values() if (path := finder.find_file(root, mask))}
    found = found or finder.find_files([*folders, root], list(listed.values()))[1]
    if missing := [mask for mask in listed.values() if mask not in found]:
        warn_about_files(
            source, f"{len(missing):,} mask(s) are missing, so their photos count in full", missing
        )
    return {name: found[mask] for name, mask in listed.items() if mask in found}


def _find_masks_by_name(
    photos: Mapping[str, Path],
    finder: FileFinder,
    shared: Sequence[Path],
    folders_in: Mapping[Path, list[Path]],
) -> dict[str, Path]:
    """Looks in the capture's `shared` folders of masks, in those beside each photo, and among the photos."""
    photo_paths, masks = set(photos.values()), {}
    for (name, photo), short in zip(photos.items(), strip_common_folders(list(photos)), strict=True):
        inside = [
            relative for relative in dict.fromkeys([name, short]) if not relative.startswith(("/", "../"))
        ]
        locations = [(folder, relative, ("", *_MASK_TAGS)) for folder in shared for relative in inside]
        locations += [(folder, photo.name, ("", *_MASK_TAGS)) for folder in folders_in[_layer_parent(photo)]]
        candidates = (
            finder.find_file(folder, f"{base}{tag}.png")
            for folder, relative, tags in [*locations, (photo.parent, photo.name, _MASK_TAGS)]
            for tag in tags
            for base in (relative, strip_image_suffix(relative), relative + photo.suffix)
        )
        if mask := next((path for path in candidates if path and path not in photo_paths), None):
            masks[name] = mask
    return masks
