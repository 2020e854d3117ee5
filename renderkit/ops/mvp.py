"""Ray marching through boxes of voxels: the mixture of volumetric primitives (Lombardi et al., 2021)."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from renderkit.errors import InputError
from renderkit.ops import raymarch
from renderkit.ops.camera import Camera, Rays, check_camera, check_matrices
from renderkit.ops.checks import TensorChecker, check_float
from renderkit.ops.frame import Frame, masked_mul
from renderkit.ops.registry import DIRECT, dispatch_route

DEFAULT_STEP, DEFAULT_FADE_SCALE, DEFAULT_FADE_EXPONENT = 1 / 256, 8.0, 8.0
# The range of scalar settings, well inside that of float32.
MIN_MAGNITUDE, MAX_MAGNITUDE = 1e-30, 1e30


class ArgumentNames(NamedTuple):
    """The caller's names for the arguments, for error messages."""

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
    step: float = DEFAULT_STEP,
    warp: Tensor | None = None,
    *,
    background: Tensor | Sequence[float] | None = None,
    fade_scale: float = DEFAULT_FADE_SCALE,
    fade_exponent: float = DEFAULT_FADE_EXPONENT,
    volume_radius: float = math.inf,
    near: float = 0.0,
    far: float = math.inf,
) -> Frame:
    """Ray-marches boxes of voxels in equal steps, accumulating opacity until it reaches 1.

    A point x has the coordinates `y = inverse_scale * (rotation.T @ (x - position))` in a box, and is inside
    if they are all between -1 and 1. There it adds the opacity `density * step * fade`, where the fade is
    `exp(-fade_scale * sum(|y| ** fade_exponent))`. Within a step the boxes go by their index. A ray may meet
    any number of them. A box that is singular or not finite, and a sample that is not finite, are left out.

    Gradients reach every tensor, the camera's or the rays' too. On CUDA their last bits vary from run to
    run, but not under `torch.use_deterministic_algorithms(True)`. A tensor without the batch axis B is
    broadcast.

    Args:
        positions: `([B,] N, 3)`.
        rotations: `([B,] N, 3, 3)`, whose columns are a box's axes.
        inverse_scales: `([B,] N, 3)`, one over the half-sizes.
        template: `([B,] N, Z, Y, X, 4)`: red, green, blue and density, used as they are. The first and the
            last voxel of an axis lie on the box's faces.
        step: in world units for a camera, and in t for rays.
        warp: `([B,] N, Z', Y', X', 3)`: where to sample the template, as (x, y, z) from -1 to 1.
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
    return render_boxes(
        boxes, camera_or_rays, step, fade_scale, fade_exponent,
        background=background, volume_radius=volume_radius, near=near, far=far,
    )  # fmt: skip


def render_boxes(
    boxes: Sequence[Any],
    camera_or_rays: Any,
    step: float,
    fade_scale: float,
    fade_exponent: float,
    *,
    background: Any = None,
    volume_radius: float = math.inf,
    near: float = 0.0,
    far: float = math.inf,
    depth_limit: Tensor | None = None,
    names: ArgumentNames = ArgumentNames(),  # noqa: B008
) -> Frame:
    """Validates and runs `mvp`. `depth_limit`, `([B,] H, W)`, is a further far plane for each pixel."""
    step = check_float(names.step, step, MIN_MAGNITUDE, MAX_MAGNITUDE)
    fade_scale = check_float(names.fade_scale, fade_scale, 0, MAX_MAGNITUDE)
    fade_exponent = check_float(names.fade_exponent, fade_exponent, 1, MAX_MAGNITUDE)
    checker = TensorChecker()
    scene = _check_boxes(checker, boxes, names)
    flat = False
    if isinstance(camera_or_rays, Camera):
        width, height, camera_model = check_camera(camera_or_rays)
        volume_radius, near, far = _check_camera_range(step, volume_radius, near, far)
        viewmats, intrinsics = check_matrices(checker, camera_or_rays)
        if depth_limit is not None:
            depth_limit = checker.check("depth_limit", depth_limit.detach(), (height, width))
        ray_source = [None, None, None, viewmats, intrinsics, depth_limit]
    else:
        if (volume_radius, near, far) != (math.inf, 0, math.inf):
            raise ValueError("volume_radius, near and far are for a camera; rays have their own spans")
        rays, flat = _check_rays(checker, camera_or_rays, names)
        (height, width), camera_model, ray_source = rays[0].shape[-3:-1], 0, [*rays, None, None, None]
    if background is not None:
        background = checker.check("background", background, (3,), move=True)
    if "B" in checker.sizes:
        ray_source = [*map(checker.expand_batch, ray_source, raymarch.RAY_SOURCE_NDIMS)]
    inputs = raymarch.MarchInputs(*scene, *ray_source)
    for_backward = dispatch_route(inputs) != DIRECT
    options = raymarch.MarchOptions(
        width, height, camera_model, step, fade_scale, fade_exponent, volume_radius, near, far, for_backward
    )
    color, alpha, depth = raymarch.march(inputs, options)
    if background is not None:
        color = color + masked_mul((1 - alpha)[..., None], background[..., None, None, :])
    if flat:
        return Frame(color.squeeze(-3), alpha.squeeze(-2), depth.squeeze(-2))
    return Frame(color, alpha, depth)


def _check_boxes(checker: TensorChecker, boxes: Sequence[Any], names: ArgumentNames) -> list[Any]:
    """Validates the boxes. They get a batch axis only if one of them has it, so views share one scene."""
    positions, rotations, inverse_scales, template, warp = boxes
    checked = [
        checker.check(names.positions, positions, ("N", 3)),
        checker.check(names.rotations, rotations, ("N", 3, 3)),
        checker.check(names.inverse_scales, inverse_scales, ("N", 3)),
        _check_grid(checker, "template", template, ("N", "Z", "Y", "X", 4)),
        None if warp is None else _check_grid(checker, "warp", warp, ("N", "Z'", "Y'", "X'", 3)),
    ]
    check_box_count(names.positions, checker.sizes["N"])
    return [*map(checker.expand_batch, checked, raymarch.BOX_NDIMS)] if "B" in checker.sizes else checked


def check_box_count(name: str, count: int) -> None:
    if count > raymarch.MAX_BOXES:
        raise InputError(f"{name}: a scene has at most {raymarch.MAX_BOXES:,} boxes")


def _check_grid(checker: TensorChecker, name: str, value: Any, axes: tuple[int | str, ...]) -> Tensor:
    grid = checker.check(name, value, axes)
    sides = grid.shape[-4:-1]
    if min(sides) < 1 or max(sides) > raymarch.MAX_GRID_SIDE:
        limit = f"1 to {raymarch.MAX_GRID_SIDE:,} voxels along each axis"
        raise ValueError(f"{name}: expected {limit}, got shape {tuple(grid.shape)}")
    return grid


def _check_rays(checker: TensorChecker, rays: Any, names: ArgumentNames) -> tuple[list[Tensor], bool]:
    """Validates the rays, and returns whether they were a flat list, which becomes an image of one row."""
    if not isinstance(rays, tuple | list) or len(rays) != len(Rays._fields):
        raise TypeError(f"camera_or_rays: expected a renderkit.ops.Camera or Rays, got {type(rays).__name__}")
    flat = getattr(rays[0], "ndim", None) == 2
    axes = ("R",) if flat else ("H", "W")
    checked = [
        checker.check(names.origins, rays[0], (*axes, 3)),
        checker.check(names.directions, rays[1], (*axes, 3)),
        checker.check(names.spans, rays[2], (*axes, 2)),
    ]
    return [array.unsqueeze(-3) for array in checked] if flat else checked, flat


def _check_camera_range(
    step: float, volume_radius: float, near: float, far: float
) -> tuple[float, float, float]:
    volume_radius, near, far = (
        check_float("volume_radius", volume_radius, 0),
        check_float("near", near, 0),
        check_float("far", far),
    )
    if not far > near:
        raise ValueError(f"far: expected a depth beyond near ({near:g}), got {far}")
    if raymarch.MAX_STEPS < 2 * math.sqrt(3) * volume_radius / step < math.inf:
        raise ValueError(
            f"step: {step:g} crosses a volume_radius of {volume_radius:g} "
            f"in over {raymarch.MAX_STEPS:,} steps"
        )
    return volume_radius, near, far
