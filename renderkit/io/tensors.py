"""Named arrays with a JSON header, in safetensors files: models and checkpoints."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from renderkit.errors import InputError
from renderkit.io.files import require_file, utf8_name
from renderkit.io.writing import OVERWRITE, OutputPolicy, write_bytes
from renderkit.limits import MAX_MODEL_ROWS, MAX_SCENE_BYTES, MAX_SCENE_VALUES, check_count, check_json_values

SUFFIX = ".safetensors"
# The format version that each kind of file is written in. Earlier ones are read too.
_VERSIONS = {"model": 1, "checkpoint": 2}

# One key holds the whole header: safetensors writes several in random order, so the bytes would vary.
_HEADER_KEY = "renderkit"

Arrays = dict[str, NDArray[Any]]


def write_tensors(
    path: Path,
    arrays: Mapping[str, NDArray[Any]],
    kind: str,
    header: Mapping[str, Any],
    policy: OutputPolicy = OVERWRITE,
) -> None:
    """Writes arrays and a JSON header. `kind` is "model" or "checkpoint"."""
    text = json.dumps({"kind": kind, "version": _VERSIONS[kind], **header})
    contiguous = {name: np.require(array, requirements="C") for name, array in arrays.items()}
    write_bytes(path, safetensors.numpy.save(contiguous, {_HEADER_KEY: text}), policy)


def read_tensors(path: Path, kind: str, *, header_only: bool = False) -> tuple[Arrays, dict[str, Any]]:
    """Reads the arrays and the header of a file of this kind. Another program's file has an empty header."""
    require_file(path)
    with path.open("rb") as start:  # safetensors calls a file missing if it may not be read
        header_bytes = int.from_bytes(start.read(8), "little")
        if kind == "model" and header_bytes < path.stat().st_size:
            if header_bytes > MAX_SCENE_BYTES:
                raise InputError(f"{path}: a model's header is at most {MAX_SCENE_BYTES >> 20} MiB")
            check_json_values(start.read(header_bytes), MAX_SCENE_VALUES, path)
    try:
        with utf8_name(path) as alias, safetensors.safe_open(alias, framework="numpy") as file:
            header = dict(json.loads((file.metadata() or {}).get(_HEADER_KEY, "{}")))
            _check_header(path, header, kind)
            names = file.keys()
            if kind == "model":  # a checkpoint may hold all the arrays end to end
                for name in names:
                    rows = max(file.get_slice(name).get_shape(), default=0)
                    check_count(rows, path, MAX_MODEL_ROWS, "rows in an array")
            arrays = {} if header_only else {name: file.get_tensor(name) for name in names}
    except InputError:
        raise
    except (safetensors.SafetensorError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{path}: is not a whole safetensors file of NumPy types ({error!s:.200})"
        ) from error
    if any(array.dtype.kind == "c" for array in arrays.values()):
        raise InputError(f"{path}: holds complex numbers, and a {kind} holds real ones")
    return arrays, header


def _check_header(path: Path, header: dict[str, Any], kind: str) -> None:
    if header and header.get("kind") != kind:
        raise InputError(f"{path}: is a {header.get('kind')!s:.40}, not a {kind}")
    if header and header.get("version") not in range(1, _VERSIONS[kind] + 1):
        raise InputError(
            f"{path}: has format version {header.get('version')!s:.40}, and this renderkit reads "
            f"{_VERSIONS[kind]}; upgrade renderkit"
        )
