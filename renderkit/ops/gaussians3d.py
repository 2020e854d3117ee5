"""3D Gaussian splatting (Kerbl et al., 2023): the public op, and the forms of it that scenes use."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor

from renderkit.ops.camera import Camera, check_camera
from renderkit.ops.capacity import IntersectionCapacity, check_capacity
from renderkit.ops.checks import Axes, TensorChecker, as_tensor, check_float, check_tile_limits
from renderkit.ops.frame import Frame, GeometryFrame
from renderkit.ops.gaussians3d_fused import project_and_rasterize, project_with_colors
from renderkit.ops.gaussians3d_pipeline import (
    DEPTH_COLUMN,
    NO_CAPACITY,
    NO_SH,
    OPACITY_COLUMN,
    ProjectInputs,
    ProjectOptions,
    bin_splats,
    project,
    rasterize_binned,
)
from renderkit.ops.planes import gaussian_planes, resolve_planes, surface_depth_limit
from renderkit.ops.sh import MAX_FUSED_DEGREE, check_sh_degree, insert_view_axes

# The highest SH degree that a scene may store. The op itself takes one more.
MAX_SH_DEGREE = MAX_FUSED_DEGREE
DEFAULT_NEAR, DEFAULT_FAR, DEFAULT_BLUR = 0.01, 1e10, 0.3

# The axes of the means, quats, scales, opacities, colours and SH, without the batch axis.
_UNBATCHED_NDIMS = 2, 2, 2, 1, 2, 3


@overload
def gaussians3d(
    means: Tensor,
    quats: Tensor,
    scales: Tensor,
    opacities: Tensor,
    colors: Tensor,
    camera: Camera,
    sh_degree: int | None = ...,
    background: Tensor | Sequence[float] | None = ...,
    *,
    antialiased: bool = ...,
    near: float = ...,
    far: float = ...,
    blur: float = ...,
    geometry: Literal[False] = ...,
    capacity: int | IntersectionCapacity | None = ...,
) -> Frame: ...
@overload
def gaussians3d(
    means: Tensor,
    quats: Tensor,
    scales: Tensor,
    opacities: Tensor,
    colors: Tensor,
    camera: Camera,
    sh_degree: int | None = ...,
    background: Tensor | Sequence[float] | None = ...,
    *,
    antialiased: bool = ...,
    near: float = ...,
    far: float = ...,
    blur: float = ...,
    geometry: Literal[True],
    capacity: int | IntersectionCapacity | None = ...,
) -> GeometryFrame: ...
def gaussians3d(
    means: Tensor,
    quats: Tensor,
    scales: Tensor,
    opacities: Tensor,
    colors: Tensor,
    camera: Camera,
    sh_degree: int | None = None,
    background: Tensor | Sequence[float] | None = None,
    *,
    antialiased: bool = False,
    near: float = DEFAULT_NEAR,
    far: float = DEFAULT_FAR,
    blur: float = DEFAULT_BLUR,
    geometry: bool = False,
    capacity: int | IntersectionCapacity | None = None,
) -> Frame | GeometryFrame:
    """Projects 3D Gaussians through a camera, and alpha-composites them by the depth of their means.

    A Gaussian's alpha at a pixel is `min(0.99, opacity * exp(-q / 2))`, for the squared distance q in sigmas,
    and counts from 1/255 on. A pixel stops before the Gaussian that would leave it a transmittance of 1e-4 or
    less. A Gaussian with a zero quaternion, or a value that is not finite, is culled and gets zero gradients.

    Gradients reach every tensor, the camera's too. The forward pass is deterministic, and so is the
    backward pass on the CPU. On CUDA that needs `torch.use_deterministic_algorithms(True)`. A CUDA call
    synchronises once with the GPU, unless it has a `capacity`.

    Any tensor may have the batch axis B, and one without it is broadcast. A view matrix `(B, V, 4, 4)` shows
    each scene in V views; `K` and `background` may then have that axis too, and the outputs have it.

    Args:
        means: `([B,] N, 3)`.
        quats: `([B,] N, 4)`, as (w, x, y, z), of any length from 1e-18 to 1e18.
        scales: `([B,] N, 3)`, standard deviations along the Gaussian's own axes.
        opacities: `([B,] N)`, from 0 to 1.
        colors: `([B,] N, C)`, any values. With `sh_degree`, SH coefficients `([B,] N, K, C)`, of which
            the first `(sh_degree + 1)²` give the colour `max(0, 0.5 + their sum)`. 16-bit ones are read in
            place.
        sh_degree: 0 to 4.
        background: `([B,] C)`. Without one, the colour is premultiplied by alpha.
        antialiased: scales the opacity down by as much as `blur` widens the Gaussian.
        near, far: Gaussians whose means lie outside this range of camera z are culled.
        blur: a variance in square pixels, added to each 2D covariance (gsplat's `eps2d`).
        geometry: also gives `normal` and `surface_depth`, in a `GeometryFrame`.
        capacity: the most Gaussian-tile intersections to make room for. With more, the images are NaN.

    Returns:
        A frame with `color` `([B,] H, W, C)`, and `alpha` and `depth` `([B,] H, W)`, in float32.
    """
    checker = _check_geometry(means, quats, scales, opacities)
    if sh_degree is None:
        check_not_sh(colors, checker.sizes["N"])
        degree, rgb, sh = NO_SH, checker.check("colors", colors, ("N", "C")), None
    else:
        rgb, sh = None, checker.check("colors", colors, ("N", "K", "C"), half=True)
        degree = check_sh_degree(sh_degree, checker.sizes["K"])
    options = _project_options(camera, degree, antialiased, near, far, blur)
    inputs, rgb, background = _project_inputs(checker, rgb, sh, camera, background)
    tracker = capacity if isinstance(capacity, IntersectionCapacity) else None
    size = NO_CAPACITY if capacity is None else check_capacity(tracker.capacity if tracker else capacity)

    frame: Frame | GeometryFrame
    if geometry:
        frame, intersections = _render_with_geometry(inputs, rgb, background, options, camera, size)
    else:
        *images, intersections = project_and_rasterize(inputs, rgb, background, options, size)
        frame = Frame(*images)
    if tracker:
        tracker.max_intersections.clamp_(min=intersections.to(tracker.max_intersections.device))
    return frame


class Gaussians(NamedTuple):
    """Unbatched 3D Gaussians as a scene stores them, with the base colour apart from the higher SH bands."""

    means: Tensor
    quats: Tensor
    scales: Tensor
    opacities: Tensor
    colors: Tensor
    """`(N, 3)`: the base colour."""
    sh_rest: Tensor
    """`(N, K - 1, 3)`: the SH coefficients of degree 1 and up."""
    antialiased: bool = False
    blur: float = DEFAULT_BLUR


def render_split_sh(
    gaussians: Gaussians, camera: Camera, near: float = DEFAULT_NEAR, far: float = DEFAULT_FAR
) -> Frame:
    """Renders as `gaussians3d` does, from a base colour and separate higher SH bands."""
    inputs, options = _split_sh_inputs(gaussians, camera, near, far)
    return Frame(*project_and_rasterize(inputs, None, None, options, NO_CAPACITY)[:3])


def render_geometry(sets: Sequence[Gaussians], camera: Camera, near: float, far: float) -> GeometryFrame:
    """Renders several sets of Gaussians together, each with its own settings, with their surface."""
    projected = []
    for gaussians in sets:
        inputs, options = _split_sh_inputs(gaussians, camera, near, far)
        splats, colors, *_ = project(inputs, options)
        projected.append((splats, colors, _planes(splats, inputs, _checked_camera(camera, inputs))))
    splats, colors, planes = (torch.cat(arrays, -2) for arrays in zip(*projected, strict=True))
    check_tile_limits(math.prod(splats.shape[:-2]), splats.shape[-2], options.width, options.height)
    return _rasterize_geometry(splats, colors, planes, _checked_camera(camera, inputs), NO_CAPACITY)[0]


class ProjectedGaussians:
    """Several sets of Gaussians, each projected with its own settings, and binned into tiles together."""

    def __init__(
        self, sets: Sequence[Gaussians], camera: Camera, near: float, far: float, *, grayscale: bool = False
    ) -> None:
        projected = [project(*_split_sh_inputs(gaussians, camera, near, far))[:2] for gaussians in sets]
        self.geometry, self.colors = (
            torch.cat(arrays, -2) if len(sets) > 1 else arrays[0] for arrays in zip(*projected, strict=True)
        )
        """`([B,] N, 8)` as in csrc/gaussians3d/splat.h, and `([B,] N, 3)`."""
        self.size, self.grayscale = check_camera(camera)[:2], grayscale
        check_tile_limits(math.prod(self.geometry.shape[:-2]), self.geometry.shape[-2], *self.size)
        self.tile_lists = bin_splats((self.geometry, self.colors), (*self.size, NO_CAPACITY))[0]

    def rasterize(self, depth_limit: Tensor | None = None) -> Frame:
        """Composites the splats nearer than `depth_limit`, `([B,] H, W)`, a camera z with no gradient."""
        depth_limit = None if depth_limit is None else depth_limit.detach().float().contiguous()
        color, alpha, depth = rasterize_binned(
            (self.geometry, self.colors, self.tile_lists, depth_limit), self.size
        )
        return Frame(color[..., :1] if self.grayscale else color, alpha, depth)

    def depth_range(self) -> tuple[Tensor, Tensor]:
        """The minimum and maximum camera z of the visible splats. There must be at least one Gaussian."""
        depths, opacities = (self.geometry.detach()[..., column] for column in (DEPTH_COLUMN, OPACITY_COLUMN))
        return depths.where(opacities > 0, math.inf).min(), depths.where(opacities > 0, -math.inf).max()


def check_not_sh(colors: Any, count: int) -> None:
    """Raises if `colors` looks like SH coefficients, which would otherwise be read as a batch."""
    shape = list(getattr(colors, "shape", ()))
    if len(shape) == 3 and shape[0] == count != shape[1]:
        raise ValueError(f"colors: {tuple(shape)} is the shape of SH coefficients, which need sh_degree")


def _render_with_geometry(
    inputs: ProjectInputs, colors: Tensor | None, background: Tensor | None, options: ProjectOptions,
    camera: Camera, capacity: int,
) -> tuple[GeometryFrame, Tensor]:  # fmt: skip
    (splats, colors), camera = project_with_colors(inputs, colors, options), _checked_camera(camera, inputs)
    is_finite = colors.isfinite().all(-1, keepdim=True)
    splats = splats.where(insert_view_axes(is_finite, 2, inputs.viewmats), 0)  # which culls the others
    planes = _planes(splats, inputs, camera)
    frame, intersections = _rasterize_geometry(splats, colors.where(is_finite, 0), planes, camera, capacity)
    if background is not None:
        frame = frame._replace(
            color=frame.color + (1 - frame.alpha[..., None]) * background[..., None, None, :]
        )
    if capacity != NO_CAPACITY:
        frame = GeometryFrame(*[image.masked_fill(intersections > capacity, math.nan) for image in frame])
    return frame, intersections


def _rasterize_geometry(
    splats: Tensor, colors: Tensor, planes: Tensor, camera: Camera, capacity: int
) -> tuple[GeometryFrame, Tensor]:
    """Blends the colours, and then the planes of the splats that are not far behind each pixel's depth.

    It also returns the intersections, as `bin_splats` does.
    """
    size = check_camera(camera)[:2]
    lists, intersections = bin_splats((splats, colors), (*size, capacity))
    frame = Frame(*rasterize_binned((splats, colors, lists, None), size))
    blended, _, depth = rasterize_binned((splats, planes, lists, surface_depth_limit(frame.depth)), size)
    return GeometryFrame(*frame, *resolve_planes(blended, depth, camera)), intersections


def _planes(splats: Tensor, inputs: ProjectInputs, camera: Camera) -> Tensor:
    assert inputs.quats is not None
    means, quats, scales = (
        insert_view_axes(array, 2, inputs.viewmats) for array in (inputs.means, inputs.quats, inputs.scales)
    )
    return gaussian_planes(means, quats, scales, splats[..., OPACITY_COLUMN] > 0, camera)


def _checked_camera(camera: Camera, inputs: ProjectInputs) -> Camera:
    return camera._replace(viewmat=inputs.viewmats, K=inputs.intrinsics)


def _check_geometry(means: Tensor, quats: Tensor, scales: Tensor, opacities: Tensor) -> TensorChecker:
    checker = TensorChecker()
    checker.check("means", means, ("N", 3))
    checker.check("quats", quats, ("N", 4))
    checker.check("scales", scales, ("N", 3))
    checker.check("opacities", opacities, ("N",))
    return checker


def _project_options(
    camera: Camera, degree: int, antialiased: bool, near: float, far: float, blur: float
) -> ProjectOptions:
    near = check_float("near", near)
    far, blur = check_float("far", far, minimum=near), check_float("blur", blur, minimum=0)
    return ProjectOptions(*check_camera(camera), degree, bool(antialiased), near, far, blur)


def _project_inputs(
    checker: TensorChecker, colors: Tensor | None, sh: Tensor | None, camera: Camera, background: Any = None
) -> tuple[ProjectInputs, Tensor | None, Tensor | None]:
    """Returns the projection's inputs, the plain colours if there is no SH, and the background."""
    gaussians: list[Any] = [*checker.tensors[:4], colors, sh]
    if "B" in checker.sizes:  # several scenes, and not just several views of one
        gaussians = [*map(checker.expand_batch, gaussians, _UNBATCHED_NDIMS)]
    means, quats, scales, opacities, colors, sh = gaussians
    base_colors, rgb = (None, colors) if sh is None else (colors, None)
    viewmats, intrinsics, background = _check_views(checker, camera, background)
    check_tile_limits(math.prod(viewmats.shape[:-2]), checker.sizes["N"], camera.width, camera.height)
    inputs = ProjectInputs(means, quats, scales, opacities, base_colors, sh, viewmats, intrinsics)
    return inputs, rgb, background


def _check_views(checker: TensorChecker, camera: Camera, background: Any) -> list[Any]:
    """The view matrices, intrinsics and backgrounds, each with all the images' axes: none, B, or B and V."""

    def check(name: str, value: Any, axes: Axes) -> Tensor:
        value = value if isinstance(value, Tensor) else as_tensor(name, value, allowed=True)
        has_views = value.ndim == len(axes) + 2
        return checker.check(name, value, ("V", *axes) if has_views else axes, move=True)

    arrays: list[Any] = [
        check("camera.viewmat", camera.viewmat, (4, 4)),
        check("camera.K", camera.K, (3, 3)),
        None if background is None else check("background", background, ("C",)),
    ]
    if "B" not in checker.sizes:
        return arrays
    arrays = [*map(checker.expand_batch, arrays, (2, 2, 1))]
    if "V" in checker.sizes:
        for index, ndim in enumerate((3, 3, 2)):
            if (array := arrays[index]) is not None and array.ndim == ndim:
                arrays[index] = array[:, None].expand(-1, checker.sizes["V"], *array.shape[1:]).contiguous()
    return arrays


def _split_sh_inputs(
    gaussians: Gaussians, camera: Camera, near: float, far: float
) -> tuple[ProjectInputs, ProjectOptions]:
    checker = _check_geometry(*gaussians[:4])
    colors = checker.check("colors", gaussians.colors, ("N", 3))
    sh = checker.check("harmonics", gaussians.sh_rest, ("N", "K", 3))
    degree = (0, 3, 8, 15).index(checker.sizes["K"])
    options = _project_options(camera, degree, gaussians.antialiased, near, far, gaussians.blur)
    return _project_inputs(checker, colors, sh, camera)[0], options
