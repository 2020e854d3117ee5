"""Captures: photos with known cameras, from COLMAP or a transforms.json. Importing this loads no reader."""

from typing import TYPE_CHECKING

from renderkit.io.captures.layout import check_format, is_capture, lacks_only_poses, read_capture
from renderkit.io.lazy import lazy_getattr

if TYPE_CHECKING:
    from renderkit.io.captures.data import Capture, Photo, Shot
    from renderkit.io.captures.lens import Lens
    from renderkit.io.captures.photos import read_photo
else:
    __getattr__ = lazy_getattr(
        __name__, "renderkit.io.captures.lens", "renderkit.io.captures.data", "renderkit.io.captures.photos"
    )

__all__ = [
    "Capture",
    "Lens",
    "Photo",
    "Shot",
    "check_format",
    "is_capture",
    "lacks_only_poses",
    "read_capture",
    "read_photo",
]
