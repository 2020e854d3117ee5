"""Point clouds rendered as screen-space discs, as in SynSin (Wiles et al., 2020)."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, overload

from torch import Tensor

from renderkit.errors import suggestion
from renderkit.ops.camera import Camera
from renderkit.ops.checks import check_float, check_int
from renderkit.ops.frame import Frame
from renderkit.ops.native import kernels
from renderkit.ops.unsorted_raster import MAX_SLOTS, UnsortedRasterizer

# In the order of `Mode` in csrc/points/settings.h.
MODES = ("alpha", "norm", "sum")

_RASTERIZER = UnsortedRasterizer("points", kernels.points, average_grads=False)


class Fragments(NamedTuple):
    """Each pixel's points, nearest first, as `([B,] H, W, points_per_pixel)` padded with -1."""

    idx: Tensor
    """int32 rows of `positions`, counted through the batch."""
    depth: Tensor
    """The points' camera z."""
    dist2: Tensor
    """Their squared distances from the pixel's centre, in square pixels."""


@overload
def points(
    positions: Tensor, radii: Tensor | float, features: Tensor, camera: Camera, mode: str = ...,
    points_per_pixel: int = ..., background: Tensor | Sequence[float] | None = ..., *,
    opacities: Tensor | float | None = ..., near: float = ..., far: float = ...,
    return_fragments: Literal[False] = ...,
) -> Frame: ...  # fmt: skip
@overload
def points(*arguments: Any, return_fragments: Literal[True], **options: Any) -> tuple[Frame, Fragments]: ...
def points(  # type: ignore[misc]
    positions: Tensor,
    radii: Tensor | float,
    features: Tensor,
    camera: Camera,
    mode: str = "alpha",
    points_per_pixel: int = 8,
    background: Tensor | Sequence[float] | None = None,
    *,
    opacities: Tensor | float | None = None,
    near: float = 0.0,
    far: float = math.inf,
    return_fragments: bool = False,
) -> Frame | tuple[Frame, Fragments]:
    """Renders points as discs, and composites the nearest few in each pixel. Ties in depth go by index.

    A fragment at the distance d from its disc's centre has `a = opacity * (1 - d² / r²)`. A point with a
    radius of zero or less, a negative opacity or a value that is not finite is culled and gets zero
    gradients. So a batch of clouds of several sizes is padded with radii of zero.

    Gradients reach every tensor, the camera's too. Both passes are deterministic, and neither synchronises
    with the GPU. Any tensor may have the batch axis B, and one without it is broadcast.

    Args:
        positions: `([B,] N, 3)`.
        radii: `([B,] N)` or one number, in pixels.
        features: `([B,] N, C)`, any values.
        mode: `alpha` composites front to back, `sum` adds `a * features`, and `norm` divides that by the
            sum of a.
        points_per_pixel: 1 to 1,024.
        background: `([B,] C)`, for the pixels with no fragment. To blend one in at the discs' rims, leave
            this out and add `(1 - alpha) * background` in the `alpha` mode.
        opacities: `([B,] N)` or one number, from 0 to 1. The default is 1.
        near, far: a point is rendered if `near < z <= far`.
        return_fragments: also gives the `Fragments`, whose floats have gradients.

    Returns:
        A frame with `color` `([B,] H, W, C)`, and `alpha` and `depth` `([B,] H, W)`, in float32. In every
        mode, alpha is 1 less the product of the fragments' `1 - a`.
    """
    if mode not in MODES:
        raise ValueError(f"mode: unknown compositor {mode!r}{suggestion(str(mode), MODES)}")
    slots, near = check_int("points_per_pixel", points_per_pixel, 1, MAX_SLOTS), check_float("near", near, 0)
    arrays = positions, radii, features, opacities, background
    settings = [float(MODES.index(mode))], bool(return_fragments)
    results = _RASTERIZER.render(arrays, camera, slots, near, check_float("far", far, near), *settings)
    return (Frame(*results[:3]), Fragments(*results[3:])) if return_fragments else Frame(*results[:3])
