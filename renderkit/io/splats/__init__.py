"""Splat files: PLY, compressed PLY, .splat, SPZ, SOG and glTF. Importing this loads no reader."""

from typing import TYPE_CHECKING

from renderkit.io.lazy import lazy_getattr
from renderkit.io.splats.formats import (
    SPLAT_SUFFIXES,
    detect_format,
    is_splat_path,
    read_splats,
    select_output_format,
    write_splats,
)
from renderkit.io.splats.unsupported import reject_unsupported

if TYPE_CHECKING:
    from renderkit.io.splats.data import DEFAULT_UP, Splats
else:
    __getattr__ = lazy_getattr(__name__, "renderkit.io.splats.data")

__all__ = [
    "DEFAULT_UP",
    "SPLAT_SUFFIXES",
    "Splats",
    "detect_format",
    "is_splat_path",
    "read_splats",
    "reject_unsupported",
    "select_output_format",
    "write_splats",
]
