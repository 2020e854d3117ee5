"""Workloads for scenes whose objects interpenetrate, each beside a like scene that needs no mixing."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.gaussians3d import cached_scene
from benchmarks.measure import make_passes
from benchmarks.roofline import Flops, count_words, minimum_work
from benchmarks.workload import Builders, Workload
from renderkit.primitives import model_class, spec_class
from renderkit.primitives.base import Primitive
from renderkit.scene.camera_schema import CameraSpec
from renderkit.scene.module import Scene

_SIDE = 800
_CAMERA = {"position": [3.5, 0, 2], "look_at": [0, 0, 0], "up": "z", "fov": 40}


def _model(kind: str, arrays: dict[str, Tensor], **keys: Any) -> Primitive:
    return model_class(kind).from_arrays(spec_class(kind).model_construct(type=kind, **keys), arrays)


def _fog(center: list[float], size: float, resolution: int = 48) -> Primitive:
    arrays = {"positions": [center], "quats": [[1.0, 0, 0, 0]], "scales": [[size] * 3], "densities": [0.4]}
    return _model("mvp", {key: torch.tensor(rows) for key, rows in arrays.items()}, resolution=resolution)


def _splats() -> Primitive:
    scene = cached_scene("object_100k")
    arrays = {key: torch.from_numpy(getattr(scene, key)) for key in ("means", "quats", "scales", "opacities")}
    sh = torch.from_numpy(scene.sh)
    return _model("gaussians3d", arrays | {"colors": 0.5 + 0.282 * sh[:, 0], "harmonics": sh[:, 1:]})


_SCENES = {
    "equal_grids": lambda: (_fog([0.0, -0.3, 0], 1.2), _fog([0.0, 0.3, 0], 1.2)),
    "unequal_grids": lambda: (_fog([0.0, -0.3, 0], 1.2), _fog([0.0, 0.3, 0], 1.2, resolution=47)),
    # Three times as far and as large, the fog covers the same pixels with the same number of samples.
    "fog_behind_splats": lambda: (_splats(), _fog([-7.0, 0, -4], 3.6)),
    "splats_in_fog": lambda: (_splats(), _fog([0.0, 0, 0], 1.2)),
}


def build(name: str, device: torch.device) -> Workload:
    """A workload of `Scene.render`. Its floor reads the parameters and writes the image."""
    objects = dict(zip("ab", _SCENES[name](), strict=True))
    scene = Scene(objects, (_SIDE, _SIDE), [0.0], CameraSpec.model_validate(_CAMERA)).to(device)
    inputs = list(scene.parameters())
    words = count_words(*inputs) + 3 * _SIDE**2
    work = minimum_work(words, words, 0, Flops(0, 0))
    return Workload(f"{_SIDE}x{_SIDE}", make_passes(inputs, lambda: scene.render().color), work)


WORKLOADS: Builders = {f"mixed_{name}": partial(build, name) for name in _SCENES}
