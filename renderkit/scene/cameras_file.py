"""Reads the cameras of a run's cameras.json. Nothing here imports torch."""

import codecs
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from renderkit.errors import InputError
from renderkit.io.captures.data import PosedCamera
from renderkit.limits import MAX_TRANSFORMS_BYTES, MAX_VIEWS
from renderkit.primitives.fields import Size
from renderkit.scene.camera_schema import CameraSpec


class _Record(BaseModel):
    name: str
    face: str = ""
    held_out: bool
    model: Literal["pinhole", "ortho", "fisheye"]
    size: Size
    K: list[list[float]]
    viewmat: list[list[float]]


class _Document(BaseModel):
    cameras: Annotated[list[_Record], Field(max_length=MAX_VIEWS)]


def read_cameras_file(path: Path) -> list[PosedCamera]:
    """The cameras in the file's order and the capture's coordinates. An `InputError` leaves out the path."""
    if path.stat().st_size > MAX_TRANSFORMS_BYTES:
        raise InputError(f"it has over {MAX_TRANSFORMS_BYTES >> 20} MiB")
    try:
        records = _Document.model_validate_json(path.read_bytes().removeprefix(codecs.BOM_UTF8)).cameras
        for record in records:
            CameraSpec(K=record.K, viewmat=record.viewmat)  # checks their shapes and values
    except ValidationError as error:
        first = error.errors()[0]
        if isinstance(first["input"], list) and not first["loc"]:
            raise InputError(
                "it is a plain list, as another trainer writes; name the capture instead"
            ) from None
        raise InputError(": ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"]]))) from None
    return [
        PosedCamera(
            f"{record.name} {record.face}".strip(),
            record.model,
            record.size,
            np.array(record.K),
            np.array(record.viewmat),
            "test" if record.held_out else "train",
        )
        for record in records
    ]
