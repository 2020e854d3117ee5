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
from renderkit.io.files import replacing, require_file

SUFFIX = ".safetensors"
FORMAT_VERSION = 1

# One key holds the whole header: safetensors writes several in random order, and files would not repeat.
_HEADER_KEY = "renderkit"

Arrays = dict[str, NDArray[Any]]


def write_tensors(
    path: Path, arrays: Mapping[str, NDArray[Any]], kind: str, header: Mapping[str, Any]
) -> None:
    text = json.dumps({"kind": kind, "version": FORMAT_VERSION, **header})
    contiguous = {name: np.require(array, requirements="C") for name, array in arrays.items()}
    with replacing(path) as temporary:
        temporary.write_bytes(safetensors.numpy.save(contiguous, {_HEADER_KEY: text}))


def read_tensors(path: Path, kind: str, *, header_only: bool = False) -> tuple[Arrays, dict[str, Any]]:
    """The arrays and the header, which is empty if another program wrote the file."""
    require_file(path)
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            header = dict(json.loads((file.metadata() or {}).get(_HEADER_KEY, "{}")))
            arrays = {name: file.get_tensor(name) for name in ([] if header_only else file.keys())}
    except (safetensors.SafetensorError, ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{path}: is not a whole safetensors file of NumPy types ({error})") from error
    if header and header.get("version") != FORMAT_VERSION:
        raise InputError(
            f"{path}: has format version {header.get('version')}, and this renderkit reads {FORMAT_VERSION}; "
            "upgrade renderkit"
        )
    if header and header.get("kind") != kind:
        raise InputError(f"{path}: is a {header.get('kind')}, not a {kind}")
    return arrays, header
