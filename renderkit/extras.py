"""Optional dependencies: the packages that only some features need."""

import importlib
from types import ModuleType

from renderkit.errors import MachineError

# The extra of pyproject.toml that brings each module.
EXTRAS = {
    "av": "video",
    "laspy": "clouds",
    "lazrs": "clouds",
    "lzf": "clouds",
    "pillow_heif": "heic",
    "tensorboard": "tensorboard",
    "viser": "view",
}


def import_optional(name: str, feature: str, alternative: str = "") -> ModuleType:
    """Imports a module that `feature` needs, or says how to install it, and any `alternative` to that."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        command = f"pip install 'renderkit[{EXTRAS[name]}]'"
        advice = f"{command}; or {alternative}" if alternative else command
        raise MachineError(f"{feature} needs the {name} module: {advice}") from error
