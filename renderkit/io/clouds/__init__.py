"""Point cloud files: PLY, PCD, LAS, LAZ and delimited text. Importing this loads no reader."""

from typing import TYPE_CHECKING

from renderkit.io.clouds.formats import (
    CLOUD_SUFFIXES,
    is_cloud,
    read_cloud,
    validate_cloud_output,
    write_cloud,
)
from renderkit.io.lazy import lazy_getattr

if TYPE_CHECKING:
    from renderkit.io.clouds.data import Cloud
    from renderkit.io.clouds.ignored import warn_not_rendered
else:
    __getattr__ = lazy_getattr(__name__, "renderkit.io.clouds.data", "renderkit.io.clouds.ignored")

__all__ = [
    "CLOUD_SUFFIXES",
    "Cloud",
    "is_cloud",
    "read_cloud",
    "validate_cloud_output",
    "warn_not_rendered",
    "write_cloud",
]
