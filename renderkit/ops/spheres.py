"""Soft spheres, blended as in Pulsar."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from renderkit.ops.camera import Camera
from renderkit.ops.checks import check_float
from renderkit.ops.frame import Frame
from renderkit.ops.native import kernels
from renderkit.ops.registry import Tensors
from renderkit.ops.unsorted_raster import UnsortedRasterizer

DEFAULT_GAMMA, DEFAULT_NEAR, DEFAULT_FAR, DEFAULT_BACKGROUND_DEPTH = 1e-4, 0.01, 100.0, 1e-6
# 1e-5, as float32 rounds it.
_MIN_GAMMA = 9.999999e-6
# Keeps the exponent's scale, 1 / (gamma * (far - near)), within float32.
MAX_FAR = 1e30

_RASTERIZER = UnsortedRasterizer("spheres", kernels.spheres, average_grads=True)


def spheres(
    positions: Tensor,
    radii: Tensor | float,
    features: Tensor,
    camera: Camera,
    opacities: Tensor | float | None = None,
    background: Tensor | Sequence[float] | None = None,
    gamma: float = DEFAULT_GAMMA,
    near: float = DEFAULT_NEAR,
    far: float = DEFAULT_FAR,
    background_depth: float = DEFAULT_BACKGROUND_DEPTH,
) -> Frame:
    """Renders spheres: a pixel is the weighted mean of the background and of every sphere that its ray hits.

    A hit weighs `o k exp(o n / gamma)`. Here o is the opacity, k falls from 1 at the sphere's centre to 0 at
    its rim, and n is the hit's normalised depth, from 0 at `far` to 1 at `near`. A sphere smaller than a
    pixel has k = 1 on the pixels within 0.75 of its centre. One with a radius of zero or less, a negative
    opacity or a value that is not finite is culled and gets zero gradients.

    Gradients reach every tensor, the camera's too, from every hit. Both passes are deterministic, and
    neither synchronises with the GPU. Any tensor may have the batch axis B, and one without it is broadcast.

    Args:
        positions: `([B,] N, 3)`.
        radii: `([B,] N)` or one number, in world units.
        features: `([B,] N, C)`, any values.
        opacities: `([B,] N)` or one number, from 0 to 1. The default is 1.
        background: `([B,] C)`. Without one, the colour is premultiplied by alpha.
        gamma: from 1e-5, which is nearly a z-buffer, to 1, which is see-through. Spheres mix where they are
            within about `gamma * (far - near)` of each other. Only a large one gives silhouettes a gradient.
        near, far: distances from the camera's centre. A sphere is rendered, whole, if its nearest point
            lies between them.
        background_depth: the background's n, from 0 to 1.

    Returns:
        A frame with `color` `([B,] H, W, C)`, and `alpha` and `depth` `([B,] H, W)`, in float32.
    """
    arrays = positions, radii, features, opacities, background
    return Frame(*render_spheres(arrays, camera, gamma, near, far, background_depth)[:3])


def render_spheres(
    arrays: Sequence[Any],
    camera: Camera,
    gamma: float,
    near: float,
    far: float,
    background_depth: float,
    n_track: int = 0,
    return_hits: bool = False,
    exact_silhouettes: bool = False,
) -> Tensors:
    """Validates and runs `spheres`, with the options that Pulsar's interface and scenes need.

    With `n_track`, only that many of each pixel's nearest hits get a gradient, averaged over those pixels.
    `return_hits` appends their indices and depths to the frame, and the per-pixel details that
    csrc/spheres/settings.h names. That file also explains `exact_silhouettes`.
    """
    near, far = check_float("near", near, 0), check_float("far", far)
    if not near < far <= MAX_FAR:
        raise ValueError(f"far: expected a distance beyond near ({near:g}), up to {MAX_FAR:g}, got {far}")
    gamma = check_float("gamma", gamma, _MIN_GAMMA, 1)
    background_depth = check_float("background_depth", background_depth, 0, 1)
    return _RASTERIZER.render(
        arrays, camera, n_track, near, far, [gamma, background_depth, float(exact_silhouettes)], return_hits
    )
