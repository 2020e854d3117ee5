"""Optional dependencies: the packages that only some features need."""

import importlib
import importlib.util
from types import ModuleType

from renderkit.errors import MachineError

# The extra of pyproject.toml that brings each module.
EXTRAS = {
    "av": "video",
    "fast_simplification": "mesh",
    "laspy": "clouds",
    "lazrs": "clouds",
    "lzf": "clouds",
    "pillow_heif": "heic",
    "pycolmap": "poses",
    "scipy": "mesh",
    "skimage": "mesh",
    "tensorboard": "tensorboard",
    "trimesh": "mesh",
    "viser": "view",
    "xatlas": "mesh",
}


def import_optional(name: str, feature: str, alternative: str = "") -> ModuleType:
    """Imports a module that `feature` needs, or says how to install it, and any `alternative` to that."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise _missing_error(name, feature, EXTRAS[name.partition(".")[0]], alternative) from error


def require_optional(name: str, feature: str, extra: str) -> None:
    """Says how to install a module that will be imported later or by another process, if it is missing."""
    if importlib.util.find_spec(name) is None:
        raise _missing_error(name, feature, extra)


def _missing_error(name: str, feature: str, extra: str, alternative: str = "") -> MachineError:
    advice = f"pip install 'renderkit[{extra}]'" + (f"; or {alternative}" if alternative else "")
    return MachineError(f"{feature} needs the {name} module: {advice}")
