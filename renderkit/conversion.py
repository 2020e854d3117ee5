"""`renderkit.convert`, and the choice between its two kinds of output. Nothing here imports torch."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from renderkit.device_names import parse_device
from renderkit.errors import InputError
from renderkit.io.g2d import SUFFIX, is_g2d
from renderkit.reconstruct.conversion import Conversion
from renderkit.reconstruct.options import ConvertOptions
from renderkit.scene.source import Overrides, overrides_from_values
from renderkit.train.codec.conversion import ImageConversion

if TYPE_CHECKING:
    import torch

_PathLike = str | os.PathLike[str]


def convert(
    inputs: _PathLike | Iterable[_PathLike],
    output: _PathLike,
    *,
    overwrite: bool = False,
    crop: Sequence[float] | None = None,
    crop_sphere: Sequence[float] | None = None,
    min_opacity: float | None = None,
    clean: bool = False,
    count: int | str | None = None,
    degree: int | None = None,
    frame: str = "scene",
    scale: float | None = None,
    rotate: Sequence[float] | None = None,
    translate: Sequence[float] | None = None,
    spz_axes_in: str | None = None,
    spz_axes_out: str | None = None,
    bpp: float | None = None,
    psnr: float | None = None,
    device: "str | torch.device" = "auto",
    overrides: Mapping[str, Any] | None = None,
    progress: Callable[[float, str], None] | None = None,
) -> dict[str, Any]:
    """Writes splats, a point cloud or a .g2d image, as `renderkit convert` does, with its options.

    Args:
        inputs: a path or several: splat files, and scenes or runs of 3D Gaussians; or else point clouds.
            For a .g2d file, one image, or a run or a scene of one.
        output: the file to write, whose suffix picks the format.
        crop: a box, as its lowest corner and then its highest.
        crop_sphere: a centre, and then a radius.
        overrides: values of each input's scene by dotted name, as `--set` takes them.
        progress: called in slow stages, with the fraction of the stage that is done and the stage's name.

    Returns:
        The summary that `--json` prints.

    Raises:
        ValueError: for a wrong input or option, a file in the way, or filters that leave nothing.
    """
    options = ConvertOptions.parse(
        overwrite=overwrite, crop=crop, crop_sphere=crop_sphere, min_opacity=min_opacity, clean=clean,
        count=count, degree=degree, frame=frame, scale=scale, rotate=rotate, translate=translate,
        spz_axes_in=spz_axes_in, spz_axes_out=spz_axes_out, bpp=bpp, psnr=psnr,
    )  # fmt: skip
    parse_device(device)
    paths = [Path(inputs)] if isinstance(inputs, str | os.PathLike) else [*map(Path, inputs)]
    conversion = check_conversion(paths, Path(output), options, overrides_from_values(overrides))
    return conversion.run(str(device), progress)


def check_conversion(
    paths: list[Path], output: Path, options: ConvertOptions, overrides: Overrides
) -> Conversion | ImageConversion:
    """Raises an `InputError` for whatever can be known to be wrong without reading any arrays."""
    if not paths:
        raise InputError("inputs: expected at least one path")
    if is_g2d(output):
        return ImageConversion.check(paths, output, options, overrides)
    for path in filter(is_g2d, paths):
        raise InputError(f"{path}: is an image; `renderkit render` decodes it to a PNG or another format")
    for name in options.model_dump(include={"bpp", "psnr"}, exclude_none=True):
        raise InputError(f"{options.label(name)}: is for a {SUFFIX} file, and {output} is not one")
    return Conversion.check(paths, output, options, overrides)
