"""Workloads for scenes whose volumes differ: each is beside the same scene in a form that needs no mixing."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.floors import Cost, both_works, words_in
from benchmarks.gaussians3d import scene_named
from benchmarks.meter import both_passes
from benchmarks.workload import Case, Workloads
from renderkit.primitives import model_class, spec_class
from renderkit.primitives.base import Primitive
from renderkit.scene.camera_schema import CameraSpec
from renderkit.scene.module import Scene

_SIDE = 800
_CAMERA = {"position": [3.5, 0, 2], "look_at": [0, 0, 0], "up": "z", "fov": 40}


def _model(kind: str, arrays: dict[str, Tensor], **keys: Any) -> Primitive:
    return model_class(kind).completed(spec_class(kind).model_construct(type=kind, **keys), arrays)


def _fog(centre: list[float], size: float, resolution: int = 48) -> Primitive:
    arrays = {"positions": [centre], "quats": [[1.0, 0, 0, 0]], "scales": [[size] * 3], "densities": [0.4]}
    return _model("mvp", {key: torch.tensor(rows) for key, rows in arrays.items()}, resolution=resolution)


def _splats() -> Primitive:
    scene = scene_named("object_100k")
    arrays = {key: torch.from_numpy(getattr(scene, key)) for key in ("means", "quats", "scales", "opacities")}
    harmonics = torch.from_numpy(scene.sh)
    return _model(
        "gaussians3d", arrays | {"colors": 0.5 + 0.282 * harmonics[:, 0], "harmonics": harmonics[:, 1:]}
    )


_SCENES = {
    "equal_grids": lambda: (_fog([0.0, -0.3, 0], 1.2), _fog([0.0, 0.3, 0], 1.2)),
    "unequal_grids": lambda: (_fog([0.0, -0.3, 0], 1.2), _fog([0.0, 0.3, 0], 1.2, resolution=47)),
    # Three times as far and as large, the fog covers the same pixels with the same number of samples.
    "fog_behind_splats": lambda: (_splats(), _fog([-7.0, 0, -4], 3.6)),
    "splats_in_fog": lambda: (_splats(), _fog([0.0, 0, 0], 1.2)),
}


def build(name: str, device: torch.device) -> Case:
    """The floor reads the parameters and writes the picture."""
    objects = dict(zip("ab", _SCENES[name](), strict=True))
    scene = Scene(objects, (_SIDE, _SIDE), [0.0], CameraSpec.model_validate(_CAMERA)).to(device)
    inputs = list(scene.parameters())
    words = words_in(*inputs) + 3 * _SIDE**2
    works = both_works(words, words, 0, Cost(0, 0))
    return Case(f"{_SIDE}x{_SIDE}", both_passes(inputs, lambda: scene.render().color), works)


WORKLOADS: Workloads = {f"mixed_{name}": partial(build, name) for name in _SCENES}
