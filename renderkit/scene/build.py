"""Builds a `Scene`, with its arrays on a device, from a validated scene description."""

import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import ValidationError

from renderkit.errors import InputError
from renderkit.io.tensors import Arrays
from renderkit.ops.native import choose_device
from renderkit.primitives import model_class
from renderkit.primitives.animation import match_keyframes, take_first_keyframe
from renderkit.primitives.base import Primitive
from renderkit.primitives.fields import ObjectSpec, check_rows
from renderkit.primitives.parameter import ParamSpec
from renderkit.primitives.schema2d import Object2DSpec
from renderkit.scene.capture_transform import read_to_capture
from renderkit.scene.color import load_color_space
from renderkit.scene.dict_source import source_from_dict
from renderkit.scene.module import Scene, set_provenance, set_to_capture
from renderkit.scene.schema import DEFAULT_SIZE
from renderkit.scene.serialization import read_object
from renderkit.scene.source import SceneSource, overrides_from_values, read_source

ObjectReader = Callable[[Path, str, ObjectSpec], tuple[dict[str, Any], Arrays]]


def load(
    path: str | os.PathLike[str] | Mapping[str, Any],
    *,
    device: str | torch.device = "auto",
    overrides: Mapping[str, Any] | None = None,
) -> Scene:
    """Opens a YAML scene, a run folder, a model file, a splat file or a point cloud.

    Args:
        path: the file or folder, or a dict with the content of a scene file. A dict's arrays may be lists,
            NumPy arrays or tensors, which are copied, and its paths start from the working folder.
        device: `auto`, `cpu`, `cuda` or `cuda:N`. `auto` takes the GPU if there is one.
        overrides: values by dotted name, as `--set` takes them.

    Raises:
        ValueError: for a missing file or a wrong scene, listing every error and its location.
    """
    nodes = overrides_from_values(overrides)
    source = source_from_dict(path, nodes) if isinstance(path, Mapping) else read_source(Path(path), nodes)
    return build_scene(source, choose_device(device))


def build_scene(
    source: SceneSource, device: torch.device, default_size: tuple[int, int] = DEFAULT_SIZE
) -> Scene:
    """Reads the objects' files and builds the scene. `default_size` applies if the source gives no size."""
    specs, stored = read_objects(source, read_object)
    for kind in {spec.type for spec in specs.values()}:
        names = [name for name, spec in specs.items() if spec.type == kind]
        resolved = model_class(kind).resolve_defaults(
            [specs[name] for name in names], [stored[name] | source.arrays.get(name, {}) for name in names]
        )
        specs.update(zip(names, resolved, strict=True))
    scene = assemble_scene(source, specs, stored, default_size)
    load_color_space(scene, source)
    set_to_capture(scene, read_to_capture(source, specs))
    set_provenance(scene, source.provenance())
    return scene.to(device)


def read_objects(source: SceneSource, read: ObjectReader) -> tuple[dict[str, ObjectSpec], dict[str, Arrays]]:
    """Each object's spec, merged with its file's settings, and its file's arrays, both by object name."""
    source.require_values()
    specs, stored = {}, {}
    for name, spec in source.spec.objects.items():
        merged, stored[name] = _read_object_file(source, name, spec, read)
        specs[name] = take_first_keyframe(merged)
    return specs, stored


def assemble_scene(
    source: SceneSource,
    specs: Mapping[str, ObjectSpec],
    stored: Mapping[str, Arrays],
    default_size: tuple[int, int],
) -> Scene:
    """Builds a scene from the results of `read_objects`, on the CPU and with no colour space."""
    canvas_sizes = (spec.size for spec in specs.values() if isinstance(spec, Object2DSpec))
    size = source.spec.image.size or next(filter(None, canvas_sizes), default_size)
    objects = {}
    for name, spec in specs.items():
        if isinstance(spec, Object2DSpec) and spec.size is None:
            spec = spec.model_copy(update={"size": size})
        replaced = source.spec.objects[name].first_keyframe_keys
        given = {key: array for key, array in source.arrays.get(name, {}).items() if key not in replaced}
        try:
            objects[name] = _build_object(name, spec, stored[name], given)
        except ValueError as error:
            if str(error).partition(":")[0] in given:
                raise InputError(f"{source.document.root.location}: objects.{name}.{error}") from error
            raise source.error(("objects", name), str(error)) from error
    image = source.spec.image
    return Scene(objects, size, image.background, source.spec.camera, image.keyframes)


def _read_object_file(
    source: SceneSource, name: str, spec: ObjectSpec, read: ObjectReader
) -> tuple[ObjectSpec, Arrays]:
    """Reads an object's file. Returns the spec, with the file's settings as defaults, and the arrays."""
    if spec.file is None:
        return spec, {}
    try:
        settings, arrays = read(source.path(spec.file), name, spec)
        settings = settings | {"keyframes": None}  # like the camera, they belong to the file's scene
        return type(spec).model_validate({**settings, **spec.model_dump(exclude_unset=True)}), arrays
    except InputError as error:
        if source.document.root.location == str(source.path(spec.file)):  # a bare file opened as a scene
            raise
        raise source.error(("objects", name, "file"), str(error)) from error
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise source.error(("objects", name), f"with the settings in {spec.file}: {reason}") from error


def _build_object(name: str, spec: ObjectSpec, stored: Arrays, given: Arrays) -> Primitive:
    """Builds one model. Inline and `given` arrays override `file` and `random`; one row is broadcast."""
    model = model_class(spec.type)
    if unknown := sorted(stored.keys() - set(spec.ARRAYS)):
        raise ValueError(
            f"{spec.file} holds {', '.join(unknown)}; the type {spec.type} has {', '.join(spec.ARRAYS)}"
        )
    raw_arrays: dict[str, Any] = dict(stored)
    if spec.random:  # RandomState's stream is frozen across versions
        raw_arrays |= model.random_arrays(spec, np.random.RandomState(spec.random.seed), spec.random.count)
    count_array = raw_arrays.get(spec.ARRAYS[0])
    raw_arrays |= spec.inline_arrays() | given
    if spec.ARRAYS[0] not in raw_arrays:
        raise ValueError(f"{spec.file} holds no {spec.ARRAYS[0]}")
    spec, raw_arrays = model.preprocess(spec, raw_arrays)
    arrays = {
        key: _validate_array(key, values, model.PARAMETERS[key])
        for key in spec.ARRAYS
        if (values := raw_arrays.get(key, getattr(spec, key))) is not None
    }
    if spec.ROWS_ARE_PRIMITIVES:
        count = len(arrays[spec.ARRAYS[0]] if count_array is None else np.atleast_1d(count_array))
        check_rows({key: len(array) for key, array in arrays.items()}, count, spec.file or spec.ARRAYS[0])
        arrays = {
            key: array if len(array) == count else array.repeat(count, 0) for key, array in arrays.items()
        }
        arrays = _drop_non_finite_rows(name, arrays)
    elif non_finite := [key for key, array in arrays.items() if not np.isfinite(array).all()]:
        raise ValueError(f"{non_finite[0]}: holds a NaN or infinite value")
    built = model.from_arrays(spec, {key: torch.from_numpy(array) for key, array in arrays.items()})
    built.set_arrays(match_keyframes(built.spec, built.arrays()))
    return built


def _validate_array(key: str, values: Any, parameter: ParamSpec) -> NDArray[np.float32]:
    """The values as float32, after checking their shape and range against the parameter's."""
    with np.errstate(over="ignore"):
        array = np.asarray(values, np.float32)
    if array.shape == (0,):
        array = array.reshape(0, *(1 if isinstance(axis, str) else axis for axis in parameter.row_shapes[0]))
    if array.ndim == 0 or not parameter.accepts_shape(array.shape[1:]):
        shapes = " or ".join(str(("N", *shape)).replace("'", "") for shape in parameter.row_shapes)
        raise ValueError(f"{key}: expected shape {shapes}, got {array.shape}")
    try:
        parameter.activation.validate(array)
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from None
    return array


def _drop_non_finite_rows(name: str, arrays: Arrays) -> Arrays:
    """Drops the primitives that have a NaN or an infinity in any array, with a warning."""
    # The sum reveals any non-finite value, in one threaded pass that takes no memory.
    if all(torch.from_numpy(array).sum().isfinite() for array in arrays.values()):
        return arrays
    finite = np.all([np.isfinite(array).reshape(len(array), -1).all(1) for array in arrays.values()], axis=0)
    if skipped := (~finite).sum():
        warnings.warn(
            f"objects.{name}: skipped {skipped} primitive(s) with a NaN or infinite value", stacklevel=2
        )
    return {key: array[finite] for key, array in arrays.items()}
