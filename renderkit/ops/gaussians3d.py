"""3D Gaussian splatting (Kerbl et al., 2023): the public op, and the forms of it that scenes use."""

import math
import operator
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor

from renderkit.ops.camera import Camera, check_camera, check_matrices
from renderkit.ops.checks import TensorChecker, check_float, check_tile_limits
from renderkit.ops.frame import Frame, GeometryFrame
from renderkit.ops.gaussians3d_pipeline import (
    DEPTH_COLUMN,
    NO_SH,
    OPACITY_COLUMN,
    ProjectInputs,
    ProjectOptions,
    bin_splats,
    project,
    project_and_rasterize,
    rasterize_binned,
)
from renderkit.ops.planes import gaussian_planes, resolve_planes, surface_depth_limit

MAX_SH_DEGREE = 3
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
) -> Frame | GeometryFrame:
    """Projects 3D Gaussians through a camera, and alpha-composites them by the depth of their means.

    A Gaussian's alpha at a pixel is `min(0.99, opacity * exp(-q / 2))`, for the squared distance q in sigmas,
    and counts from 1/255 on. A pixel stops before the Gaussian that would leave it a transmittance of 1e-4 or
    less. A Gaussian with a zero quaternion, or a value that is not finite, is culled and gets zero gradients.

    Gradients reach every tensor, the camera's too. The forward pass is deterministic, and so is the
    backward pass on the CPU. On CUDA that needs `torch.use_deterministic_algorithms(True)`. A CUDA call
    synchronises once with the GPU.

    Any tensor may have the batch axis B, and one without it is broadcast.

    Args:
        means: `([B,] N, 3)`.
        quats: `([B,] N, 4)`, as (w, x, y, z), of any length from 1e-18 to 1e18.
        scales: `([B,] N, 3)`, standard deviations along the Gaussian's own axes.
        opacities: `([B,] N)`, from 0 to 1.
        colors: `([B,] N, C)`, any values. With `sh_degree`, SH coefficients `([B,] N, K, 3)`, of which
            the first `(sh_degree + 1)²` give the colour `max(0, 0.5 + their sum)`.
        sh_degree: 0 to 3.
        background: `([B,] C)`. Without one, the colour is premultiplied by alpha.
        antialiased: scales the opacity down by as much as `blur` widens the Gaussian.
        near, far: Gaussians whose means lie outside this range of camera z are culled.
        blur: a variance in square pixels, added to each 2D covariance (gsplat's `eps2d`).
        geometry: also gives `normal` and `surface_depth`, in a `GeometryFrame`.

    Returns:
        A frame with `color` `([B,] H, W, C)`, and `alpha` and `depth` `([B,] H, W)`, in float32.
    """
    checker = _check_geometry(means, quats, scales, opacities)
    if sh_degree is None:
        check_not_sh(colors, checker.sizes["N"])
        degree, rgb, sh = NO_SH, checker.check("colors", colors, ("N", "C")), None
    else:
        rgb, sh = None, checker.check("colors", colors, ("N", "K", 3))
        degree = check_sh_degree(sh_degree, checker.sizes["K"])
    options = _project_options(camera, degree, antialiased, near, far, blur)
    inputs, rgb = _project_inputs(checker, rgb, sh, camera)
    if background is not None:
        channels = "C" if sh is None else 3
        background = checker.check("background", background, (channels,), move=True)
    if "B" in checker.sizes:
        inputs = _with_batched_cameras(checker, inputs)
    check_tile_limits(checker.sizes.get("B", 1), checker.sizes["N"], options.width, options.height)
    background = checker.expand_batch(background, 1)
    if not geometry:
        return Frame(*project_and_rasterize(inputs, rgb, background, options))
    splats, sh_colors, *_ = project(inputs, options)
    colors, camera = sh_colors if rgb is None else rgb, _checked_camera(camera, inputs)
    is_finite = colors.isfinite().all(-1, keepdim=True)
    splats = splats.where(is_finite, 0)  # which culls the others
    frame = _rasterize_geometry(splats, colors.where(is_finite, 0), _planes(splats, inputs, camera), camera)
    if background is None:
        return frame
    return frame._replace(color=frame.color + (1 - frame.alpha[..., None]) * background[..., None, None, :])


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
    return Frame(*project_and_rasterize(inputs, None, None, options))


def render_geometry(sets: Sequence[Gaussians], camera: Camera, near: float, far: float) -> GeometryFrame:
    """Renders several sets of Gaussians together, each with its own settings, with their surface."""
    projected = []
    for gaussians in sets:
        inputs, options = _split_sh_inputs(gaussians, camera, near, far)
        splats, colors, *_ = project(inputs, options)
        projected.append((splats, colors, _planes(splats, inputs, _checked_camera(camera, inputs))))
    splats, colors, planes = (torch.cat(arrays, -2) for arrays in zip(*projected, strict=True))
    check_tile_limits(math.prod(splats.shape[:-2]), splats.shape[-2], options.width, options.height)
    return _rasterize_geometry(splats, colors, planes, _checked_camera(camera, inputs))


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
        (self.tile_lists,) = bin_splats((self.geometry, self.colors), self.size)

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


def check_sh_degree(sh_degree: Any, coefficients: int) -> int:
    """Returns the SH degree as an int, having checked that there are enough coefficients for it."""
    try:
        degree = operator.index(sh_degree)
    except TypeError:
        raise TypeError(f"sh_degree: expected a whole number or None, got {sh_degree!r}") from None
    if not 0 <= degree <= MAX_SH_DEGREE:
        raise ValueError(f"sh_degree: expected 0 to {MAX_SH_DEGREE}, got {degree}")
    if coefficients < (degree + 1) ** 2:
        raise ValueError(
            f"colors: degree {degree} needs {(degree + 1) ** 2} coefficients, got {coefficients}"
        )
    return degree


def check_not_sh(colors: Any, count: int) -> None:
    """Raises if `colors` looks like SH coefficients, which would otherwise be read as a batch."""
    shape = list(getattr(colors, "shape", ()))
    if len(shape) == 3 and shape[0] == count != shape[1]:
        raise ValueError(f"colors: {tuple(shape)} is the shape of SH coefficients, which need sh_degree")


def _rasterize_geometry(splats: Tensor, colors: Tensor, planes: Tensor, camera: Camera) -> GeometryFrame:
    """Blends the colours, and then the planes of the splats that are not far behind each pixel's depth."""
    size = check_camera(camera)[:2]
    (lists,) = bin_splats((splats, colors), size)
    frame = Frame(*rasterize_binned((splats, colors, lists, None), size))
    blended, _, depth = rasterize_binned((splats, planes, lists, surface_depth_limit(frame.depth)), size)
    return GeometryFrame(*frame, *resolve_planes(blended, depth, camera))


def _planes(splats: Tensor, inputs: ProjectInputs, camera: Camera) -> Tensor:
    assert inputs.quats is not None
    return gaussian_planes(inputs.means, inputs.quats, inputs.scales, splats[..., OPACITY_COLUMN] > 0, camera)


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
    checker: TensorChecker, colors: Tensor | None, sh: Tensor | None, camera: Camera
) -> tuple[ProjectInputs, Tensor | None]:
    """Returns the projection's inputs, and the colours for the rasteriser if there is no SH."""
    gaussians: list[Any] = [*checker.tensors[:4], colors, sh]
    if "B" in checker.sizes:  # several scenes, and not just several views of one
        gaussians = [*map(checker.expand_batch, gaussians, _UNBATCHED_NDIMS)]
    means, quats, scales, opacities, colors, sh = gaussians
    base_colors, rgb = (None, colors) if sh is None else (colors, None)
    return ProjectInputs(
        means, quats, scales, opacities, base_colors, sh, *check_matrices(checker, camera)
    ), rgb


def _with_batched_cameras(checker: TensorChecker, inputs: ProjectInputs) -> ProjectInputs:
    viewmats, intrinsics = (
        checker.expand_batch(inputs.viewmats, 2),
        checker.expand_batch(inputs.intrinsics, 2),
    )
    return inputs._replace(viewmats=viewmats, intrinsics=intrinsics)


def _split_sh_inputs(
    gaussians: Gaussians, camera: Camera, near: float, far: float
) -> tuple[ProjectInputs, ProjectOptions]:
    checker = _check_geometry(*gaussians[:4])
    colors = checker.check("colors", gaussians.colors, ("N", 3))
    sh = checker.check("harmonics", gaussians.sh_rest, ("N", "K", 3))
    degree = (0, 3, 8, 15).index(checker.sizes["K"])
    options = _project_options(camera, degree, gaussians.antialiased, near, far, gaussians.blur)
    inputs, _ = _project_inputs(checker, colors, sh, camera)
    check_tile_limits(checker.sizes.get("B", 1), checker.sizes["N"], options.width, options.height)
    return _with_batched_cameras(checker, inputs), options
