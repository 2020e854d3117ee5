"""An image in memory."""

from renderkit.io.images.buffer import Floats, Picture

__all__ = ["Floats", "Picture"]
