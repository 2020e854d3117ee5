"""The camera and the rays that the 3D ops render through, and the reduction of the camera's gradient."""

from typing import NamedTuple

import torch
from torch import Tensor

from renderkit.errors import suggestion
from renderkit.ops.checks import TensorChecker, check_image_side
from renderkit.ops.look_at import Values, look_at_matrices

# In the order of `CameraModel` in csrc/core/camera.h.
CAMERA_MODELS = ("pinhole", "ortho", "fisheye")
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

    @classmethod
    def look_at(
        cls,
        position: Values,
        target: Values,
        up: Values | str = "y",
        *,
        width: int,
        height: int,
        fov: Values | None = None,
        model: str = "pinhole",
        ortho_height: Values | None = None,
    ) -> "Camera":
        """The camera at `position` that faces `target`, as a scene's `camera` block describes one.

        Values may be numbers, lists, arrays or tensors, and gradients reach the tensors. The matrices have
        the tensors' device and precision; with no tensor they are float64, which map coordinates need.

        Args:
            position, target: `([B,] 3)`.
            up: `([B,] 3)`, or an axis such as `-z`.
            fov: `([B],)`, the vertical field of view in degrees. The default is 45.
            ortho_height: `([B],)`, the image's height in world units, which `ortho` takes in place of `fov`.
        """
        check_camera_model("model", model)
        size = check_image_side("width", width), check_image_side("height", height)
        return cls(*look_at_matrices(position, target, up, size, model, fov, ortho_height), *size, model)


class Rays(NamedTuple):
    """Arbitrary rays, `origin + t * direction`, to use instead of a camera. Gradients reach all three."""

    origins: Tensor
    """`([B,] H, W, 3)`, or `(R, 3)` for a plain list of rays."""
    directions: Tensor
    """The same shape as `origins`. They need not be normalised."""
    spans: Tensor
    """`([B,] H, W, 2)` or `(R, 2)`: the first t and the last, which may be infinite."""


def check_camera_model(name: str, model: str) -> int:
    """Returns the camera model's index in the kernels' enum."""
    if model not in CAMERA_MODELS:
        raise ValueError(f"{name}: unknown camera model {model!r}{suggestion(str(model), CAMERA_MODELS)}")
    return CAMERA_MODELS.index(model)


def check_camera(camera: Camera) -> tuple[int, int, int]:
    """Validates a camera, and returns its width, its height and its model's index."""
    if not isinstance(camera, Camera):
        raise TypeError(f"camera: expected a renderkit.ops.Camera, got {type(camera).__name__}")
    width, height = (
        check_image_side("camera.width", camera.width),
        check_image_side("camera.height", camera.height),
    )
    return width, height, check_camera_model("camera.model", camera.model)


def check_matrices(checker: TensorChecker, camera: Camera) -> tuple[Tensor, Tensor]:
    """Returns the camera's view matrix and intrinsics, validated and on the op's device."""
    viewmat = checker.check("camera.viewmat", camera.viewmat, (4, 4), move=True)
    return viewmat, checker.check("camera.K", camera.K, (3, 3), move=True)


def camera_grad_partials(viewmats: Tensor, count: int) -> Tensor:
    """Allocates `count` zeroed partial sums of each camera's gradient, for a kernel to fill."""
    return viewmats.new_zeros((*viewmats.shape[:-2], count, VIEWMAT_SIZE + _INTRINSICS_SIZE))


def reduce_camera_grads(partials: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """Reduces the partial sums to the gradients of the view matrices and of the intrinsics."""
    if partials is None:
        return None, None
    # Summed in float64, so that the order of torch's threads vanishes in the rounding to float32.
    grad_viewmats, grad_intrinsics = partials.sum(-2, dtype=torch.float64).split(VIEWMAT_SIZE, -1)
    return grad_viewmats.float().unflatten(-1, (4, 4)), grad_intrinsics.float().unflatten(-1, (3, 3))
