"""Lazy imports, so that a package's table of formats can be imported without NumPy or any reader."""

import sys
from collections.abc import Callable
from importlib import import_module
from pkgutil import resolve_name
from typing import Any


def lazy_getattr(package: str, *modules: str) -> Callable[[str], Any]:
    """A package's `__getattr__`, which imports a name of its `__all__` from the first module that has it."""

    def resolve(name: str) -> Any:
        if name not in sys.modules[package].__all__:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return next(getattr(module, name) for module in map(import_module, modules) if hasattr(module, name))

    return resolve


def lazy_function(package: str, name: str) -> Callable[..., Any]:
    """A package's function `module:function`, whose module is imported when it is first called."""
    return lambda *arguments: resolve_name(f"{package}.{name}")(*arguments)
