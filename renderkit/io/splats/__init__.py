"""Files of 3D Gaussian splats: PLY, compressed PLY, .splat and .spz."""

from renderkit.io.splats.formats import format_of, format_to_write, read_splats, states_up, write_splats
from renderkit.io.splats.model import DEFAULT_UP, Splats
from renderkit.io.splats.unsupported import refuse_unsupported

__all__ = [
    "DEFAULT_UP",
    "Splats",
    "format_of",
    "format_to_write",
    "read_splats",
    "refuse_unsupported",
    "states_up",
    "write_splats",
]
