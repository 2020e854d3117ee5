"""The `rasterization` call of gsplat (Ye et al., 2025), with the behaviour of its version 1.6."""

import math
import weakref
from collections.abc import Sequence
from enum import Enum
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from renderkit.ops.camera import check_camera_model
from renderkit.ops.checks import Axes, TensorChecker, check_float, check_image_side, check_tile_limits
from renderkit.ops.gaussians3d import check_not_sh, check_sh_degree
from renderkit.ops.gaussians3d_pipeline import (
    DEPTH_COLUMN,
    NO_SH,
    OPACITY_COLUMN,
    ProjectOptions,
    project,
    rasterize,
)

__all__ = ["rasterization"]

_RENDER_MODES = ("RGB", "D", "ED", "RGB+D", "RGB+ED")
_RASTERIZE_MODES = ("classic", "antialiased")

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
_UNSUPPORTED_MODELS = ("ftheta", "lidar")

Batch = tuple[int, ...]
# The flat indices of the visible (camera, Gaussian) pairs that packed arrays hold. None if not packed.
VisibleIds = Tensor | None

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
    **others: Any,
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """Renders N Gaussians through C cameras. All tensors may share leading batch axes.

    `tile_size`, `channel_chunk` and `segmented` tune gsplat's kernels, and are ignored.

    Returns:
        The image `(C, H, W, channels)`, alpha `(C, H, W, 1)`, and `meta`, with `radii`, `means2d`, `depths`,
        `conics`, `opacities`, `batch_ids`, `camera_ids`, `gaussian_ids`, `width`, `height`, `n_batches` and
        `n_cameras`. After `meta["means2d"].retain_grad()` and the backward pass, that tensor has `.grad`, and
        with `absgrad` it has `.absgrad`. `conics` passes no gradient.

    Raises:
        NotImplementedError: for an option of gsplat's that renderkit lacks.
    """
    _check_supported({"distributed": distributed, **others})
    _check_choice("render_mode", render_mode, _RENDER_MODES)
    _check_choice("rasterize_mode", rasterize_mode, _RASTERIZE_MODES)
    if camera_model in _UNSUPPORTED_MODELS:
        raise NotImplementedError(f"camera_model: renderkit's rasterization lacks {camera_model!r}")
    checker = TensorChecker(batch=False)
    batch = tuple(getattr(means, "shape", ())[:-2])
    if sparse_grad and (batch or not packed):
        raise ValueError("sparse_grad: needs packed=True, and no batch axes")

    geometry = _check_geometry(checker, batch, means, quats, scales, covars)
    if sparse_grad and covars is None:
        geometry = [_SparseGradient.apply(tensor) for tensor in geometry]
    geometry.append(checker.check("opacities", opacities, (*batch, "N")))
    viewmats = checker.check("viewmats", viewmats, (*batch, "cameras", 4, 4))
    Ks = checker.check("Ks", Ks, (*batch, "cameras", 3, 3))
    if render_mode.startswith("RGB"):
        colors, degree = _check_colors(checker, batch, colors, sh_degree)
    else:
        colors, degree, backgrounds = viewmats.new_empty((*batch, checker.sizes["N"], 0)), NO_SH, None
    if backgrounds is not None:
        backgrounds = _check_backgrounds(checker, viewmats.shape[:-2], backgrounds, colors.shape[-1])
    width, height = check_image_side("width", width), check_image_side("height", height)
    check_tile_limits(viewmats.numel() // 16, checker.sizes["N"], width, height)
    options = ProjectOptions(
        width,
        height,
        check_camera_model("camera_model", camera_model),
        degree,
        rasterize_mode == "antialiased",
        check_float("near_plane", near_plane),
        check_float("far_plane", far_plane),
        check_float("eps2d", eps2d, minimum=0),
        check_float("radius_clip", radius_clip, minimum=0),
        with_extras=True,
    )

    # In a compiled graph, `means2d` would not be the tensor that the gradient passes through.
    render = torch.compiler.disable(_render) if torch.compiler.is_compiling() else _render
    image, alpha, meta = render(
        geometry, colors, viewmats, Ks, backgrounds, options, render_mode, packed, absgrad
    )
    meta.update(width=width, height=height, n_batches=math.prod(batch), n_cameras=viewmats.shape[-3])
    return image, alpha, meta


def _render(
    geometry: list[Any], colors: Tensor, viewmats: Tensor, intrinsics: Tensor, backgrounds: Tensor | None,
    options: ProjectOptions, render_mode: str, packed: bool, absgrad: bool,
) -> tuple[Tensor, Tensor, dict[str, Any]]:  # fmt: skip
    no_sh = options.sh_degree == NO_SH
    if not no_sh and colors.ndim > viewmats.ndim:  # each camera has SH, and so a scene, of its own
        axis, cameras = viewmats.ndim - 3, viewmats.shape[-3]
        geometry = [part if part is None else torch.stack([part] * cameras, axis) for part in geometry]
    splats, sh_colors, dense_means2d, radii, conics = project(
        (*geometry, None, None if no_sh else colors, viewmats, intrinsics), options
    )
    visible = radii[..., 1].flatten().nonzero()[:, 0] if packed else None
    means2d, absgrad_sink = _pack(dense_means2d, visible), None
    if (packed or absgrad) and means2d.requires_grad:
        dense_means2d, absgrad_sink = _Unpack.apply(means2d, dense_means2d.detach(), visible)
    color, alpha, depth = rasterize(
        (
            splats,
            colors if no_sh else sh_colors,
            backgrounds,
            dense_means2d,
            absgrad_sink if absgrad else None,
        ),
        (options.width, options.height, no_sh),
    )
    if render_mode != "RGB":
        depth = (depth if render_mode.endswith("ED") else depth * alpha).unsqueeze(-1)
        color = torch.cat([color, depth], -1) if render_mode.startswith("RGB") else depth
    return color, alpha.unsqueeze(-1), {"means2d": means2d, **_meta(splats, radii, conics.detach(), visible)}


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


def _check_geometry(
    checker: TensorChecker, batch: Batch, means: Any, quats: Any, scales: Any, covars: Any
) -> list[Any]:
    means = checker.check("means", means, (*batch, "N", 3))
    if covars is not None:
        covars = checker.check("covars", covars, (*batch, "N", 3, 3))
        return [means, None, covars.flatten(-2)[..., _UPPER_TRIANGLE].contiguous()]
    return [
        means,
        checker.check("quats", quats, (*batch, "N", 4)),
        checker.check("scales", scales, (*batch, "N", 3)),
    ]


def _check_colors(
    checker: TensorChecker, batch: Batch, colors: Any, sh_degree: int | None
) -> tuple[Tensor, int]:
    if sh_degree is None and not batch:
        check_not_sh(colors, checker.sizes["N"])
    row: Axes = ("N", "C") if sh_degree is None else ("N", "K", 3)
    cameras = ("cameras",) * (getattr(colors, "ndim", 0) > len(batch) + len(row))
    colors = checker.check("colors", colors, (*batch, *cameras, *row))
    return colors, NO_SH if sh_degree is None else check_sh_degree(sh_degree, checker.sizes["K"])


def _check_backgrounds(checker: TensorChecker, image_batch: Batch, backgrounds: Any, channels: int) -> Tensor:
    """Validates the backgrounds. One colour may serve all cameras, as gsplat 1.5 requires when packed."""
    if getattr(backgrounds, "shape", None) == (channels,):
        backgrounds = backgrounds.expand(*image_batch, channels)
    return checker.check("backgrounds", backgrounds, (*image_batch, channels))


def _meta(splats: Tensor, radii: Tensor, conics: Tensor, visible: VisibleIds) -> dict[str, Tensor | None]:
    ids: Sequence[Tensor | None] = None, None, None
    if visible is not None:
        cameras, count = splats.shape[-3:-1]
        image_ids = visible // count
        ids = image_ids // cameras, image_ids % cameras, visible % count
    rows = _pack(splats, visible)
    return {
        "radii": _pack(radii, visible),
        "conics": _pack(conics, visible),
        "depths": rows.select(-1, DEPTH_COLUMN),
        "opacities": rows.select(-1, OPACITY_COLUMN),
        **dict(zip(("batch_ids", "camera_ids", "gaussian_ids"), ids, strict=True)),
    }


def _pack(tensor: Tensor, visible: VisibleIds) -> Tensor:
    """Selects the rows of the visible (camera, Gaussian) pairs, if the output is packed."""
    return tensor if visible is None else tensor.flatten(0, -2).index_select(0, visible)


class _Unpack(torch.autograd.Function):
    """Routes the rasteriser's gradients of the dense 2D means to `means2d.grad` and `means2d.absgrad`."""

    @staticmethod
    def forward(
        ctx: Any, means2d: Tensor, dense_means2d: Tensor, visible: VisibleIds
    ) -> tuple[Tensor, Tensor]:
        ctx.means2d, ctx.seen = weakref.ref(means2d), visible
        ctx.set_materialize_grads(False)
        return dense_means2d.detach(), dense_means2d.detach()

    @staticmethod
    def backward(ctx: Any, grad_means2d: Tensor, absgrad: Tensor | None) -> Any:
        if absgrad is not None and (means2d := ctx.means2d()) is not None:
            means2d.absgrad = _pack(absgrad, ctx.seen)
        return _pack(grad_means2d, ctx.seen), None, None


class _SparseGradient(torch.autograd.Function):
    """The identity, with a gradient that is sparse in its rows."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad.to_sparse(1)
