"""Ray marching through boxes of voxels: the mixture of volumetric primitives (Lombardi et al., 2021)."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from renderkit.errors import InputError
from renderkit.ops import marching
from renderkit.ops.camera import Camera, Rays, check_camera, take_matrices
from renderkit.ops.checks import Arguments, number
from renderkit.ops.frame import Frame, weighted
from renderkit.ops.registry import DIRECT, route_of

STEP, FADE_SCALE, FADE_EXPONENT = 1 / 256, 8.0, 8.0
# What float32 holds with room to spare.
SMALLEST, LARGEST = 1e-30, 1e30


class Names(NamedTuple):
    """What the caller calls the arguments, for messages."""

    positions: str = "positions"
    rotations: str = "rotations"
    inverse_scales: str = "inverse_scales"
    origins: str = "rays.origins"
    directions: str = "rays.directions"
    spans: str = "rays.spans"
    step: str = "step"
    fade_scale: str = "fade_scale"
    fade_exponent: str = "fade_exponent"


def mvp(
    positions: Tensor,
    rotations: Tensor,
    inverse_scales: Tensor,
    template: Tensor,
    camera_or_rays: Camera | Rays | tuple[Tensor, Tensor, Tensor],
    step: float = STEP,
    warp: Tensor | None = None,
    *,
    background: Tensor | Sequence[float] | None = None,
    fade_scale: float = FADE_SCALE,
    fade_exponent: float = FADE_EXPONENT,
    volume_radius: float = math.inf,
    near: float = 0.0,
    far: float = math.inf,
) -> Frame:
    """Adds up opacity along each ray, in equal steps, until it reaches 1.

    A point x has the coordinates `y = inverse_scale * (rotation.T @ (x - position))` in a box, and is inside
    if they are all between -1 and 1. There it adds the opacity `density * step * fade`, where the fade is
    `exp(-fade_scale * sum(|y| ** fade_exponent))`. Within a step the boxes go by their index. A ray may meet
    any number of them. A box that is singular or not finite, and a sample that is not finite, are left out.

    Gradients reach every tensor, the camera's or the rays' too. On CUDA their last bits vary from run to
    run, but not under `torch.use_deterministic_algorithms(True)`. A tensor without the batch axis B serves
    the whole batch.

    Args:
        positions: `([B,] N, 3)`.
        rotations: `([B,] N, 3, 3)`, whose columns are a box's axes.
        inverse_scales: `([B,] N, 3)`, one over the half-sizes.
        template: `([B,] N, Z, Y, X, 4)`: red, green, blue and density, used as they are. The first and the
            last voxel of an axis lie on the box's faces.
        step: in world units for a camera, and in t for rays.
        warp: `([B,] N, Z', Y', X', 3)`: where to look in the template, as (x, y, z) from -1 to 1.
        background: `([B,] 3)`. Without one, the colour is premultiplied by alpha.
        volume_radius: if it is finite, a camera sees only the cube of this half-size about the origin, and
            steps count from where a ray enters that, as in the authors' code. Otherwise they count from
            the camera.
        near, far: a camera takes only the samples between these camera z.

    Returns:
        A frame with `color` `([B,] H, W, 3)`, and `alpha` and `depth` `([B,] H, W)`, in float32. For rays,
        the depth is the expected t.
    """
    boxes = positions, rotations, inverse_scales, template, warp
    return draw(
        boxes, camera_or_rays, step, fade_scale, fade_exponent,
        background=background, volume_radius=volume_radius, near=near, far=far,
    )  # fmt: skip


def draw(
    boxes: Sequence[Any],
    sight: Any,
    step: float,
    fade_scale: float,
    fade_exponent: float,
    *,
    background: Any = None,
    volume_radius: float = math.inf,
    near: float = 0.0,
    far: float = math.inf,
    limit: Tensor | None = None,
    names: Names = Names(),  # noqa: B008
) -> Frame:
    """`limit`, `([B,] H, W)`, is a further `far` for each of a camera's pixels."""
    step = number(names.step, step, SMALLEST, LARGEST)
    fade_scale = number(names.fade_scale, fade_scale, 0, LARGEST)
    fade_exponent = number(names.fade_exponent, fade_exponent, 1, LARGEST)
    arguments = Arguments()
    scene = _take_boxes(arguments, boxes, names)
    flat = False
    if isinstance(sight, Camera):
        width, height, lens = check_camera(sight)
        volume_radius, near, far = _camera_range(step, volume_radius, near, far)
        viewmats, intrinsics = take_matrices(arguments, sight)
        if limit is not None:
            limit = arguments.take("limit", limit.detach(), (height, width))
        seen_by = [None, None, None, viewmats, intrinsics, limit]
    else:
        if (volume_radius, near, far) != (math.inf, 0, math.inf):
            raise ValueError("volume_radius, near and far are for a camera; rays have their own spans")
        rays, flat = _take_rays(arguments, sight, names)
        (height, width), lens, seen_by = rays[0].shape[-3:-1], 0, [*rays, None, None, None]
    if background is not None:
        background = arguments.take("background", background, (3,), move=True)
    if "B" in arguments.sizes:
        seen_by = [*map(arguments.batched, seen_by, marching.SIGHT_AXES)]
    inputs = marching.Inputs(*scene, *seen_by)
    for_backward = route_of(inputs) != DIRECT
    options = marching.Options(
        width, height, lens, step, fade_scale, fade_exponent, volume_radius, near, far, for_backward
    )
    color, alpha, depth = marching.march(inputs, options)
    if background is not None:
        color = color + weighted((1 - alpha)[..., None], background[..., None, None, :])
    if flat:
        return Frame(color.squeeze(-3), alpha.squeeze(-2), depth.squeeze(-2))
    return Frame(color, alpha, depth)


def _take_boxes(arguments: Arguments, boxes: Sequence[Any], names: Names) -> list[Any]:
    """They have the batch axis only if one of them had: several views of one scene do not copy it."""
    positions, rotations, inverse_scales, template, warp = boxes
    taken = [
        arguments.take(names.positions, positions, ("N", 3)),
        arguments.take(names.rotations, rotations, ("N", 3, 3)),
        arguments.take(names.inverse_scales, inverse_scales, ("N", 3)),
        _take_grid(arguments, "template", template, ("N", "Z", "Y", "X", 4)),
        None if warp is None else _take_grid(arguments, "warp", warp, ("N", "Z'", "Y'", "X'", 3)),
    ]
    check_box_count(names.positions, arguments.sizes["N"])
    return [*map(arguments.batched, taken, marching.BOX_AXES)] if "B" in arguments.sizes else taken


def check_box_count(name: str, count: int) -> None:
    if count > marching.MOST_BOXES:
        raise InputError(f"{name}: a scene has at most {marching.MOST_BOXES:,} boxes")


def _take_grid(arguments: Arguments, name: str, value: Any, axes: tuple[int | str, ...]) -> Tensor:
    grid = arguments.take(name, value, axes)
    sides = grid.shape[-4:-1]
    if min(sides) < 1 or max(sides) > marching.LONGEST_AXIS:
        limit = f"1 to {marching.LONGEST_AXIS:,} voxels along each axis"
        raise ValueError(f"{name}: expected {limit}, got shape {tuple(grid.shape)}")
    return grid


def _take_rays(arguments: Arguments, rays: Any, names: Names) -> tuple[list[Tensor], bool]:
    """Also says whether they were a plain list, which is then taken as one row."""
    if not isinstance(rays, tuple | list) or len(rays) != len(Rays._fields):
        raise TypeError(f"camera_or_rays: expected a renderkit.ops.Camera or Rays, got {type(rays).__name__}")
    flat = getattr(rays[0], "ndim", None) == 2
    axes = ("R",) if flat else ("H", "W")
    taken = [
        arguments.take(names.origins, rays[0], (*axes, 3)),
        arguments.take(names.directions, rays[1], (*axes, 3)),
        arguments.take(names.spans, rays[2], (*axes, 2)),
    ]
    return [array.unsqueeze(-3) for array in taken] if flat else taken, flat


def _camera_range(step: float, volume_radius: float, near: float, far: float) -> tuple[float, float, float]:
    volume_radius, near, far = (
        number("volume_radius", volume_radius, 0),
        number("near", near, 0),
        number("far", far),
    )
    if not far > near:
        raise ValueError(f"far: expected a depth beyond near ({near:g}), got {far}")
    if marching.MOST_STEPS < 2 * math.sqrt(3) * volume_radius / step < math.inf:
        raise ValueError(
            f"step: {step:g} crosses a volume_radius of {volume_radius:g} "
            f"in over {marching.MOST_STEPS:,} steps"
        )
    return volume_radius, near, far
