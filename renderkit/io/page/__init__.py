"""Splats as a web page: one HTML file, with its own WebGL2 renderer. Importing this loads no NumPy."""

from typing import TYPE_CHECKING

from renderkit.io.lazy import lazy_getattr
from renderkit.io.page.view import PageView

if TYPE_CHECKING:
    from renderkit.io.page.writer import write_page
else:
    __getattr__ = lazy_getattr(__name__, "renderkit.io.page.writer")

PAGE_SUFFIX = ".html"

__all__ = ["PAGE_SUFFIX", "PageView", "write_page"]
