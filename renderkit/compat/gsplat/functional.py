"""gsplat's utility functions, with the signatures of its version 1.5.3: SH, covariances and projection."""

import math
from typing import Any

import torch
from torch import Tensor

from renderkit.compat.gsplat.arguments import check_cameras, check_geometry, check_project_options
from renderkit.compat.gsplat.autograd import pack, pair_ids, with_sparse_gradient
from renderkit.ops.checks import TensorChecker
from renderkit.ops.covariances import covariances, precisions
from renderkit.ops.gaussians3d_pipeline import DEPTH_COLUMN, NO_SH, OPACITY_COLUMN, project, splat_conics
from renderkit.ops.sh import check_sh_degree, eval_sh

__all__ = ["fully_fused_projection", "quat_scale_to_covar_preci", "spherical_harmonics"]

# An opacity at which the radii span their full 3.33 sigmas, whatever the compensation.
_UNBOUNDED_OPACITY = 1024.0


def spherical_harmonics(
    degrees_to_use: int, dirs: Tensor, coeffs: Tensor, masks: Tensor | None = None
) -> Tensor:
    """Evaluates spherical harmonics, with no offset and no clamp.

    Args:
        degrees_to_use: 0 to 4.
        dirs: `(..., 3)`, of any length.
        coeffs: `(..., K, C)`, or `(N, K, C)` for `dirs` of `(..., N, 3)`. 16-bit ones are read in place.
        masks: `(...)`, boolean. Where it is false, the result and the gradients are zero.

    Returns:
        `(..., C)`, in float32.
    """
    checker, samples = TensorChecker(batch=False), _leading_axes(dirs)
    dirs = checker.check("dirs", dirs, (*samples, 3))
    rows = samples[-1:] if getattr(coeffs, "ndim", 0) == 3 else samples
    coeffs = checker.check("coeffs", coeffs, (*rows, "K", "C"), half=True)
    degree = check_sh_degree(degrees_to_use, checker.sizes["K"], ("degrees_to_use", "coeffs"))
    if masks is not None:
        if not isinstance(masks, Tensor) or masks.shape != dirs.shape[:-1] or masks.device != dirs.device:
            raise ValueError(f"masks: expected a tensor of shape {tuple(dirs.shape[:-1])} on {dirs.device}")
        masks = masks.bool()
    if samples:
        return eval_sh(degree, dirs, coeffs, masks)
    return eval_sh(degree, dirs[None], coeffs[None], masks)[0]


def quat_scale_to_covar_preci(
    quats: Tensor, scales: Tensor, compute_covar: bool = True, compute_preci: bool = True, triu: bool = False
) -> tuple[Tensor | None, Tensor | None]:
    """Converts rotations `(..., 4)`, of any length, and scales `(..., 3)` to covariances and their inverses.

    Each is `(..., 3, 3)`, or with `triu` its upper triangle `(..., 6)`, or None if it is not computed.
    """
    checker, rows = TensorChecker(batch=False), _leading_axes(quats)
    quats, scales = checker.check("quats", quats, (*rows, 4)), checker.check("scales", scales, (*rows, 3))

    def in_form(triangle: Tensor) -> Tensor:
        if triu:
            return triangle
        xx, xy, xz, yy, yz, zz = triangle.unbind(-1)
        return torch.stack([xx, xy, xz, xy, yy, yz, xz, yz, zz], -1).view(*triangle.shape[:-1], 3, 3)

    return (
        in_form(covariances(quats, scales)) if compute_covar else None,
        in_form(precisions(quats, scales)) if compute_preci else None,
    )


def fully_fused_projection(
    means: Tensor,
    covars: Tensor | None,
    quats: Tensor | None,
    scales: Tensor | None,
    viewmats: Tensor,
    Ks: Tensor,
    width: int,
    height: int,
    eps2d: float = 0.3,
    near_plane: float = 0.01,
    far_plane: float = 1e10,
    radius_clip: float = 0.0,
    packed: bool = False,
    sparse_grad: bool = False,
    calc_compensations: bool = False,
    camera_model: str = "pinhole",
    opacities: Tensor | None = None,
) -> tuple[Any, ...]:
    """Projects N Gaussians through C cameras. All tensors may share leading batch axes.

    `covars`, the upper triangles `(N, 6)`, replaces `quats` and `scales`. `opacities` `(N,)` only tightens
    the radii and culls faint Gaussians, so it gets no gradient.

    Returns:
        `radii` `(C, N, 2)` in int32, `means2d` `(C, N, 2)`, `depths` `(C, N)`, `conics` `(C, N, 3)` and
        `compensations` `(C, N)`, which is None unless `calc_compensations`. A culled Gaussian has zeros. If
        `packed`, they have a row for each visible pair, and follow its `batch_ids`, `camera_ids` and
        `gaussian_ids`.
    """
    checker, batch = TensorChecker(batch=False), tuple(getattr(means, "shape", ())[:-2])
    geometry = check_geometry(checker, batch, means, quats, scales, covars, sparse_grad, packed)
    if sparse_grad:
        geometry = [part if part is None else with_sparse_gradient(part) for part in geometry]
    if opacities is None:
        opacities = geometry[0].new_full(geometry[0].shape[:-1], _UNBOUNDED_OPACITY)
    opacities = checker.check("opacities", opacities, (*batch, "N")).detach()
    cameras = check_cameras(checker, batch, viewmats, Ks)
    options = check_project_options(
        checker, batch, width, height, camera_model, NO_SH, bool(calc_compensations),
        near_plane, far_plane, eps2d, radius_clip,
    )  # fmt: skip

    dense, _, _, radii, _ = project((*geometry, opacities, None, None, *cameras), options)
    is_visible = radii[..., 1] > 0
    visible = is_visible.flatten().nonzero()[:, 0] if packed else None
    splats, compensations = pack(dense, visible), None
    if calc_compensations:
        factors = dense[..., OPACITY_COLUMN] / opacities[..., None, :].where(is_visible, math.inf)
        compensations = pack(factors[..., None], visible)[..., 0]
    means2d, depths = splats[..., :2].contiguous(), splats[..., DEPTH_COLUMN].contiguous()
    results = pack(radii, visible), means2d, depths, splat_conics(splats), compensations
    return results if visible is None else (*pair_ids(visible, dense), *results)


def _leading_axes(tensor: Any) -> tuple[str, ...]:
    """Names for all the tensor's axes but the last. Their sizes would be fixed in a compiled graph."""
    return tuple([f"D{axis}" for axis in range(getattr(tensor, "ndim", 1) - 1)])
