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

from renderkit.ops.camera import check_lens
from renderkit.ops.checks import Arguments, Axes, check_tiles, number, side
from renderkit.ops.gaussians3d import check_degree, check_not_harmonics
from renderkit.ops.splatting import DEPTH_COLUMN, OPACITY_COLUMN, PLAIN, ProjectOptions, blend, project

__all__ = ["rasterization"]

_RENDER_MODES = ("RGB", "D", "ED", "RGB+D", "RGB+ED")
_RASTERIZE_MODES = ("classic", "antialiased")

# Keywords that select other algorithms. Trainers pass them at rest, which is None, False or what stands here.
_LACKING = dict.fromkeys(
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
_LACKING_MODELS = ("ftheta", "lidar")

Batch = tuple[int, ...]
# The flat numbers of the (camera, Gaussian) pairs that packed arrays hold. None if they are not packed.
Seen = Tensor | None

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
    """Draws N Gaussians through C cameras. All tensors may share leading batch axes.

    `tile_size`, `channel_chunk` and `segmented` tune gsplat's kernels, and are ignored.

    Returns:
        The image `(C, H, W, channels)`, alpha `(C, H, W, 1)`, and `meta`, with `radii`, `means2d`, `depths`,
        `conics`, `opacities`, `batch_ids`, `camera_ids`, `gaussian_ids`, `width`, `height`, `n_batches` and
        `n_cameras`. After `meta["means2d"].retain_grad()` and the backward pass, that tensor has `.grad`, and
        with `absgrad` it has `.absgrad`. `conics` passes no gradient.

    Raises:
        NotImplementedError: for an option of gsplat's that renderkit lacks.
    """
    _refuse_lacking({"distributed": distributed, **others})
    _check_choice("render_mode", render_mode, _RENDER_MODES)
    _check_choice("rasterize_mode", rasterize_mode, _RASTERIZE_MODES)
    if camera_model in _LACKING_MODELS:
        raise NotImplementedError(f"camera_model: renderkit's rasterization lacks {camera_model!r}")
    arguments = Arguments(batch=False)
    batch = tuple(getattr(means, "shape", ())[:-2])
    if sparse_grad and (batch or not packed):
        raise ValueError("sparse_grad: needs packed=True, and no batch axes")

    geometry = _geometry(arguments, batch, means, quats, scales, covars)
    if sparse_grad and covars is None:
        geometry = [_SparseGradient.apply(tensor) for tensor in geometry]
    geometry.append(arguments.take("opacities", opacities, (*batch, "N")))
    viewmats = arguments.take("viewmats", viewmats, (*batch, "cameras", 4, 4))
    Ks = arguments.take("Ks", Ks, (*batch, "cameras", 3, 3))
    if render_mode.startswith("RGB"):
        colors, degree = _colors(arguments, batch, colors, sh_degree)
    else:
        colors, degree, backgrounds = viewmats.new_empty((*batch, arguments.sizes["N"], 0)), PLAIN, None
    if backgrounds is not None:
        backgrounds = _backgrounds(arguments, viewmats.shape[:-2], backgrounds, colors.shape[-1])
    width, height = side("width", width), side("height", height)
    check_tiles(viewmats.numel() // 16, arguments.sizes["N"], width, height)
    options = ProjectOptions(
        width,
        height,
        check_lens("camera_model", camera_model),
        degree,
        rasterize_mode == "antialiased",
        number("near_plane", near_plane),
        number("far_plane", far_plane),
        number("eps2d", eps2d, least=0),
        number("radius_clip", radius_clip, least=0),
        with_extras=True,
    )

    # In a compiled graph, `means2d` would not be the tensor that the gradient passes through.
    draw = torch.compiler.disable(_draw) if torch.compiler.is_compiling() else _draw
    image, alpha, meta = draw(
        geometry, colors, viewmats, Ks, backgrounds, options, render_mode, packed, absgrad
    )
    meta.update(width=width, height=height, n_batches=math.prod(batch), n_cameras=viewmats.shape[-3])
    return image, alpha, meta


def _draw(
    geometry: list[Any], colors: Tensor, viewmats: Tensor, intrinsics: Tensor, backgrounds: Tensor | None,
    options: ProjectOptions, render_mode: str, packed: bool, absgrad: bool,
) -> tuple[Tensor, Tensor, dict[str, Any]]:  # fmt: skip
    plain = options.degree == PLAIN
    if not plain and colors.ndim > viewmats.ndim:  # each camera has harmonics, and so a scene, of its own
        axis, cameras = viewmats.ndim - 3, viewmats.shape[-3]
        geometry = [part if part is None else torch.stack([part] * cameras, axis) for part in geometry]
    splats, shades, centres, radii, conics = project(
        (*geometry, None, None if plain else colors, viewmats, intrinsics), options
    )
    seen = radii[..., 1].flatten().nonzero()[:, 0] if packed else None
    means2d, probe = _rows(centres, seen), None
    if (packed or absgrad) and means2d.requires_grad:
        centres, probe = _Unpack.apply(means2d, centres.detach(), seen)
    color, alpha, depth = blend(
        (splats, colors if plain else shades, backgrounds, centres, probe if absgrad else None),
        (options.width, options.height, plain),
    )
    if render_mode != "RGB":
        depth = (depth if render_mode.endswith("ED") else depth * alpha).unsqueeze(-1)
        color = torch.cat([color, depth], -1) if render_mode.startswith("RGB") else depth
    return color, alpha.unsqueeze(-1), {"means2d": means2d, **_meta(splats, radii, conics.detach(), seen)}


def _refuse_lacking(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name not in _LACKING:
            raise TypeError(f"rasterization() got an unexpected keyword argument {name!r}")
        at_rest = _LACKING[name] or False
        plain = isinstance(value, str | Number | np.bool_ | Enum)
        if value is not None and not (plain and getattr(value, "name", value) == at_rest):
            raise NotImplementedError(f"{name}: renderkit's rasterization lacks this option of gsplat's")


def _check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name}: expected one of {', '.join(choices)}, got {value!r}")


def _geometry(
    arguments: Arguments, batch: Batch, means: Any, quats: Any, scales: Any, covars: Any
) -> list[Any]:
    means = arguments.take("means", means, (*batch, "N", 3))
    if covars is not None:
        covars = arguments.take("covars", covars, (*batch, "N", 3, 3))
        return [means, None, covars.flatten(-2)[..., _UPPER_TRIANGLE].contiguous()]
    return [
        means,
        arguments.take("quats", quats, (*batch, "N", 4)),
        arguments.take("scales", scales, (*batch, "N", 3)),
    ]


def _colors(arguments: Arguments, batch: Batch, colors: Any, sh_degree: int | None) -> tuple[Tensor, int]:
    if sh_degree is None and not batch:
        check_not_harmonics(colors, arguments.sizes["N"])
    row: Axes = ("N", "C") if sh_degree is None else ("N", "K", 3)
    cameras = ("cameras",) * (getattr(colors, "ndim", 0) > len(batch) + len(row))
    colors = arguments.take("colors", colors, (*batch, *cameras, *row))
    return colors, PLAIN if sh_degree is None else check_degree(sh_degree, arguments.sizes["K"])


def _backgrounds(arguments: Arguments, pictures: Batch, backgrounds: Any, channels: int) -> Tensor:
    """One colour may serve all the cameras, which is what gsplat 1.5 asks for when packed."""
    if getattr(backgrounds, "shape", None) == (channels,):
        backgrounds = backgrounds.expand(*pictures, channels)
    return arguments.take("backgrounds", backgrounds, (*pictures, channels))


def _meta(splats: Tensor, radii: Tensor, conics: Tensor, seen: Seen) -> dict[str, Tensor | None]:
    ids: Sequence[Tensor | None] = None, None, None
    if seen is not None:
        cameras, count = splats.shape[-3:-1]
        picture = seen // count
        ids = picture // cameras, picture % cameras, seen % count
    rows = _rows(splats, seen)
    return {
        "radii": _rows(radii, seen),
        "conics": _rows(conics, seen),
        "depths": rows.select(-1, DEPTH_COLUMN),
        "opacities": rows.select(-1, OPACITY_COLUMN),
        **dict(zip(("batch_ids", "camera_ids", "gaussian_ids"), ids, strict=True)),
    }


def _rows(tensor: Tensor, seen: Seen) -> Tensor:
    return tensor if seen is None else tensor.flatten(0, -2).index_select(0, seen)


class _Unpack(torch.autograd.Function):
    """Gives the blend its centres and its probe, whose gradients become `means2d`'s and its `absgrad`."""

    @staticmethod
    def forward(ctx: Any, means2d: Tensor, centres: Tensor, seen: Seen) -> tuple[Tensor, Tensor]:
        ctx.means2d, ctx.seen = weakref.ref(means2d), seen
        ctx.set_materialize_grads(False)
        return centres.detach(), centres.detach()

    @staticmethod
    def backward(ctx: Any, grad_centres: Tensor, pulls: Tensor | None) -> Any:
        if pulls is not None and (means2d := ctx.means2d()) is not None:
            means2d.absgrad = _rows(pulls, ctx.seen)
        return _rows(grad_centres, ctx.seen), None, None


class _SparseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad.to_sparse(1)
