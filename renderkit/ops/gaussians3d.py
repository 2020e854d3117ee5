"""3D Gaussians, blended front to back."""

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from renderkit.ops.camera import Camera, check_camera, take_matrices
from renderkit.ops.checks import Arguments, check_tiles, number
from renderkit.ops.frame import Frame
from renderkit.ops.splatting import PLAIN, ProjectOptions, Sources, draw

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
    return _draw(arguments, plain, harmonics, camera, background, (degree, antialiased, near, far, blur))


def draw_split(
    means: Tensor,
    quats: Tensor,
    scales: Tensor,
    opacities: Tensor,
    colors: Tensor,
    harmonics: Tensor,
    camera: Camera,
    *,
    antialiased: bool = False,
    near: float = NEAR,
    far: float = FAR,
    blur: float = BLUR,
    limit: Tensor | None = None,
) -> Frame:
    """The same for a base colour `(N, 3)` and the harmonics above it, `(N, K - 1, 3)`, kept apart.

    With `limit`, `([B,] H, W)`, a pixel blends only the Gaussians whose camera z is less. It gets no
    gradient.
    """
    arguments = _geometry(means, quats, scales, opacities)
    colors, harmonics = (
        arguments.take("colors", colors, ("N", 3)),
        arguments.take("harmonics", harmonics, ("N", "K", 3)),
    )
    degree = (0, 3, 8, 15).index(arguments.sizes["K"])
    return _draw(arguments, colors, harmonics, camera, None, (degree, antialiased, near, far, blur), limit)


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


def _draw(
    arguments: Arguments,
    colors: Tensor | None,
    harmonics: Tensor | None,
    camera: Camera,
    background: Any,
    settings: tuple[int, bool, float, float, float],
    limit: Tensor | None = None,
) -> Frame:
    degree, antialiased, near, far, blur = settings
    width, height, lens = check_camera(camera)
    near = number("near", near)
    options = ProjectOptions(
        width,
        height,
        lens,
        degree,
        bool(antialiased),
        near,
        number("far", far, least=near),
        number("blur", blur, least=0),
    )
    gaussians: list[Any] = [*arguments.taken[:4], colors, harmonics]
    if "B" in arguments.sizes:  # several scenes, and not just several views of one
        gaussians = [*map(arguments.batched, gaussians, _OWN_AXES)]
    viewmat, intrinsics = take_matrices(arguments, camera)
    if limit is not None:
        limit = arguments.take("limit", limit.detach(), (height, width))
    if background is not None:
        channels = "C" if harmonics is None else 3
        background = arguments.take("background", background, (channels,), move=True)
    check_tiles(arguments.sizes.get("B", 1), arguments.sizes["N"], width, height)

    means, quats, scales, opacities, colors, harmonics = gaussians
    bases, plain = (None, colors) if harmonics is None else (colors, None)
    cameras = arguments.batched(viewmat, 2), arguments.batched(intrinsics, 2)
    sources = Sources(means, quats, scales, opacities, bases, harmonics, *cameras)
    return Frame(
        *draw(sources, plain, arguments.batched(background, 1), arguments.batched(limit, 2), options)
    )
