"""The `rasterization` call of gsplat (Ye et al., 2025), with the behaviour of its version 1.6."""

import math
from enum import Enum
from numbers import Number
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor

from renderkit.compat.gsplat.arguments import Batch, check_cameras, check_geometry, check_project_options
from renderkit.compat.gsplat.autograd import (
    RenderState,
    pack,
    pair_ids,
    project_splats,
    rasterize_splats,
    with_sparse_gradient,
)
from renderkit.compat.gsplat.options import RasterizeMode, RenderMode
from renderkit.ops.checks import Axes, TensorChecker
from renderkit.ops.gaussians3d import check_not_sh
from renderkit.ops.gaussians3d_pipeline import (
    DEPTH_COLUMN,
    NO_SH,
    OPACITY_COLUMN,
    ProjectInputs,
    ProjectOptions,
)
from renderkit.ops.sh import check_sh_degree, is_fused, sh_colors

__all__ = ["rasterization"]

_RENDER_MODES = get_args(RenderMode)
_RASTERIZE_MODES = get_args(RasterizeMode)

# Keywords that select other algorithms. Trainers pass them at their defaults: None, False or the value here.
_UNSUPPORTED = dict.fromkeys(
    [
        *(
            "distributed",
            "with_ut",
            "with_eval3d",
            "return_normals",
            "rays",
            "ut_params",
            "extra_signals",
            "extra_signals_sh_degree",
        ),
        *("radial_coeffs", "tangential_coeffs", "thin_prism_coeffs", "ftheta_coeffs", "lidar_coeffs"),
        *("external_distortion_coeffs", "viewmats_rs"),
    ]
) | {"rolling_shutter": "GLOBAL", "global_z_order": True}

_UPPER_TRIANGLE = [0, 1, 2, 4, 5, 8]


def rasterization(
    means: Tensor,
    quats: Tensor | None,
    scales: Tensor | None,
    opacities: Tensor,
    colors: Tensor | None,
    viewmats: Tensor,
    Ks: Tensor,
    width: int,
    height: int,
    near_plane: float = 0.01,
    far_plane: float = 1e10,
    radius_clip: float = 0.0,
    eps2d: float = 0.3,
    sh_degree: int | None = None,
    packed: bool = True,
    tile_size: int | None = 16,
    backgrounds: Tensor | None = None,
    render_mode: str = "RGB",
    sparse_grad: bool = False,
    absgrad: bool = False,
    rasterize_mode: str = "classic",
    channel_chunk: int = 32,
    distributed: bool = False,
    camera_model: str = "pinhole",
    segmented: bool = False,
    covars: Tensor | None = None,
    *,
    renderer_config: Any = None,
    **others: Any,
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """Renders N Gaussians through C cameras. All tensors may share leading batch axes.

    `tile_size`, `channel_chunk`, `segmented` and `renderer_config` tune gsplat's kernels, and are ignored.

    Returns:
        The image `(C, H, W, channels)`, alpha `(C, H, W, 1)`, and `meta`, with `radii`, `means2d`, `depths`,
        `conics`, `opacities`, `batch_ids`, `camera_ids`, `gaussian_ids`, `width`, `height`, `n_batches` and
        `n_cameras`. After `meta["means2d"].retain_grad()` and the backward pass, that tensor has `.grad`, and
        with `absgrad` it has `.absgrad`. `conics` passes no gradient.

    Raises:
        NotImplementedError: for an option of gsplat's that renderkit lacks.
    """
    if others or distributed:
        _check_supported({"distributed": distributed, **others})
    _check_choice("render_mode", render_mode, _RENDER_MODES)
    _check_choice("rasterize_mode", rasterize_mode, _RASTERIZE_MODES)
    checker = TensorChecker(batch=False)
    batch = tuple(getattr(means, "shape", ())[:-2])
    if covars is not None:
        checker.check("means", means, (*batch, "N", 3))
        covars = checker.check("covars", covars, (*batch, "N", 3, 3)).flatten(-2)[..., _UPPER_TRIANGLE]
    geometry = check_geometry(checker, batch, means, quats, scales, covars, sparse_grad, packed)
    if sparse_grad and covars is None:
        geometry = [*map(with_sparse_gradient, geometry)]
    geometry.append(checker.check("opacities", opacities, (*batch, "N")))
    cameras = check_cameras(checker, batch, viewmats, Ks)
    if render_mode.startswith("RGB"):
        colors, degree = _check_colors(checker, batch, colors, sh_degree)
    else:
        colors, degree, backgrounds = cameras[0].new_empty((*batch, checker.sizes["N"], 0)), NO_SH, None
    if backgrounds is not None:
        backgrounds = _check_backgrounds(checker, cameras[0].shape[:-2], backgrounds, colors.shape[-1])
    options = check_project_options(
        checker, batch, width, height, camera_model, degree, rasterize_mode == "antialiased",
        near_plane, far_plane, eps2d, radius_clip,
    )  # fmt: skip

    # In a compiled graph, `means2d` would not be the tensor that the gradient passes through.
    render = torch.compiler.disable(_render) if torch.compiler.is_compiling() else _render
    image, alpha, meta = render(
        geometry, colors, *cameras, backgrounds, options, render_mode, packed, absgrad
    )
    meta.update(
        width=options.width,
        height=options.height,
        n_batches=math.prod(batch),
        n_cameras=checker.sizes["cameras"],
    )
    return image, alpha, meta


def _render(
    geometry: list[Any], colors: Tensor, viewmats: Tensor, intrinsics: Tensor, backgrounds: Tensor | None,
    options: ProjectOptions, render_mode: str, packed: bool, absgrad: bool,
) -> tuple[Tensor, Tensor, dict[str, Any]]:  # fmt: skip
    degree = options.sh_degree
    if degree != NO_SH and colors.ndim > viewmats.ndim:  # each camera has SH, and so a scene, of its own
        axis, cameras = viewmats.ndim - 3, viewmats.shape[-3]
        geometry = [part if part is None else torch.stack([part] * cameras, axis) for part in geometry]
    means, quats, scales, opacities = geometry
    sh = colors if degree != NO_SH and is_fused(degree, colors) else None
    state = RenderState(options if sh is not None else options._replace(sh_degree=NO_SH))
    inputs = ProjectInputs(means, quats, scales, opacities, None, sh, viewmats, intrinsics)
    splats, fused_colors, means2d = project_splats(state, inputs)
    if sh is not None:
        colors = fused_colors
    elif degree != NO_SH:
        colors = sh_colors(degree, means, colors, viewmats, state.radii[..., 1] > 0)

    visible = state.radii[..., 1].flatten().nonzero()[:, 0] if packed else None
    means2d, rows = pack(means2d, visible), pack(splats, visible)
    state.visible, state.absgrad, state.with_depth = visible, absgrad, render_mode != "RGB"
    color, alpha, depth = rasterize_splats(state, splats, colors, backgrounds, means2d)
    if render_mode != "RGB":
        depth = depth if render_mode.endswith("ED") else depth * alpha
        color = torch.cat([color, depth], -1) if render_mode.startswith("RGB") else depth

    batch_ids, camera_ids, gaussian_ids = (None,) * 3 if visible is None else pair_ids(visible, splats)
    meta = {
        "means2d": means2d,
        "radii": pack(state.radii, visible),
        "conics": pack(state.conics, visible),
        "depths": rows.select(-1, DEPTH_COLUMN),
        "opacities": rows.select(-1, OPACITY_COLUMN),
        "batch_ids": batch_ids,
        "camera_ids": camera_ids,
        "gaussian_ids": gaussian_ids,
    }
    return color, alpha, meta


def _check_supported(options: dict[str, Any]) -> None:
    """Raises for an unknown keyword, and for an unsupported option that is not at its default."""
    for name, value in options.items():
        if name not in _UNSUPPORTED:
            raise TypeError(f"rasterization() got an unexpected keyword argument {name!r}")
        default = _UNSUPPORTED[name] or False
        is_scalar = isinstance(value, str | Number | np.bool_ | Enum)
        if value is not None and not (is_scalar and getattr(value, "name", value) == default):
            raise NotImplementedError(f"{name}: renderkit's rasterization lacks this option of gsplat's")


def _check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name}: expected one of {', '.join(choices)}, got {value!r}")


def _check_colors(
    checker: TensorChecker, batch: Batch, colors: Any, sh_degree: int | None
) -> tuple[Tensor, int]:
    if sh_degree is None and not batch:
        check_not_sh(colors, checker.sizes["N"])
    row: Axes = ("N", "C") if sh_degree is None else ("N", "K", "C")
    cameras = ("cameras",) * (getattr(colors, "ndim", 0) > len(batch) + len(row))
    colors = checker.check("colors", colors, (*batch, *cameras, *row), half=sh_degree is not None)
    return colors, NO_SH if sh_degree is None else check_sh_degree(sh_degree, checker.sizes["K"])


def _check_backgrounds(checker: TensorChecker, image_batch: Batch, backgrounds: Any, channels: int) -> Tensor:
    """Validates the backgrounds. One colour may serve all cameras, as gsplat 1.5 requires when packed."""
    if getattr(backgrounds, "shape", None) == (channels,):
        backgrounds = backgrounds.expand(*image_batch, channels)
    return checker.check("backgrounds", backgrounds, (*image_batch, channels))
