"""The camera that every 3D op draws through."""

from typing import NamedTuple

from torch import Tensor

from renderkit.errors import suggestion

# In the order of `Lens` in csrc/core/camera.h.
MODELS = ("pinhole", "ortho", "fisheye")


class Camera(NamedTuple):
    """A camera with OpenCV's axes: x right, y down, z forward. Gradients reach `viewmat` and `K`."""

    viewmat: Tensor
    """`([B,] 4, 4)`, from world to camera. The last row is not read."""
    K: Tensor
    """`([B,] 3, 3)`, of which fx, fy, cx and cy are read. Pixel centres are at +0.5."""
    width: int
    height: int
    model: str = "pinhole"
    """`pinhole`; `ortho`, for which fx and fy are pixels to a world unit; or `fisheye`, which is
    equidistant, with fx and fy in pixels to a radian."""


def check_lens(name: str, model: str) -> int:
    """The model's number, as the kernels take it."""
    if model not in MODELS:
        raise ValueError(f"{name}: unknown camera model {model!r}{suggestion(str(model), MODELS)}")
    return MODELS.index(model)
