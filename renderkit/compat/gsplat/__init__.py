"""gsplat's API (Ye et al., 2025) over renderkit's kernels. docs/porting-gsplat.md says what is there."""

from importlib import import_module
from typing import Literal

from renderkit.compat.gsplat import (
    distributed,
    exporter,
    functional,
    namespace,
    optimizers,
    options,
    relocation,
    rendering,
    strategy,
    utils,
)
from renderkit.compat.gsplat.exporter import export_splats
from renderkit.compat.gsplat.functional import (
    fully_fused_projection,
    quat_scale_to_covar_preci,
    spherical_harmonics,
)
from renderkit.compat.gsplat.optimizers import SelectiveAdam
from renderkit.compat.gsplat.rendering import rasterization
from renderkit.compat.gsplat.strategy import DefaultStrategy, MCMCStrategy, Strategy, ops

__version__ = "1.5.3"
"""The release of gsplat whose signatures and shapes these are."""

__all__ = [
    "DefaultStrategy",
    "MCMCStrategy",
    "SelectiveAdam",
    "Strategy",
    "export_splats",
    "fully_fused_projection",
    "install",
    "quat_scale_to_covar_preci",
    "rasterization",
    "spherical_harmonics",
]

_ROOTS = {"1.5": __name__, "1.4": f"{__name__}.v1_4"}


def install(version: Literal["1.5", "1.4"] = "1.5") -> None:
    """Makes `import gsplat` and its submodules give renderkit's in this process, with that version's shapes.

    It only adds entries to `sys.modules`.

    Raises:
        RuntimeError: if gsplat itself is imported already.
    """
    if version not in _ROOTS:
        raise ValueError(f"version: expected one of {', '.join(map(repr, _ROOTS))}, got {version!r}")
    namespace.alias(import_module(_ROOTS[version]).__name__)


_SOURCES = distributed, exporter, functional, ops, optimizers, options, relocation, rendering, strategy, utils
_PRESENT = {name: value for module in _SOURCES for name, value in vars(module).items()}
namespace.populate(__name__, _PRESENT | {"__version__": __version__})
