"""The camera that every 3D op draws through."""

from typing import NamedTuple

from torch import Tensor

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
