"""Captures: photos with known cameras, as COLMAP or a transforms.json describes them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from renderkit.io.captures.layout import check_format, is_capture, lacks_only_poses

if TYPE_CHECKING:
    from renderkit.io.captures.formats import read_capture
    from renderkit.io.captures.lens import Lens
    from renderkit.io.captures.model import Capture, Photo, Shot
    from renderkit.io.captures.photos import read_photo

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

# Imported on first use, so that telling a capture from other input loads none of the readers.
_HOMES = {
    "Capture": "model",
    "Lens": "lens",
    "Photo": "model",
    "Shot": "model",
    "read_capture": "formats",
    "read_photo": "photos",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
