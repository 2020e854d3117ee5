"""The cameras of the photos that a scene was fitted to, from its run's cameras.json; or stand-ins."""

import math
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

from renderkit.errors import InputError
from renderkit.geometry.camera_math import centered_intrinsics, look_along, transform_viewmat
from renderkit.geometry.directions import fibonacci_sphere
from renderkit.geometry.sim3 import Float64Array, Similarity
from renderkit.primitives.base3d import Primitive3D
from renderkit.primitives.schema3d import Object3DSpec
from renderkit.scene.cameras_file import read_cameras_file
from renderkit.scene.module import Scene, get_camera, get_to_capture
from renderkit.scene.source import CAMERAS_FILE, MODEL_FILE, SceneSource, read_source

# Stand-in cameras: how many, their images' side, and their distance in radii of the scene.
_SURROUNDING_VIEWS, _SURROUNDING_SIDE, _SURROUNDING_DISTANCE = 100, 512, 3.0


class RunCamera(NamedTuple):
    """A photo's camera, in the scene's coordinates."""

    name: str
    held_out: bool
    model: str
    size: tuple[int, int]
    K: Float64Array
    viewmat: Float64Array
    unit: float
    """The fit's unit of length, which is about the cameras' distance from the subject."""


def read_run_cameras(source: SceneSource, scene: Scene) -> list[RunCamera]:
    """The cameras, if all the scene's objects come from one run's model. A damaged file gives a warning.

    They follow the objects, if those have another `up` or `transform` than they had in the fit.
    """
    files = {source.path(spec.file) if spec.file else None for spec in source.spec.objects.values()}
    model_file, to_capture = next(iter(files), None), get_to_capture(scene)
    if not (len(files) == 1 and model_file and model_file.name == MODEL_FILE and to_capture):
        return []
    path = model_file.with_name(CAMERAS_FILE)
    try:
        if not (path.is_file() and (to_fitted := _to_fitted(scene, model_file))):
            return []
        return _read_cameras(path, to_capture.compose(to_fitted), 1 / to_fitted.scale)
    except (InputError, OSError) as error:
        warnings.warn(f"{path}: cannot be read ({error}), so its cameras are not used", stacklevel=2)
        return []


def surrounding_cameras(scene: Scene) -> list[RunCamera]:
    """Cameras on a sphere around a 3D scene, each of which has all of it in frame."""
    camera = get_camera(scene)
    assert camera
    center, size = camera.bounds.center, (_SURROUNDING_SIDE, _SURROUNDING_SIDE)
    distance = _SURROUNDING_DISTANCE * camera.bounds.radius(center)
    intrinsics = centered_intrinsics(size, 2 / math.sqrt(_SURROUNDING_DISTANCE**2 - 1))
    return [
        RunCamera(
            str(index),
            False,
            "pinhole",
            size,
            intrinsics,
            look_along(center + distance * direction, -direction, (0, 1, 0)),
            distance,
        )
        for index, direction in enumerate(fibonacci_sphere(_SURROUNDING_VIEWS).T)
    ]


def _read_cameras(path: Path, to_capture: Similarity, unit: float) -> list[RunCamera]:
    return [
        RunCamera(
            one.name,
            one.split == "test",
            one.model,
            one.size,
            one.K,
            transform_viewmat(one.viewmat, to_capture),
            unit,
        )
        for one in read_cameras_file(path)
    ]


def _to_fitted(scene: Scene, model_file: Path) -> Similarity | None:
    """The transform from the scene's coordinates to the fit's; None if the objects have moved apart."""
    stored, moves = read_source(model_file).spec.objects, []
    for name, model in scene.objects.items():
        spec = stored.get(name) or (next(iter(stored.values())) if len(stored) == 1 else None)
        if not (isinstance(spec, Object3DSpec) and isinstance(model, Primitive3D)):
            return None
        pose = spec.transform
        fitted = Similarity.from_trs(pose.translate, pose.rotate, pose.scale, spec.up)
        moves.append(fitted.compose(model.to_world.inverse()))
    return moves[0] if all(np.allclose(move.matrix(), moves[0].matrix()) for move in moves) else None
