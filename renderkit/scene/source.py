"""Reads a path and overrides into a validated scene description. Nothing here imports torch."""

import os
import re
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from renderkit.errors import InputError, suggestion
from renderkit.io import tensors
from renderkit.io.captures.discovery import is_video_file
from renderkit.io.captures.formats import is_capture
from renderkit.io.document import Document, Keys, Node, parse_document, read_document
from renderkit.io.files import require_file
from renderkit.io.images.formats import IMAGE_SUFFIXES
from renderkit.io.splats.formats import referenced_files, resolve_sog_folder
from renderkit.primitives import TYPES, infer_file_type, spec_class
from renderkit.scene.schema import SceneSpec
from renderkit.scene.validate import validate, with_location

SCENE_FILE, MODEL_FILE = "scene.yaml", "model.safetensors"
SPLATS_FILE, CAMERAS_FILE = "splats.ply", "cameras.json"
YAML_SUFFIXES = (".yaml", ".yml")
# The name of the object in the scene that a bare file, such as a .ply, stands for.
FILE_OBJECT = "model"

_PATH_KEYS = re.compile(r"init|fit\.(target|mask)|objects\.[^.]*\.file")
_OBJECTS_KEY = re.compile(rb'objects"?\s*:')
_RADIUS_KEYS = ("radius", "radii")
_FIT_HINT = "; `renderkit fit` makes a run of this {}"

# Values by dotted name, each with its location for error messages.
Overrides = dict[str, Node]


class Provenance(NamedTuple):
    """Where a scene came from, as absolute paths, so that a render of it spares them. It is never saved."""

    fit_files: tuple[Path, ...] = ()
    """The images and captures that it is fitted to."""
    folder: Path | None = None
    """The folder that it was read from, which may be a run."""


@dataclass(frozen=True)
class SceneSource:
    """A validated scene description, with what is needed to resolve its paths and locate its errors."""

    spec: SceneSpec
    document: Document
    folder: Path
    """The folder that the scene's relative paths start from."""
    typed_paths: Mapping[str, str]
    """The paths among the overrides as they were typed, by the absolute paths that `spec` has for them."""
    arrays: Mapping[str, tensors.Arrays] = field(default_factory=dict)
    """By object name, the inline arrays that came as NumPy arrays or tensors, which `spec` leaves out."""

    def error(self, keys: Keys, message: str) -> InputError:
        """An error about the value at `keys`, with its location."""
        return InputError(with_location(self.document, keys, message))

    def path(self, relative: str) -> Path:
        """Resolves a path in the scene. Either slash works, so that one typed on Windows opens anywhere.

        A loose SOG's folder stands for its meta.json.
        """
        folder = Path() if relative in self.typed_paths else self.folder
        typed = expand_user(self.typed_paths.get(relative, relative))
        exact = folder / typed
        return resolve_sog_folder(exact if exact.exists() else folder / typed.replace("\\", "/"))

    def object_files(self) -> list[Path]:
        """The files that the scene's objects name, and those that these name in turn."""
        named = [self.path(spec.file) for spec in self.spec.objects.values() if spec.file]
        return [file for path in named for file in (path, *referenced_files(path))]

    def fit_files(self) -> tuple[Path, ...]:
        """The target and the mask, of those that the `fit` block names."""
        return tuple(self.path(file) for file in (self.spec.fit.target, self.spec.fit.mask) if file)

    def provenance(self) -> Provenance:
        return Provenance(tuple(path.absolute() for path in self.fit_files()), self.folder.absolute())

    def require_values(self) -> None:
        """Raises unless every object has arrays: inline, in a file or random."""
        for name, spec in self.spec.objects.items():
            if not (spec.has_values or spec.ARRAYS[0] in self.arrays.get(name, ())):
                raise self.error(("objects", name), f"needs `{spec.ARRAYS[0]}`, `file` or `random`")


def is_scene(path: Path) -> bool:
    """Whether the path is a folder, or has the suffix of a file that opens as a scene."""
    suffix = path.suffix.lower()
    if path.is_dir() or suffix in (*YAML_SUFFIXES, ".json", tensors.SUFFIX):
        return True
    return suffix not in IMAGE_SUFFIXES and suffix in _type_suffixes()  # which imports every type's schema


def is_cloud_file(path: Path) -> bool:
    """Whether the path is a point cloud, as opposed to a scene in a .txt file."""
    from renderkit.io.clouds import is_cloud

    return is_cloud(path) and not (path.is_file() and _is_scene_text(path))


def _type_suffixes() -> list[str]:
    return list(dict.fromkeys(suffix for name in TYPES for suffix in spec_class(name).SUFFIXES))


def read_source(path: Path, overrides: Overrides | None = None) -> SceneSource:
    """Reads a YAML file, a run folder, a model file or a file that one of the types reads."""
    if path.is_dir():
        path = path / SCENE_FILE if (path / SCENE_FILE).is_file() else resolve_sog_folder(path)
    if path.is_dir():
        hint = _FIT_HINT.format("capture") if is_capture(path) else ""
        raise InputError(f"{path}: is a folder with no {SCENE_FILE}, so it is not a finished run{hint}")
    if path.suffix.lower() == tensors.SUFFIX:
        return source_from_document(_model_document(path), path.parent, overrides)
    require_file(path)
    file_type = None if path.suffix.lower() in YAML_SUFFIXES else infer_file_type(path)
    if file_type and not _is_scene_text(path):
        scene: dict[str, Any] = {"objects": {FILE_OBJECT: {"type": file_type, "file": path.name}}}
        if spec_class(file_type).read_color(path).transparent:
            scene["image"] = {"background": "transparent"}
        return source_from_document(Document(Node.from_data(scene, str(path))), path.parent, overrides)
    if b"\0" in (head := _read_head(path)) and not head.startswith((b"\xff\xfe", b"\xfe\xff")):
        if (is_video := is_video_file(path)) or path.suffix.lower() in IMAGE_SUFFIXES:
            raise InputError(f"{path}: is not a scene{_FIT_HINT.format('video' if is_video else 'image')}")
        raise InputError(
            f"{path}: is not a scene; expected a YAML file, a run folder, a model, splats, a point cloud or "
            f"a volume from numpy.save ({', '.join([tensors.SUFFIX, *_type_suffixes()])})"
        )
    return source_from_document(read_document(path), path.parent, overrides)


def source_from_document(document: Document, folder: Path, overrides: Overrides | None = None) -> SceneSource:
    """Applies the overrides to a parsed document, and validates it.

    A path among the overrides starts from the working folder, not from the scene's `folder`.
    """
    overrides, typed_paths = overrides or {}, {}
    if isinstance(document.root.value, dict):
        for name, node in overrides.items():
            _check_override(document.root, name, node.location, overrides)
            resolved_node = node
            if is_path(name, node.value):
                resolved_node = Node(str(Path(expand_user(node.value)).absolute()), node.location)
                typed_paths[resolved_node.value] = node.value
            document.root = document.root.replace_at(name.split("."), resolved_node)
    spec = validate(document)
    for name, node in overrides.items():
        _warn_if_keyframed(document.root, name, node)
    return SceneSource(spec, document, folder, typed_paths)


def _warn_if_keyframed(root: Node, name: str, override: Node) -> None:
    """Warns of an override that is lost, as its block's first keyframe gives the same key."""
    keys = name.split(".")
    depth = 2 if keys[0] == "objects" else 1
    block, inner = keys[:depth], keys[depth : depth + 2]
    if not inner or override.value is None:
        return
    if isinstance(override.value, dict) and len(inner) == 1:
        given = [[*inner, key] for key in override.value]
    elif inner[0] in _RADIUS_KEYS:
        given = [[key] for key in _RADIUS_KEYS]
    else:
        given = [[key for key in inner if not key.isdecimal()]]
    for own in given:
        if len(root.locate(path := [*block, "keyframes", 0, *own])[1]) == len(path):
            warnings.warn(
                f"{override.location}: {name} is replaced by the first keyframe's; set "
                f"{'.'.join(map(str, path))}, or {'.'.join(block)}.keyframes=null",
                stacklevel=2,
            )


def _check_override(root: Node, name: str, where: str, overrides: Overrides) -> None:
    """Rejects an override of an unknown object or row, which the schema would report obscurely."""
    section, *keys = name.split(".")
    objects = root.value[section].value if section == "objects" and section in root.value else None
    if not isinstance(objects, dict) or len(keys) < 2:
        return
    if keys[0] not in objects:
        if f"objects.{keys[0]}.type" not in overrides:
            raise InputError(f"{where}: there is no object {keys[0]!r}{suggestion(keys[0], objects)}")
    elif len(keys) > 2 and keys[2].isdecimal():
        block = objects[keys[0]].value
        if not (isinstance(block, dict) and keys[1] in block and isinstance(block[keys[1]].value, list)):
            raise InputError(f"{where}: {name}: only a list that the scene spells out can be set by row")


def is_path(name: str, value: Any) -> bool:
    """Whether the value of the key with this dotted name is a path."""
    return isinstance(value, str) and _PATH_KEYS.fullmatch(name) is not None


def expand_user(path: str) -> str:
    """Expands `~` to the home folder. A path with an unknown or invalid user name is left as it is."""
    try:
        return os.path.expanduser(path)  # noqa: PTH111 - pathlib's raises on an unknown user
    except ValueError:
        return path


def _read_head(path: Path, length: int = 64) -> bytes:
    with path.open("rb") as file:
        return file.read(length)


def _is_scene_text(path: Path) -> bool:
    """Whether a .txt file holds a scene. It may also hold a point cloud."""
    return path.suffix.lower() == ".txt" and bool(
        _OBJECTS_KEY.search(_read_head(path, 2**16).replace(b"\0", b""))
    )


def _model_document(path: Path) -> Document:
    """The scene that a model file was saved from."""
    scene = tensors.read_tensors(path, "model", header_only=True)[1].get("scene")
    if not isinstance(scene, dict) or not isinstance(scene.get("objects"), dict):
        raise InputError(f"{path}: has no renderkit header; name it as the `file` of an object in a scene")
    for block in scene["objects"].values():
        if isinstance(block, dict):
            block["file"] = path.name
    return Document(Node.from_data(scene, str(path)))


def parse_overrides(assignments: Iterable[str]) -> Overrides:
    """Parses the command line's `KEY=VALUE`s; a value is YAML."""
    overrides = {}
    for assignment in assignments:
        name, equals, text = (part.strip() for part in assignment.partition("="))
        if not (name and equals):
            raise InputError(f"--set: expected KEY=VALUE, such as image.background=white, got {assignment!r}")
        if text.startswith(("#", "*")):  # a hex colour or a pattern, not a comment or an alias
            overrides[name] = Node(text, "--set")
            continue
        document = parse_document(text, f"--set {name}")
        if document.problems:
            raise InputError("\n".join(document.problems))
        overrides[name] = Node.from_data(document.root.to_data(), "--set")
    return overrides


def overrides_from_values(values: Mapping[str, Any] | None, where: str = "overrides") -> Overrides:
    """Overrides from Python values by dotted name. Errors cite `where` as their location."""
    return {name: Node.from_data(value, where) for name, value in (values or {}).items()}
