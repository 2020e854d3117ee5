"""The registry of primitive types. Each type is a package of two modules, imported only when needed:

- `schema`, whose class (such as `SpheresSpec`) is its YAML block, and which imports no torch;
- `model`, whose class (such as `Spheres`) is the `nn.Module` that holds its parameters and renders them.
"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

if TYPE_CHECKING:
    from renderkit.primitives.base import Primitive
    from renderkit.primitives.fields import ObjectSpec

# Each YAML `type`, which is also its package's name, and its model class. The schema class adds `Spec`.
TYPES = {
    "gaussians2d": "Gaussians2D",
    "gaussians3d": "Gaussians3D",
    "hashgrid": "HashGrid",
    "mvp": "VolumetricPrimitives",
    "points": "Points",
    "spheres": "Spheres",
}

# The types that an image and a capture are fitted with when none is named.
DEFAULT_TYPE, DEFAULT_CAPTURE_TYPE = "gaussians2d", "gaussians3d"


def _import_class(name: str, module: str, class_name: str) -> Any:
    return getattr(import_module(f"{__name__}.{name}.{module}"), class_name)


def spec_class(name: str) -> "type[ObjectSpec]":
    return cast("type[ObjectSpec]", _import_class(name, "schema", f"{TYPES[name]}Spec"))


def model_class(name: str) -> "type[Primitive]":
    return cast("type[Primitive]", _import_class(name, "model", TYPES[name]))


def types_3d() -> list[str]:
    """The names of the 3D types."""
    from renderkit.primitives.schema3d import Object3DSpec  # late, as `--help` needs no pydantic

    return [name for name in TYPES if issubclass(spec_class(name), Object3DSpec)]


def infer_file_type(path: Path) -> str | None:
    """The type that a file has when it is opened as a scene by itself: the first that can open it."""
    return next((name for name in TYPES if spec_class(name).can_open(path)), None)
