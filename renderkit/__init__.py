"""Fast, exact differentiable rendering on CUDA and the CPU.

The public names are `load`, `Scene`, `render`, `poses`, `fit`, `evaluate`, `convert`, `mesh`, `ops`, `train`,
`compat` and `testing`. They are imported on first use, so that the command line starts without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from renderkit import compat, ops, testing, train
    from renderkit.conversion import convert
    from renderkit.meshing import mesh
    from renderkit.reconstruct.poses.api import poses
    from renderkit.rendering.api import render
    from renderkit.scene.build import load
    from renderkit.scene.module import Scene
    from renderkit.train.api import fit
    from renderkit.train.score_model import evaluate

__all__ = [
    "Scene",
    "compat",
    "convert",
    "evaluate",
    "fit",
    "load",
    "mesh",
    "ops",
    "poses",
    "render",
    "testing",
    "train",
]
__version__ = "0.1.0"

_LAZY_MODULES = {
    "Scene": "renderkit.scene.module",
    "convert": "renderkit.conversion",
    "evaluate": "renderkit.train.score_model",
    "fit": "renderkit.train.api",
    "load": "renderkit.scene.build",
    "mesh": "renderkit.meshing",
    "poses": "renderkit.reconstruct.poses.api",
    "render": "renderkit.rendering.api",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        return getattr(import_module(_LAZY_MODULES[name]), name)
    if name in __all__:
        return import_module(f"renderkit.{name}")
    raise AttributeError(f"module 'renderkit' has no attribute {name!r}")
