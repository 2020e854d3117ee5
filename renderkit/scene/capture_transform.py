"""The transform from a scene's coordinates to its capture's: which files state it, and how it is stored."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pydantic import FiniteFloat, TypeAdapter

from renderkit.errors import InputError
from renderkit.geometry.sim3 import Similarity
from renderkit.io.clouds import CLOUD_SUFFIXES
from renderkit.io.splats import is_splat_path
from renderkit.io.tensors import read_tensors
from renderkit.primitives.fields import ObjectSpec
from renderkit.primitives.schema3d import Object3DSpec
from renderkit.scene.module import Scene, get_to_capture
from renderkit.scene.source import CAMERAS_FILE, MODEL_FILE, SPLATS_FILE, SceneSource

_KEY = "scene_to_capture"
# Of a longer cameras.json, only the keys before its list of cameras are parsed.
_MAX_PARSED_BYTES = 1 << 18


def to_capture_header(scene: Scene) -> dict[str, Any]:
    """The key of a model file's header that holds the transform. A matrix would round its quaternion."""
    to_capture = get_to_capture(scene)
    return {_KEY: asdict(to_capture)} if to_capture else {}


def read_to_capture(source: SceneSource, specs: Mapping[str, ObjectSpec]) -> Similarity | None:
    """The transform of the first object whose file has one. `specs` include the files' settings."""
    for name, spec in specs.items():
        if not (isinstance(spec, Object3DSpec) and spec.file):
            continue
        path = source.path(spec.file)
        if not spec.can_open(path):
            if to_capture := _from_model(path):
                return to_capture
        elif (is_splat_path(path) or path.suffix.lower() in CLOUD_SUFFIXES) and not (
            source.spec.objects[name].model_fields_set & {"up", "transform"}
        ):
            return replace(Similarity.upright(spec.up).inverse(), translation=_splats_origin(path))
    return None


def _from_model(path: Path) -> Similarity | None:
    """The transform in a model's header, or else in the cameras.json of its run."""
    header = read_tensors(path, "model", header_only=True)[1]
    if _KEY in header:
        with suppress(ValueError, TypeError, KeyError):
            stored = header[_KEY]
            (scale,), quat = _finite_floats([stored["scale"]], 1), _finite_floats(stored["quat"], 4)
            if scale > 0 and math.isclose(math.hypot(*quat), 1, rel_tol=1e-4):
                return Similarity(scale, quat, _finite_floats(stored["translation"], 3))
        raise InputError(f"{path}: its header is damaged")
    if path.name == MODEL_FILE:
        with suppress(ValueError):
            return Similarity.from_matrix(_read_cameras_key(path.parent, _KEY))
    return None


def _splats_origin(path: Path) -> tuple[float, ...]:
    """The point of the capture that a file's positions count from."""
    if path.name == SPLATS_FILE:
        with suppress(ValueError):
            return _finite_floats(_read_cameras_key(path.parent, "splats_origin"), 3)
    return (0.0, 0.0, 0.0)


def _read_cameras_key(folder: Path, key: str) -> Any:
    """A value of a run's cameras.json; None if the file is missing, damaged or another program's."""
    with suppress(OSError, ValueError, AttributeError, RecursionError):
        if (path := folder / CAMERAS_FILE).is_file():
            with path.open("rb") as file:
                text = file.read(_MAX_PARSED_BYTES)
            if len(text) == _MAX_PARSED_BYTES:
                text = text.partition(b'"cameras"')[0] + b'"cameras": []}'
            return json.loads(text).get(key)
    return None


def _finite_floats(values: Any, count: int) -> tuple[float, ...]:
    """Validates a JSON list of `count` finite numbers. Raises `ValueError`."""
    if len(numbers := TypeAdapter(list[FiniteFloat]).validate_python(values, strict=True)) != count:
        raise ValueError(f"expected {count} numbers")
    return tuple(numbers)
