"""Validation of the arguments that `rasterization` and `fully_fused_projection` share."""

import math
from typing import Any

from torch import Tensor

from renderkit.ops.camera import check_camera_model
from renderkit.ops.checks import TensorChecker, check_float, check_image_side, check_tile_limits
from renderkit.ops.gaussians3d_pipeline import ProjectOptions

Batch = tuple[int, ...]

_UNSUPPORTED_MODELS = ("ftheta", "lidar")


def check_geometry(
    checker: TensorChecker, batch: Batch, means: Any, quats: Any, scales: Any, covars: Any,
    sparse_grad: bool, packed: bool,
) -> list[Any]:  # fmt: skip
    """Returns the means, quats and scales, or the means, None and the upper triangles `covars`."""
    if sparse_grad and (batch or not packed):
        raise ValueError("sparse_grad: needs packed=True, and no batch axes")
    means = checker.check("means", means, (*batch, "N", 3))
    if covars is not None:
        return [means, None, checker.check("covars", covars, (*batch, "N", 6))]
    quats = checker.check("quats", quats, (*batch, "N", 4))
    return [means, quats, checker.check("scales", scales, (*batch, "N", 3))]


def check_cameras(checker: TensorChecker, batch: Batch, viewmats: Any, Ks: Any) -> tuple[Tensor, Tensor]:
    viewmats = checker.check("viewmats", viewmats, (*batch, "cameras", 4, 4))
    return viewmats, checker.check("Ks", Ks, (*batch, "cameras", 3, 3))


def check_project_options(
    checker: TensorChecker, batch: Batch, width: int, height: int, camera_model: str, sh_degree: int,
    antialiased: bool, near_plane: float, far_plane: float, eps2d: float, radius_clip: float,
) -> ProjectOptions:  # fmt: skip
    """Returns the projection's options, having checked them and the limits of the checker's tensors."""
    if camera_model in _UNSUPPORTED_MODELS:
        raise NotImplementedError(f"camera_model: renderkit lacks gsplat's {camera_model!r}")
    width, height = check_image_side("width", width), check_image_side("height", height)
    check_tile_limits(math.prod(batch) * checker.sizes["cameras"], checker.sizes["N"], width, height)
    return ProjectOptions(
        width,
        height,
        check_camera_model("camera_model", camera_model),
        sh_degree,
        antialiased,
        check_float("near_plane", near_plane),
        check_float("far_plane", far_plane),
        check_float("eps2d", eps2d, minimum=0),
        check_float("radius_clip", radius_clip, minimum=0),
        with_extras=True,
    )
