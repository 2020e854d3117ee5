"""Files of 3D Gaussian splats: PLY, compressed PLY, .splat and .spz. Importing this loads no reader."""

from typing import TYPE_CHECKING

from renderkit.io.lazy import lazy_getattr
from renderkit.io.splats.formats import (
    SPLAT_SUFFIXES,
    format_of,
    format_to_write,
    get_format,
    read_splats,
    states_up,
    write_splats,
)
from renderkit.io.splats.unsupported import refuse_unsupported

if TYPE_CHECKING:
    from renderkit.io.splats.model import DEFAULT_UP, Splats
else:
    __getattr__ = lazy_getattr(__name__, "renderkit.io.splats.model")

__all__ = [
    "DEFAULT_UP",
    "SPLAT_SUFFIXES",
    "Splats",
    "format_of",
    "format_to_write",
    "get_format",
    "read_splats",
    "refuse_unsupported",
    "states_up",
    "write_splats",
]
