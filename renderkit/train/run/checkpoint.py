"""A fit's checkpoint, and the checksums that guard it. Nothing here imports torch."""

import json
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from renderkit.errors import InputError
from renderkit.io.tensors import Arrays, read_tensors, write_tensors
from renderkit.io.writing import OutputPolicy
from renderkit.train.callbacks import Record
from renderkit.train.run.migration import migrate_v1_state

INPUT_VERSION = 2


@dataclass(frozen=True)
class Checkpoint:
    """All that a fit needs to go on, besides its inputs."""

    options: dict[str, Any]
    """The overrides that the fit was begun with, as they were typed, and the defaults that it chose."""
    settings: dict[str, Any]
    """What they came to."""
    fingerprint: int
    step: int
    seconds: float
    finished: str | None
    """Why the fit ended, if it has."""
    log: list[Record]
    state: Arrays
    """A `Backend`'s state. It is empty until the fit has saved a step."""
    timelapse: str | None = None
    """The video's path, as it was typed."""
    timelapse_replaces: int | None = None
    """The CRC-32 of the file that the video may replace."""
    relative_paths: dict[str, str] | None = None
    """The paths in `options` and `timelapse`, from the run's folder. None if renderkit 0.1.0 wrote it."""
    input_version: int = 1
    """How the inputs were read when the fit began: 1 is as in `v1_inputs`."""

    @property
    def is_legacy(self) -> bool:
        """Whether renderkit 0.1.0 began the fit."""
        return self.input_version < INPUT_VERSION

    @property
    def written_by_0_1(self) -> bool:
        return self.relative_paths is None


def write_checkpoint(path: Path, checkpoint: Checkpoint, policy: OutputPolicy) -> None:
    header = {key: value for key, value in vars(checkpoint).items() if key != "state"}
    header["values_checksum"] = _values_checksum(checkpoint.state)
    header["checksum"] = _header_checksum(header, checkpoint.state)
    write_tensors(path, checkpoint.state, "checkpoint", header, policy)


def read_checkpoint(path: Path) -> Checkpoint:
    state, header = read_tensors(path, "checkpoint")
    if not _is_intact(header, state):
        raise InputError(f"{path}: is damaged; give --overwrite to start again")
    known = {field.name: header[field.name] for field in fields(Checkpoint) if field.name in header}
    try:
        checkpoint = Checkpoint(**known, state=state)
        if header["version"] == 1 and state:
            return replace(checkpoint, state=migrate_v1_state(state, checkpoint.settings, checkpoint.step))
    except (TypeError, LookupError, ValueError):
        raise InputError(f"{path}: is not a renderkit checkpoint") from None
    return checkpoint


def _is_intact(header: dict[str, Any], state: Arrays) -> bool:
    if "checksum" in header and header["checksum"] != _header_checksum(header, state):
        return False
    if "values_checksum" in header:
        return bool(header["values_checksum"] == _values_checksum(state))
    # With no checksum of the values, what can still be told is the zeros that a power cut leaves.
    return not state or any(array.any() for array in state.values())


def _header_checksum(header: dict[str, Any], state: Arrays) -> int:
    """A CRC-32 of the header, and of the arrays' names, types and shapes."""
    layout = {name: (array.dtype.name, array.shape) for name, array in sorted(state.items())}
    values = {key: value for key, value in header.items() if key not in ("kind", "version", "checksum")}
    return zlib.crc32(json.dumps([values, layout]).encode())


def _values_checksum(state: Arrays) -> int:
    return checksum_arrays(state[name] for name in sorted(state))


def checksum_arrays(arrays: Iterable[np.ndarray], checksum: int = 0) -> int:
    """A CRC-32 of the arrays' bytes, which goes on from `checksum`."""
    for array in arrays:
        checksum = zlib.crc32(np.ascontiguousarray(array).reshape(-1).data, checksum)
    return checksum
