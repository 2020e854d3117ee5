"""Writing image files."""

from renderkit.io.images.formats import WRITABLE_SUFFIXES, check_writable
from renderkit.io.images.writer import write_picture

__all__ = ["WRITABLE_SUFFIXES", "check_writable", "write_picture"]
