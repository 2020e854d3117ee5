"""The rasteriser call of GSASR (Chen et al., 2025), which does super-resolution with 2D Gaussians."""

import math
from collections.abc import Sequence

from torch import Tensor

from renderkit.ops.checks import check_image_side, check_primitive_arrays
from renderkit.ops.gaussians2d import gaussians2d_op

__all__ = ["gaussiansplatting_render"]

# The original has no cut-off. At 5 sigmas the weight is under 4e-6.
_CUTOFF = 5.0


def gaussiansplatting_render(
    sigmas: Tensor,
    coords: Tensor,
    colors: Tensor,
    image_size: Sequence[int] | Tensor,
    dmax: float | None = None,
) -> Tensor:
    """Renders the sum of Gaussians, in units that put the centres of the corner pixels at ±1.

    Args:
        sigmas: `([B,] N, 3)`, as (sigma x, sigma y, correlation).
        coords: `([B,] N, 2)`, as (x, y).
        colors: `([B,] N, C)`.
        image_size: begins with (height, width), each at least 2.
        dmax: a Gaussian reaches no further than this along x or y.

    Returns:
        `([B,] height, width, C)`, float32.
    """
    tensors = check_primitive_arrays(coords=(coords, 2), sigmas=(sigmas, 3), colors=(colors, None))
    size = image_size.tolist() if isinstance(image_size, Tensor) else image_size
    if len(size) < 2:
        raise ValueError(f"image_size: expected (height, width), got {image_size}")
    height, width = (check_image_side("image_size", int(pixels), minimum=2) for pixels in size[:2])
    window = math.inf if dmax is None else float(dmax)
    if not window >= 0:
        raise ValueError(f"dmax: expected a distance of zero or more, got {dmax}")
    return gaussians2d_op(tensors, (width, height, _CUTOFF, True, window))[0]
