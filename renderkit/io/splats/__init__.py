"""Files of 3D Gaussian splats: PLY, compressed PLY, .splat and .spz."""

from renderkit.io.splats.formats import format_of, format_to_write, read_splats, write_splats
from renderkit.io.splats.model import Splats

__all__ = ["Splats", "format_of", "format_to_write", "read_splats", "write_splats"]
