"""The camera that every 3D op draws through."""

from typing import NamedTuple

import torch
from torch import Tensor

from renderkit.errors import suggestion
from renderkit.ops.checks import Arguments, side

# In the order of `Lens` in csrc/core/camera.h.
MODELS = ("pinhole", "ortho", "fisheye")
VIEWMAT_SIZE, _INTRINSICS_SIZE = 4 * 4, 3 * 3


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


class Rays(NamedTuple):
    """Any rays, in place of a camera: the points `origin + t * direction`. Gradients reach all three."""

    origins: Tensor
    """`([B,] H, W, 3)`, or `(R, 3)` for a plain list of rays."""
    directions: Tensor
    """Of the same shape, and of any length."""
    spans: Tensor
    """`([B,] H, W, 2)` or `(R, 2)`: the first t and the last, which may be infinite."""


def check_lens(name: str, model: str) -> int:
    """The model's number, as the kernels take it."""
    if model not in MODELS:
        raise ValueError(f"{name}: unknown camera model {model!r}{suggestion(str(model), MODELS)}")
    return MODELS.index(model)


def check_camera(camera: Camera) -> tuple[int, int, int]:
    """Its width, its height and its model's number."""
    if not isinstance(camera, Camera):
        raise TypeError(f"camera: expected a renderkit.ops.Camera, got {type(camera).__name__}")
    width, height = side("camera.width", camera.width), side("camera.height", camera.height)
    return width, height, check_lens("camera.model", camera.model)


def take_matrices(arguments: Arguments, camera: Camera) -> tuple[Tensor, Tensor]:
    viewmat = arguments.take("camera.viewmat", camera.viewmat, (4, 4), move=True)
    return viewmat, arguments.take("camera.K", camera.K, (3, 3), move=True)


def gradient_parts(viewmats: Tensor, count: int) -> Tensor:
    """Where a kernel leaves each camera's gradient, in that many parts."""
    return viewmats.new_zeros((*viewmats.shape[:-2], count, VIEWMAT_SIZE + _INTRINSICS_SIZE))


def summed_parts(parts: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of the view matrices and of the Ks."""
    if parts is None:
        return None, None
    # In float64, the order that torch's threads add in is lost in rounding to float32.
    of_viewmats, of_intrinsics = parts.sum(-2, dtype=torch.float64).split(VIEWMAT_SIZE, -1)
    return of_viewmats.float().unflatten(-1, (4, 4)), of_intrinsics.float().unflatten(-1, (3, 3))
