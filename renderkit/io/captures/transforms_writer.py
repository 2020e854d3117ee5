"""Writes a transforms.json in nerfstudio's dialect."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from renderkit.io.captures.data import PosedCamera
from renderkit.io.captures.transforms import OPENGL_TO_OPENCV
from renderkit.io.captures.transforms_intrinsics import ORTHOPHOTO
from renderkit.io.writing import OutputPolicy, write_text

TRANSFORMS_FILE = "transforms.json"

_CAMERA_MODELS = {"pinhole": "OPENCV", "fisheye": "OPENCV_FISHEYE", "ortho": ORTHOPHOTO}


class FrameRecord(NamedTuple):
    """One entry of `frames`."""

    camera: PosedCamera
    """Its view matrix is rigid."""
    image: str
    """The image's path from the file's folder."""
    maps: Mapping[str, str]
    """The paths of its `depth`, `normal` and `alpha` maps, of those that it has."""
    depth_unit: float
    """The length, in the poses' unit, of a depth map's value of 1."""


def write_transforms(
    path: Path, records: Sequence[FrameRecord], background: Sequence[float] | None, policy: OutputPolicy
) -> None:
    """Writes the frames, with the policy's mark as `generator`. What they all share stands at the top."""
    document: dict[str, Any] = {"generator": policy.mark}
    if background is not None:
        document["background_color"] = list(background)
    frames = [_frame(record) for record in records]
    lenses = [_intrinsics(record.camera) for record in records]
    units = [{"depth_unit_scale_factor": one.depth_unit} if "depth" in one.maps else {} for one in records]
    for blocks in (lenses, units):
        if all(block == blocks[0] for block in blocks):
            document |= blocks[0]
        else:
            frames = [frame | block for frame, block in zip(frames, blocks, strict=True)]
    if len(models := {lens["camera_model"] for lens in lenses}) == 1:  # nerfstudio reads it only here
        document["camera_model"] = models.pop()
    lines = [
        f"  {json.dumps(key)}: {json.dumps(value)}," for key, value in (document | _splits(records)).items()
    ]
    rows = ",\n".join(f"    {json.dumps(frame)}" for frame in frames)
    write_text(path, "\n".join(["{", *lines, '  "frames": [', rows, "  ]", "}", ""]), policy)


def _frame(record: FrameRecord) -> dict[str, Any]:
    camera = record.camera
    frame: dict[str, Any] = {"file_path": record.image}
    frame |= {f"{kind}_file_path": path for kind, path in record.maps.items()}
    frame |= {"camera_name": camera.name} if camera.name else {}
    frame |= {} if camera.time is None else {"time": camera.time}
    to_world = np.linalg.pinv(camera.viewmat[:3, :3])
    rows = np.column_stack([to_world * OPENGL_TO_OPENCV, -to_world @ camera.viewmat[:3, 3]])
    return frame | {"transform_matrix": [*rows.tolist(), [0.0, 0.0, 0.0, 1.0]]}


def _intrinsics(camera: PosedCamera) -> dict[str, Any]:
    (fx, _, cx), (_, fy, cy), _ = camera.K.tolist()
    width, height = camera.size
    model = _CAMERA_MODELS[camera.model]
    return {"camera_model": model, "w": width, "h": height, "fl_x": fx, "fl_y": fy, "cx": cx, "cy": cy}


def _splits(records: Sequence[FrameRecord]) -> dict[str, list[str]]:
    """The lists of each split, if some cameras train and some do not. nerfstudio needs all three."""
    train, val, test = (
        [record.image for record in records if record.camera.split == split]
        for split in ("train", "val", "test")
    )
    if not (train and (val or test)):
        return {}
    return {"train_filenames": train, "val_filenames": val or test, "test_filenames": test or val}
