"""The packages of the `clouds` extra."""

import importlib
from pathlib import Path
from types import ModuleType

from renderkit.errors import MachineError


def optional_module(name: str, path: Path, what: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise MachineError(
            f"{path}: {what} needs the {name} module: pip install 'renderkit[clouds]'"
        ) from None
