"""The types of object. Each is a folder with three modules, imported only when needed:

- `schema.Spec`, its YAML block, which imports no torch;
- `model.Model`, its parameters and how it is drawn;
- `recipe.Recipe`, how it is started from a target and grown.

A type in space has a fourth: `training.Training`, how it is fitted to a capture.
"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from renderkit.primitives.base import Primitive
    from renderkit.primitives.fields import ObjectSpec
    from renderkit.primitives.recipe import BaseRecipe
    from renderkit.primitives.training import BaseTraining

TYPES = {
    "gaussians2d": "renderkit.primitives.gaussians2d",
    "gaussians3d": "renderkit.primitives.gaussians3d",
    "hashgrid": "renderkit.primitives.hashgrid",
    "mvp": "renderkit.primitives.mvp",
    "points": "renderkit.primitives.points",
    "spheres": "renderkit.primitives.spheres",
}

# What a picture and a capture are fitted with when no type is named.
DEFAULT_TYPE, DEFAULT_CAPTURE_TYPE = "gaussians2d", "gaussians3d"


def spec_class(name: str) -> "type[ObjectSpec]":
    return cast("type[ObjectSpec]", import_module(f"{TYPES[name]}.schema").Spec)


def types_in_space() -> list[str]:
    from renderkit.primitives.spatial_schema import SpatialSpec  # late, as `--help` needs no pydantic

    return [name for name in TYPES if issubclass(spec_class(name), SpatialSpec)]


def type_of_file(path: Path) -> str | None:
    """The first type that claims it, which is what the file stands for as a scene by itself."""
    return next((name for name in TYPES if spec_class(name).claims(path)), None)


def model_class(name: str) -> "type[Primitive]":
    return cast("type[Primitive]", import_module(f"{TYPES[name]}.model").Model)


def recipe_class(name: str) -> "type[BaseRecipe]":
    return cast("type[BaseRecipe]", import_module(f"{TYPES[name]}.recipe").Recipe)


def training_class(name: str) -> "type[BaseTraining]":
    return cast("type[BaseTraining]", import_module(f"{TYPES[name]}.training").Training)
