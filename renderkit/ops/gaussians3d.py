"""3D Gaussians, blended front to back."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from renderkit.ops.camera import Camera, check_camera, take_matrices
from renderkit.ops.checks import Arguments, check_tiles, number
from renderkit.ops.frame import Frame
from renderkit.ops.splatting import (
    DEPTH_COLUMN,
    OPACITY_COLUMN,
    PLAIN,
    ProjectOptions,
    Sources,
    blend_listed,
    draw,
    project,
    tile_lists,
)

MAX_DEGREE = 3
NEAR, FAR, BLUR = 0.01, 1e10, 0.3

# Of the means, quats, scales, opacities, colours and harmonics.
_OWN_AXES = 2, 2, 2, 1, 2, 3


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
    near: float = NEAR,
    far: float = FAR,
    blur: float = BLUR,
) -> Frame:
    """Projects Gaussians through a camera, and blends them in the order of their means' depths.

    A Gaussian's alpha at a pixel is `min(0.99, opacity * exp(-q / 2))`, for the squared distance q in sigmas,
    and counts from 1/255 on. A pixel stops before the Gaussian that would leave it a transmittance of 1e-4 or
    less. A Gaussian with a zero quaternion, or a value that is not finite, draws nothing and gets zero
    gradients.

    Gradients reach every tensor, the camera's too. The forward pass repeats bit for bit, and so does the
    backward pass on the CPU. On CUDA it does under `torch.use_deterministic_algorithms(True)`. There the
    call waits once for the GPU.

    Any tensor may have the batch axis B, and one without it serves the whole batch.

    Args:
        means: `([B,] N, 3)`.
        quats: `([B,] N, 4)`, as (w, x, y, z), of any length from 1e-18 to 1e18.
        scales: `([B,] N, 3)`, standard deviations along the Gaussian's own axes.
        opacities: `([B,] N)`, from 0 to 1.
        colors: `([B,] N, C)`, any values. With `sh_degree`, spherical harmonics `([B,] N, K, 3)`, of which
            the first `(sh_degree + 1)²` give the colour `max(0, 0.5 + their sum)`.
        sh_degree: 0 to 3.
        background: `([B,] C)`. Without one, the colour is premultiplied by alpha.
        antialiased: dims a Gaussian by as much as `blur` widens it.
        near, far: Gaussians whose means lie outside this range of camera z are culled.
        blur: a variance in square pixels, added to each Gaussian's in the picture.

    Returns:
        A frame with `color` `([B,] H, W, C)`, and `alpha` and `depth` `([B,] H, W)`, in float32.
    """
    arguments = _geometry(means, quats, scales, opacities)
    if sh_degree is None:
        check_not_harmonics(colors, arguments.sizes["N"])
        degree, plain, harmonics = PLAIN, arguments.take("colors", colors, ("N", "C")), None
    else:
        plain, harmonics = None, arguments.take("colors", colors, ("N", "K", 3))
        degree = check_degree(sh_degree, arguments.sizes["K"])
    options = _options(camera, degree, antialiased, near, far, blur)
    sources, plain = _sources(arguments, plain, harmonics, camera)
    if background is not None:
        channels = "C" if harmonics is None else 3
        background = arguments.take("background", background, (channels,), move=True)
    if "B" in arguments.sizes:
        sources = _with_batched_cameras(arguments, sources)
    check_tiles(arguments.sizes.get("B", 1), arguments.sizes["N"], options.width, options.height)
    return Frame(*draw(sources, plain, arguments.batched(background, 1), options))


class Gaussians(NamedTuple):
    """Gaussians as a scene keeps them, with no batch axis."""

    means: Tensor
    quats: Tensor
    scales: Tensor
    opacities: Tensor
    colors: Tensor
    """`(N, 3)`: the base colour."""
    harmonics: Tensor
    """`(N, K - 1, 3)`: the coefficients above it."""
    antialiased: bool = False
    blur: float = BLUR


def draw_split(gaussians: Gaussians, camera: Camera, near: float = NEAR, far: float = FAR) -> Frame:
    """As `gaussians3d`, for a base colour and harmonics that are kept apart."""
    sources, options = _split_sources(gaussians, camera, near, far)
    return Frame(*draw(sources, None, None, options))


class ProjectedGaussians:
    """Several sets of Gaussians, each projected with its own settings, to be blended together."""

    def __init__(
        self, sets: Sequence[Gaussians], camera: Camera, near: float, far: float, *, grey: bool = False
    ) -> None:
        projected = [project(*_split_sources(gaussians, camera, near, far))[:2] for gaussians in sets]
        self.geometry, self.colors = (
            torch.cat(arrays, -2) if len(sets) > 1 else arrays[0] for arrays in zip(*projected, strict=True)
        )
        """`([B,] N, 8)` as in csrc/gaussians3d/splat.h, and `([B,] N, 3)`."""
        self.size, self.grey = check_camera(camera)[:2], grey
        check_tiles(math.prod(self.geometry.shape[:-2]), self.geometry.shape[-2], *self.size)
        (self.tile_lists,) = tile_lists((self.geometry, self.colors), self.size)

    def rasterize(self, limit: Tensor | None = None) -> Frame:
        """Blends those whose camera z is under `limit`, `([B,] H, W)`, which gets no gradient."""
        limit = None if limit is None else limit.detach().float().contiguous()
        color, alpha, depth = blend_listed((self.geometry, self.colors, self.tile_lists, limit), self.size)
        return Frame(color[..., :1] if self.grey else color, alpha, depth)

    def depth_range(self) -> tuple[Tensor, Tensor]:
        """The least and the greatest camera z of those in view. There must be a Gaussian."""
        depths, opacities = (self.geometry.detach()[..., column] for column in (DEPTH_COLUMN, OPACITY_COLUMN))
        return depths.where(opacities > 0, math.inf).min(), depths.where(opacities > 0, -math.inf).max()


def check_degree(sh_degree: Any, coefficients: int) -> int:
    try:
        degree = operator.index(sh_degree)
    except TypeError:
        raise TypeError(f"sh_degree: expected a whole number or None, got {sh_degree!r}") from None
    if not 0 <= degree <= MAX_DEGREE:
        raise ValueError(f"sh_degree: expected 0 to {MAX_DEGREE}, got {degree}")
    if coefficients < (degree + 1) ** 2:
        raise ValueError(
            f"colors: degree {degree} needs {(degree + 1) ** 2} coefficients, got {coefficients}"
        )
    return degree


def check_not_harmonics(colors: Any, count: int) -> None:
    shape = list(getattr(colors, "shape", ()))
    if len(shape) == 3 and shape[0] == count != shape[1]:
        raise ValueError(f"colors: {tuple(shape)} is the shape of harmonics, which need sh_degree")


def _geometry(means: Tensor, quats: Tensor, scales: Tensor, opacities: Tensor) -> Arguments:
    arguments = Arguments()
    arguments.take("means", means, ("N", 3))
    arguments.take("quats", quats, ("N", 4))
    arguments.take("scales", scales, ("N", 3))
    arguments.take("opacities", opacities, ("N",))
    return arguments


def _options(
    camera: Camera, degree: int, antialiased: bool, near: float, far: float, blur: float
) -> ProjectOptions:
    near = number("near", near)
    far, blur = number("far", far, least=near), number("blur", blur, least=0)
    return ProjectOptions(*check_camera(camera), degree, bool(antialiased), near, far, blur)


def _sources(
    arguments: Arguments, colors: Tensor | None, harmonics: Tensor | None, camera: Camera
) -> tuple[Sources, Tensor | None]:
    """What projection takes, and the plain colours if there are no harmonics."""
    gaussians: list[Any] = [*arguments.taken[:4], colors, harmonics]
    if "B" in arguments.sizes:  # several scenes, and not just several views of one
        gaussians = [*map(arguments.batched, gaussians, _OWN_AXES)]
    means, quats, scales, opacities, colors, harmonics = gaussians
    bases, plain = (None, colors) if harmonics is None else (colors, None)
    return Sources(
        means, quats, scales, opacities, bases, harmonics, *take_matrices(arguments, camera)
    ), plain


def _with_batched_cameras(arguments: Arguments, sources: Sources) -> Sources:
    viewmats, intrinsics = arguments.batched(sources.viewmats, 2), arguments.batched(sources.intrinsics, 2)
    return sources._replace(viewmats=viewmats, intrinsics=intrinsics)


def _split_sources(
    gaussians: Gaussians, camera: Camera, near: float, far: float
) -> tuple[Sources, ProjectOptions]:
    arguments = _geometry(*gaussians[:4])
    colors = arguments.take("colors", gaussians.colors, ("N", 3))
    harmonics = arguments.take("harmonics", gaussians.harmonics, ("N", "K", 3))
    degree = (0, 3, 8, 15).index(arguments.sizes["K"])
    options = _options(camera, degree, gaussians.antialiased, near, far, gaussians.blur)
    sources, _ = _sources(arguments, colors, harmonics, camera)
    check_tiles(arguments.sizes.get("B", 1), arguments.sizes["N"], options.width, options.height)
    return _with_batched_cameras(arguments, sources), options
