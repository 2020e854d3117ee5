"""Which scenes `renderkit test` finds, and where their golden images lie: in folders that mirror theirs."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from renderkit.errors import InputError
from renderkit.io.writing import same_file
from renderkit.scene.source import MODEL_FILE, SCENE_FILE, YAML_SUFFIXES

_FRAME_STEM = re.compile(r"(.*)@[0-9][0-9.e+-]*s", re.DOTALL)


@dataclass(frozen=True)
class Suite:
    """The scenes that one `renderkit test` runs."""

    scenes: dict[Path, Path]
    """The scene files, by the paths of their golden images within the golden folder."""
    folders: list[Path]
    """The folders within the golden folder that mirror whole folders of scenes."""


def find_suite(arguments: Sequence[Path], golden: Path) -> Suite:
    """Finds the scenes in some files and folders, and names their golden images.

    Raises:
        InputError: if one is missing or holds no scenes, or if two scenes would share a golden image.
    """
    found = [_find_scenes(argument) for argument in arguments]
    roots = [root for root, _ in found]
    prefixes = [_find_mirror_prefix(root, [name for name, _ in scenes], golden) for root, scenes in found]
    owners: dict[Path, set[Path]] = {}
    for (root, scenes), prefix in zip(found, prefixes, strict=True):
        for name, _ in scenes:
            owners.setdefault(prefix / name, set()).add(root)
    if clashing := {root for shared in owners.values() if len(shared) > 1 for root in shared}:
        common = os.path.commonpath(clashing)
        prefixes = [
            root.relative_to(common) if root in clashing else prefix
            for root, prefix in zip(roots, prefixes, strict=True)
        ]
    by_name: dict[Path, Path] = {}
    uses = Counter(name.name for _, scenes in found for name, _ in scenes)
    for (_, scenes), prefix in zip(found, prefixes, strict=True):
        for name, scene in scenes:
            # A scene that was first tested by itself has its golden image at the top.
            alone = not prefix.parts and uses[name.name] == 1 and not (golden / name).exists()
            name = Path(name.name) if alone and (golden / name.name).is_file() else prefix / name
            if by_name.setdefault(name, scene).resolve() != scene.resolve():
                raise InputError(
                    f"{by_name[name]} and {scene} would share the golden image {name}; rename one"
                )
    for name, scene in by_name.items():
        if (still := _still_path(name)) in by_name:
            raise InputError(f"{scene}: is named like a frame of {by_name[still]}; rename it")
    whole = [argument.is_dir() and not _is_run(argument / SCENE_FILE) for argument in arguments]
    return Suite(by_name, [prefix for prefix, is_whole in zip(prefixes, whole, strict=True) if is_whole])


def find_orphans(suite: Suite, golden: Path, used: Iterable[Path]) -> list[Path]:
    """The PNGs that are not `used`, among those of the suite's folders and of its scenes' paths."""
    candidates = {file for folder in suite.folders for file in _visible_files(golden / folder, (".png",))}
    candidates.update(file for name in suite.scenes for file in frame_paths(golden / name))
    used = {_absolute(path) for path in used}
    return sorted(path for path in candidates if _absolute(path) not in used)


def frame_path(still: Path, time: float) -> Path:
    """The path of the frame at a time, such as `NAME@2.5s.png` for the still `NAME.png`."""
    return still.with_name(f"{still.stem}@{time:.10g}s.png")


def frame_paths(still: Path, tag: str = "") -> list[Path]:
    """The files that are named by `frame_path` for any time, with `tag` before the suffix."""
    start, end = f"{still.stem}@", f"{tag}.png"
    names = os.listdir(still.parent) if still.parent.is_dir() else []  # noqa: PTH208
    matches = (_FRAME_STEM.fullmatch(name.removesuffix(end)) for name in names if name.startswith(start))
    return [still.with_name(match[0] + end) for match in matches if match and match[1] == still.stem]


def _still_path(frame: Path) -> Path | None:
    """The inverse of `frame_path`; None if the name is not a frame's."""
    match = _FRAME_STEM.fullmatch(frame.stem)
    return match and frame.with_name(f"{match[1]}.png")


def _find_scenes(argument: Path) -> tuple[Path, list[tuple[Path, Path]]]:
    """Finds a file's or folder's scenes. Returns an absolute root, and `(PNG within it, scene)` pairs."""
    if not argument.exists():
        raise InputError(f"{argument}: no such file or folder")
    files = _visible_files(argument, YAML_SUFFIXES) if argument.is_dir() else [argument]
    if not files:
        raise InputError(f"{argument}: holds no scenes, which are {' or '.join(YAML_SUFFIXES)} files")
    folder = _absolute(argument if argument.is_dir() else argument.parent)
    images = [
        Path(f"{_absolute(file).parent}.png") if _is_run(file) else _absolute(file).with_suffix(".png")
        for file in files
    ]
    root = Path(os.path.commonpath([folder, *images]))  # a run's image lies beside its folder
    names = [image.relative_to(root if image.parent == root else folder) for image in images]
    return root, list(zip(names, files, strict=True))


def _find_mirror_prefix(root: Path, names: list[Path], golden: Path) -> Path:
    """The longest end of `root` that is a folder in `golden`, so that part of a suite can be run alone."""
    for start in range(1, len(root.parts)):
        end = Path(*root.parts[start:])
        if same_file(golden / end, root):  # the scenes lie within the golden folder
            if any((root / name).exists() for name in names):
                return end
        elif (golden / end).is_dir() and not (root / end).is_dir():
            return end
    return Path()


def _is_run(file: Path) -> bool:
    return file.name == SCENE_FILE and file.with_name(MODEL_FILE).exists()


def _absolute(path: Path) -> Path:
    """The normalised absolute path. Links are not followed, so that they keep their names."""
    return Path(os.path.normpath(path.absolute()))


def _visible_files(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    files = (file for file in sorted(folder.rglob("*")) if file.suffix.lower() in suffixes)
    return [file for file in files if not any(part[0] == "." for part in file.relative_to(folder).parts)]
