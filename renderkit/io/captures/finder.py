"""Finding the files that a capture lists, which have often been moved, converted or renamed since."""

import os
import posixpath
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from renderkit.io.captures.discovery import list_folder
from renderkit.io.images.formats import HEIF_SUFFIXES, IMAGE_SUFFIXES


def normalize_path(name: str) -> str:
    """A listed path as a normalised POSIX path, whichever system wrote it."""
    return posixpath.normpath(name.strip().replace("\\", "/"))


def strip_image_suffix(name: str) -> str:
    """The name without its suffix, if that is an image format's."""
    return name.rpartition(".")[0] if name.lower().endswith(IMAGE_SUFFIXES) else name


def strip_common_folders(names: Sequence[str]) -> list[str]:
    """The paths without the leading folders that all of them share."""
    parts = [name.split("/") for name in names]
    shared = len(os.path.commonprefix([path[:-1] for path in parts]))  # noqa: RUF071, as these are lists
    return ["/".join(path[shared:]) for path in parts]


def scaled_folders(root: Path, name: str) -> list[Path]:
    """The existing ones of a folder and its downscaled copies, such as `images_2`, largest first."""
    found = list_folder(root)
    return [found[name + suffix] for suffix in ("", "_2", "_4", "_8") if name + suffix in found]


def _casefold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


class _Listing:
    """One folder's entries, indexed by case-folded name and by stem."""

    def __init__(self, folder: Path) -> None:
        self.names: set[str] = set()
        self.by_case: dict[str, list[str]] = defaultdict(list)
        self.by_stem: dict[str, list[str]] = defaultdict(list)
        try:
            found = list(os.scandir(folder))
        except (FileNotFoundError, NotADirectoryError):
            found = []
        self.files = {entry.name for entry in found if entry.is_file()}
        for entry in found:
            self.names.add(entry.name)
            self.by_case[_casefold(entry.name)].append(entry.name)
            if entry.name in self.files and strip_image_suffix(entry.name) != entry.name:
                self.by_stem[_casefold(strip_image_suffix(entry.name))].append(entry.name)

    def match_folder(self, name: str) -> str | None:
        return _unique(
            [name] if name == ".." or name in self.names else self.by_case.get(_casefold(name), [])
        )

    def match_file(self, name: str) -> str | None:
        same_name = [name] if name in self.files else self.by_case.get(_casefold(name), [])
        same_stem = self.by_stem.get(_casefold(strip_image_suffix(name)), [])
        # A HEIC often lies beside the copy of it that the poses were made from.
        copies = [other for other in same_stem if not other.lower().endswith(HEIF_SUFFIXES)]
        return _unique([other for other in same_name if other in self.files] or copies or same_stem)


def _unique(names: list[str]) -> str | None:
    return names[0] if len(names) == 1 else None


class FileFinder:
    """A file lookup that tolerates a changed letter case or suffix, and caches each folder's listing."""

    def __init__(self) -> None:
        self._listings: dict[Path, _Listing] = {}

    def _listing(self, folder: Path) -> _Listing:
        if folder not in self._listings:
            self._listings[folder] = _Listing(folder)
        return self._listings[folder]

    def list_files(self, folder: Path) -> list[Path]:
        """The files in a folder."""
        return [folder / name for name in self._listing(folder).files]

    def find_file(self, folder: Path, name: str) -> Path | None:
        """The file at that normalised path, or else the only one that differs in letter case or suffix."""
        *parents, last = name.split("/")
        for parent in parents:
            found = self._listing(folder).match_folder(parent) if parent else "/"
            if found is None:
                return None
            folder /= found
        found = self._listing(folder).match_file(last)
        return folder / found if found else None

    def find_files(
        self, folders: Iterable[Path], names: Sequence[str]
    ) -> tuple[Path | None, dict[str, Path]]:
        """The first folder that has any of the names, and its files by name.

        The full paths are tried in every folder first, and then the paths without their common folders.
        """
        names, folders = list(dict.fromkeys(names)), list(folders)
        for variants in (names, strip_common_folders(names)):
            for folder in folders:
                found = {
                    name: path
                    for name, short in zip(names, variants, strict=True)
                    if (path := self.find_file(folder, short))
                }
                if found:
                    match_counts = Counter(
                        found.values()
                    )  # a lost a.png must not take the a.jpg of another view
                    return folder, {
                        name: path
                        for name, path in found.items()
                        if match_counts[path] == 1 or path.name == posixpath.basename(name)
                    }
        return None, {}
