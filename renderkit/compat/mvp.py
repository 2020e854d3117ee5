"""The calls of the authors' extension for the mixture of volumetric primitives (Lombardi et al., 2021)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from renderkit.ops.checks import TensorChecker, check_float, check_image_side
from renderkit.ops.mvp import ArgumentNames, render_boxes

__all__ = ["compute_raydirs", "mvpraymarch"]

_NAMES = ArgumentNames(
    "primpos", "primrot", "primscale", "raypos", "raydir", "tminmax", "stepsize", "fadescale", "fadeexp"
)


def mvpraymarch(
    raypos: Tensor,
    raydir: Tensor,
    stepsize: float,
    tminmax: Tensor,
    primtransf: Tensor | Sequence[Tensor],
    template: Tensor,
    warp: Tensor | None,
    rayterm: Any = None,
    algo: int = 0,
    usebvh: Any = "fixedorder",
    sortprims: bool = False,
    randomorder: bool = False,
    maxhitboxes: int = 512,
    synchitboxes: bool = True,
    chlast: bool = True,
    fadescale: float = 8.0,
    fadeexp: float = 8.0,
    accum: int = 0,
    termthresh: float = 0.0,
    griddim: int = 3,
    blocksize: Any = (8, 16),
    bwdblocksize: Any = (8, 16),
) -> Tensor:
    """Ray-marches the primitives, and returns `(B, H, W, 4)`: premultiplied colour, and opacity.

    Args:
        raypos, raydir, tminmax: `(B, H, W, 3)` twice, and `(B, H, W, 2)`.
        primtransf: `(primpos, primrot, primscale)`, or `(B, P, 5, 3)` with those as its rows.
        template, warp: `(B, P, Z, Y, X, channels)`, or without `chlast`, `(B, P, channels, Z, Y, X)`.
        algo: 1 uses the warp, and 0 does not.

    The arguments that only choose or tune the original's kernels are ignored, `maxhitboxes` among them.
    """
    if algo not in (0, 1):
        raise ValueError(f"algo: expected 0, or 1 to use the warp, got {algo!r}")
    if algo == 1 and warp is None:
        raise ValueError("warp: is None, but algo=1 uses it")
    grids = [template, warp if algo == 1 else None]
    if not chlast:
        grids = [
            grid.movedim(-4, -1) if isinstance(grid, Tensor) and grid.ndim > 4 else grid for grid in grids
        ]
    rays = raypos, raydir, tminmax
    color, alpha, _ = render_boxes(
        [*_split_poses(primtransf), *grids], rays, stepsize, fadescale, fadeexp, names=_NAMES
    )
    return torch.cat([color, alpha[..., None]], -1)


def _split_poses(primtransf: Any) -> Sequence[Tensor]:
    if isinstance(primtransf, tuple | list) and len(primtransf) == 3:
        return primtransf
    if isinstance(primtransf, Tensor) and primtransf.shape[-2:] == (5, 3):
        return primtransf[..., 0, :], primtransf[..., 1:4, :], primtransf[..., 4, :]
    raise ValueError(
        "primtransf: expected (primpos, primrot, primscale), or one tensor of shape (B, P, 5, 3)"
    )


@torch.no_grad()
def compute_raydirs(
    viewpos: Tensor,
    viewrot: Tensor,
    focal: Tensor,
    princpt: Tensor,
    pixelcoords: Tensor | tuple[int, int],
    volradius: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns `raypos`, `raydir` and `tminmax`, in units of `volradius`, for the cube from -1 to 1.

    Args:
        viewpos: `(B, 3)`, the camera's centre.
        viewrot: `(B, 3, 3)`, from world to camera.
        focal, princpt: `(B, 2)`.
        pixelcoords: `(B, H, W, 2)` as (x, y), used as they are; or (width, height) for every integer pixel.
    """
    checker = TensorChecker(batch=False)
    viewpos = checker.check("viewpos", viewpos, ("B", 3))[:, None, None]
    viewrot = checker.check("viewrot", viewrot, ("B", 3, 3))[:, None, None]
    focal = checker.check("focal", focal, ("B", 2))[:, None, None]
    princpt = checker.check("princpt", princpt, ("B", 2))[:, None, None]
    if isinstance(pixelcoords, tuple) and len(pixelcoords) == 2:
        axes = [
            torch.arange(check_image_side("pixelcoords", length), device=focal.device)
            for length in pixelcoords
        ]
        pixels = torch.stack(torch.meshgrid(axes, indexing="xy"), -1)
    else:
        pixels = checker.check("pixelcoords", pixelcoords, ("B", "H", "W", 2))
    x, y = ((pixels - princpt) / focal).split(1, -1)
    directions = torch.addcmul(viewrot[..., 2, :], x, viewrot[..., 0, :]).addcmul_(y, viewrot[..., 1, :])
    directions /= torch.linalg.vector_norm(directions, dim=-1, keepdim=True)
    origins = viewpos / check_float("volradius", volradius, 1e-30)
    low, high = (-1 - origins) / directions, (1 - origins) / directions
    spans = torch.stack([low.fmin(high).amax(-1).clamp_(min=0), low.fmax(high).amin(-1)], -1)
    return origins.expand_as(directions).contiguous(), directions, spans
