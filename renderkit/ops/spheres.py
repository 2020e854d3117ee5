"""Soft spheres, blended as in Pulsar."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from renderkit.ops.camera import Camera
from renderkit.ops.checks import number
from renderkit.ops.frame import Frame
from renderkit.ops.native import kernels
from renderkit.ops.registry import Tensors
from renderkit.ops.surfaces import Family

GAMMA, NEAR, FAR, BACKGROUND_DEPTH = 1e-4, 0.01, 100.0, 1e-6
# 1e-5, as float32 rounds it.
_LEAST_GAMMA = 9.999999e-6
# Leaves room in float32 for the exponent's rate.
FURTHEST = 1e30

_FAMILY = Family("spheres", kernels.spheres, means_over_slots=True)


def spheres(
    positions: Tensor,
    radii: Tensor | float,
    features: Tensor,
    camera: Camera,
    opacities: Tensor | float | None = None,
    background: Tensor | Sequence[float] | None = None,
    gamma: float = GAMMA,
    near: float = NEAR,
    far: float = FAR,
    background_depth: float = BACKGROUND_DEPTH,
) -> Frame:
    """Gives each pixel the weighted mean of the background and of all the spheres that its ray hits.

    A hit weighs `o k exp(o n / gamma)`. Here o is the opacity, k falls from 1 at the sphere's centre to 0 at
    its rim, and n is the hit's place between `far` (0) and `near` (1). A sphere smaller than a pixel is drawn
    with k = 1 on the pixels within 0.75 of its centre. One with a radius of zero or less, a negative opacity
    or a value that is not finite draws nothing and gets zero gradients.

    Gradients reach every tensor, the camera's too, from every hit. Both passes repeat bit for bit, and
    neither waits for the GPU. Any tensor may have the batch axis B, and one without it serves the whole
    batch.

    Args:
        positions: `([B,] N, 3)`.
        radii: `([B,] N)` or one number, in world units.
        features: `([B,] N, C)`, any values.
        opacities: `([B,] N)` or one number, from 0 to 1. The default is 1.
        background: `([B,] C)`. Without one, the colour is premultiplied by alpha.
        gamma: from 1e-5, which is nearly a z-buffer, to 1, which is see-through. Spheres mix where they are
            within about `gamma * (far - near)` of each other. Only a large one gives outlines a gradient.
        near, far: distances from the camera's centre. A sphere is drawn, whole, if its nearest point lies
            between them.
        background_depth: the background's n, from 0 to 1.

    Returns:
        A frame with `color` `([B,] H, W, C)`, and `alpha` and `depth` `([B,] H, W)`, in float32.
    """
    arrays = positions, radii, features, opacities, background
    return Frame(*draw(arrays, camera, gamma, near, far, background_depth)[:3])


def draw(
    arrays: Sequence[Any],
    camera: Camera,
    gamma: float,
    near: float,
    far: float,
    background_depth: float,
    tracked: int = 0,
    listed: bool = False,
    true_outlines: bool = False,
) -> Tensors:
    """With `tracked`, only that many of each pixel's nearest hits get a gradient: a mean over pixels.

    `listed` adds them to the frame, with the details that csrc/spheres/settings.h names. That file also
    explains `true_outlines`.
    """
    near, far = number("near", near, 0), number("far", far)
    if not near < far <= FURTHEST:
        raise ValueError(f"far: expected a distance beyond near ({near:g}), up to {FURTHEST:g}, got {far}")
    gamma = number("gamma", gamma, _LEAST_GAMMA, 1)
    background_depth = number("background_depth", background_depth, 0, 1)
    return _FAMILY.draw(
        arrays, camera, tracked, near, far, [gamma, background_depth, float(true_outlines)], listed
    )
