"""What `--cameras` names: a capture, a run's cameras.json, or a sphere of views. Imports no torch."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from renderkit.errors import InputError, suggestion
from renderkit.io.captures.cameras import read_capture_cameras
from renderkit.io.captures.data import PosedCamera
from renderkit.io.captures.finder import strip_common_folders
from renderkit.io.captures.formats import is_capture
from renderkit.limits import MAX_VIEWS, check_image_size
from renderkit.rendering.config import CamerasOption, RenderConfig
from renderkit.scene.cameras_file import read_cameras_file
from renderkit.scene.source import CAMERAS_FILE, SCENE_FILE

_SHAPES = ("sphere", "hemisphere")
_SPHERE = re.compile(r"(hemi)?sphere(?::(.*))?", re.IGNORECASE)
# The default number of views for each hemisphere, as in the training sets of NeRF's synthetic scenes.
_DEFAULT_VIEWS = 100


@dataclass(frozen=True)
class SphereCameras:
    """Views from all round the subject, or from above its horizon."""

    count: int
    hemisphere: bool


@dataclass(frozen=True)
class ListedCameras:
    """Cameras that a file or the caller lists."""

    cameras: Sequence[PosedCamera]
    in_capture: bool
    """Whether they are in the coordinates of the scene's capture, if it has one."""
    path: Path | None = None
    """Their capture, or their cameras.json."""

    @property
    def count(self) -> int:
        return len(self.cameras)


def read_cameras(config: RenderConfig) -> SphereCameras | ListedCameras | None:
    """The cameras of the option, at the size that the other options give them."""
    if (option := config.cameras) is None:
        return None
    if isinstance(option, str) and (match := _SPHERE.fullmatch(option.strip())):
        count = str(_DEFAULT_VIEWS * (1 if match[1] else 2)) if match[2] is None else match[2]
        if not (re.fullmatch("[0-9]{1,9}", count) and 1 <= int(count) <= MAX_VIEWS):
            raise config.error(
                "cameras", f"expected 1 to {MAX_VIEWS:,} views, as in sphere:200, got {option!r}"
            )
        return SphereCameras(int(count), bool(match[1]))
    listed = _read_path(Path(option)) if isinstance(option, str | os.PathLike) else _from_tensors(option)
    return replace(listed, cameras=[_resize(camera, config) for camera in listed.cameras])


def _read_path(path: Path) -> ListedCameras:
    if not path.exists():
        typo = suggestion(str(path).partition(":")[0], _SHAPES)
        advice = typo if "did you mean" in typo else f"; name a capture, a run's {CAMERAS_FILE}, or sphere:N"
        raise InputError(f"{path}: no such file or folder{advice}")
    if not is_capture(path):
        if (path / CAMERAS_FILE).is_file():
            path /= CAMERAS_FILE
        elif (path / SCENE_FILE).is_file():
            raise InputError(f"{path}: has no {CAMERAS_FILE}, which only a fit to a capture writes")
        if _is_cameras_file(path):
            try:
                cameras = sorted(read_cameras_file(path), key=lambda camera: camera.name)
            except InputError as error:
                raise InputError(f"{path}: cannot be read as a run's {CAMERAS_FILE} ({error})") from None
            if not cameras:
                raise InputError(f"{path}: lists no cameras")
            # A run of renderkit 0.1.0 may name its photos by all the folders of their machine.
            names = strip_common_folders([camera.name for camera in cameras])
            cameras = [replace(camera, name=name) for camera, name in zip(cameras, names, strict=True)]
            return ListedCameras(cameras, True, path)
    return ListedCameras(read_capture_cameras(path), True, path)


def _is_cameras_file(path: Path) -> bool:
    """Whether a file is a cameras.json, by its name or, if it was renamed, by its first bytes."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.name.lower() == CAMERAS_FILE or b'"viewmat"' in file.read(2**16)


def _from_tensors(option: CamerasOption) -> ListedCameras:
    """One `ops.Camera` or several, each of which may be a batch."""
    import torch

    from renderkit.ops import Camera

    given = [option] if isinstance(option, Camera) else option
    if not (isinstance(given, Sequence) and given and all(isinstance(one, Camera) for one in given)):
        raise InputError("cameras: expected a path, sphere:N, or one or more of renderkit.ops.Camera")
    cameras = []
    for camera in given:
        assert isinstance(camera, Camera)
        viewmats, intrinsics = (torch.as_tensor(one).detach().cpu().double().numpy() for one in camera[:2])
        if viewmats.shape[-2:] != (4, 4) or intrinsics.shape[-2:] != (3, 3):
            raise InputError("cameras: expected a viewmat of shape ([B,] 4, 4), and a K of ([B,] 3, 3)")
        batch = np.broadcast_shapes(viewmats.shape[:-2], intrinsics.shape[:-2])
        viewmats, intrinsics = (
            np.broadcast_to(one, batch + one.shape[-2:]) for one in (viewmats, intrinsics)
        )
        for index in np.ndindex(batch):
            viewmat = np.vstack([viewmats[index][:3], (0, 0, 0, 1)])
            cameras.append(
                PosedCamera("", camera.model, (camera.width, camera.height), intrinsics[index], viewmat)
            )
    return ListedCameras(cameras, in_capture=False)


def _resize(camera: PosedCamera, config: RenderConfig) -> PosedCamera:
    width, height = config.size or (max(round(side * (config.scale or 1)), 1) for side in camera.size)
    check_image_size(width, height, "the size")
    zoom = np.array([*np.divide((width, height), camera.size), 1])
    return replace(camera, size=(width, height), K=zoom[:, None] * camera.K)
