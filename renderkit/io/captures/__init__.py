"""Captures: photos with known cameras, from COLMAP or a transforms.json. Importing this loads no reader."""

from typing import TYPE_CHECKING

from renderkit.io.captures.formats import (
    is_capture,
    is_unposed_photo_folder,
    read_capture,
    reject_unsupported_capture,
)
from renderkit.io.lazy import lazy_getattr

if TYPE_CHECKING:
    from renderkit.io.captures.data import Capture, Photo, PosedImage
    from renderkit.io.captures.intrinsics import Intrinsics
    from renderkit.io.captures.photos import read_photo
else:
    __getattr__ = lazy_getattr(
        __name__,
        "renderkit.io.captures.intrinsics",
        "renderkit.io.captures.data",
        "renderkit.io.captures.photos",
    )

__all__ = [
    "Capture",
    "Intrinsics",
    "Photo",
    "PosedImage",
    "is_capture",
    "is_unposed_photo_folder",
    "read_capture",
    "read_photo",
    "reject_unsupported_capture",
]
