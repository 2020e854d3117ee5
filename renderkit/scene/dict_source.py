"""Reads a Python dict into a validated scene description.

An object's NumPy arrays and tensors bypass the schema, which would take them number by number. They are
checked when the scene is built, as a model file's are.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import ValidationError
from torch import Tensor

from renderkit.errors import InputError
from renderkit.io.document import Document, Node
from renderkit.limits import MAX_MODEL_ROWS, check_count
from renderkit.primitives import TYPES, model_class, spec_class
from renderkit.scene.source import Overrides, SceneSource, source_from_document

_LOCATION = "<dict>"


def source_from_dict(scene: Mapping[str, Any], overrides: Overrides) -> SceneSource:
    """Applies the overrides to the content of a scene file, and validates it. The dict is not changed."""
    given: dict[str, dict[str, Any]] = {}
    if isinstance(objects := scene.get("objects"), Mapping):
        blocks = {}
        for name, block in objects.items():
            blocks[name], given[str(name)] = _split_block(f"objects.{name}", block, overrides)
        scene = {**scene, "objects": blocks}
    source = source_from_document(Document(Node.from_data(scene, _LOCATION)), Path(), overrides)
    arrays = {
        name: {key: _read_array(source, name, key, values) for key, values in block.items()}
        for name, block in given.items()
    }
    return replace(source, arrays=arrays)


def _split_block(name: str, block: Any, overrides: Overrides) -> tuple[Any, dict[str, Any]]:
    """An object's block without its NumPy arrays and tensors, and those that no override replaces."""
    if not isinstance(block, Mapping):
        return block, {}
    kind = overrides[f"{name}.type"].value if f"{name}.type" in overrides else block.get("type")
    keys = spec_class(kind).ARRAYS if isinstance(kind, str) and kind in TYPES else ()
    rest, arrays = {}, {}
    for key, value in block.items():
        if not _is_numeric_array(value):
            rest[key] = value
        elif key in keys and not any(other.startswith(f"{name}.{key}.") for other in overrides):
            if not overrides.keys() & {"objects", name, f"{name}.{key}"}:
                arrays[key] = value
        else:  # a short vector, an array with an overridden row, or a mistake for the schema to report
            rest[key] = value
    return rest, arrays


def _is_numeric_array(value: Any) -> bool:
    is_array = isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biufc")
    return is_array and value.ndim > 0


def _read_array(source: SceneSource, name: str, key: str, values: Tensor | NDArray[Any]) -> NDArray[Any]:
    """A copy of an array with a leading axis of rows, which a scene file's short forms leave out."""
    spec, where = source.spec.objects[name], f"{_LOCATION}: objects.{name}.{key}"
    try:  # with no rows, to find the keys that exclude it
        spec.model_validate(spec.model_dump(exclude_unset=True, exclude={"random", *spec.ARRAYS}) | {key: []})
    except ValidationError as error:
        raise InputError(f"{where}: {error.errors()[0]['msg'].removeprefix('Value error, ')}") from None
    check_count(max(values.shape), where, MAX_MODEL_ROWS, "rows")
    if values.is_complex() if isinstance(values, Tensor) else np.iscomplexobj(values):
        raise InputError(f"{where}: expected real numbers, got {values.dtype}")
    array, parameter = _copy_as_floats(values), model_class(spec.type).PARAMETERS[key]
    if key == "scales" and array.ndim == 1:  # a number is a row, for all its axes
        return array[:, None].repeat(int(parameter.row_shapes[0][0]), 1)
    return array[None] if spec.ROWS_ARE_PRIMITIVES and parameter.accepts_shape(array.shape) else array


def _copy_as_floats(values: Tensor | NDArray[Any]) -> NDArray[Any]:
    """A contiguous copy on the CPU. All but float32 becomes float64, which keeps map coordinates exact."""
    if isinstance(values, Tensor):
        dtype = torch.float32 if values.dtype == torch.float32 else torch.float64
        return values.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format).numpy()
    return np.array(values, np.float32 if values.dtype == np.float32 else np.float64, order="C")
