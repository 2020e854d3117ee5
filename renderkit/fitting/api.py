"""`renderkit.fit`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from PIL.Image import Image

from renderkit.errors import InputError
from renderkit.fitting.job import fit_overrides
from renderkit.fitting.preflight import check_fit
from renderkit.fitting.runner import FitResult, run_fit
from renderkit.io.images.reader import to_image_buffer
from renderkit.ops.native import choose_device
from renderkit.scene.source import overrides_from_values

_PathOrPixels = str | os.PathLike[str] | torch.Tensor | NDArray[Any] | Image


def fit(
    target: _PathOrPixels,
    output: str | os.PathLike[str] | None = None,
    *,
    type: str | None = None,
    count: int | None = None,
    steps: int | None = None,
    time: float | None = None,
    psnr: float | None = None,
    loss: str | Mapping[str, float] | None = None,
    mask: _PathOrPixels | None = None,
    seed: int | None = None,
    deterministic: bool | None = None,
    holdout: int | None = None,
    max_side: int | None = None,
    sh_degree: int | None = None,
    refine: str | Sequence[str] | None = None,
    timelapse: bool | str | os.PathLike[str] = False,
    resume: bool = False,
    overwrite: bool = False,
    device: str | torch.device = "auto",
    overrides: Mapping[str, Any] | None = None,
) -> FitResult:
    """Fits an image, a capture or a scene, as `renderkit fit` does; the options are that command's.

    Args:
        target: the path of an image, a capture or a scene with a `fit` block; or an `(H, W[, C])` array.
        mask: a path or an array, likewise.
        output: the run folder. With none, nothing is written.
        timelapse: the path of a .mp4 or .gif that shows the fit, or True for timelapse.mp4 in the run folder.
        overrides: values by dotted name, as `--set` takes them.

    Returns:
        An object with the fitted `scene` and the run's `summary`.

    Raises:
        ValueError: for a wrong file, scene or option.
        KeyboardInterrupt: on Ctrl-C, once the run is saved.
    """
    if resume and output is None:
        raise InputError("resume: needs `output`, the run folder")
    picture = Path(target) if isinstance(target, str | os.PathLike) else to_image_buffer(target, "target")
    mask_path = Path(mask) if isinstance(mask, str | os.PathLike) else None
    mask_picture = None if mask is None or mask_path else to_image_buffer(mask, "mask")
    options = fit_overrides(
        "{}", type=type, count=count, steps=steps, time=time, psnr=psnr, loss=loss, mask=mask_path, seed=seed,
        deterministic=deterministic, holdout=holdout, max_side=max_side, sh_degree=sh_degree, refine=refine,
    )  # fmt: skip
    options = {**overrides_from_values(overrides), **options}
    run = None if output is None else Path(output)
    paths = check_fit(picture, options, run, timelapse=timelapse, resume=resume, overwrite=overwrite)
    result = run_fit(
        picture, options, choose_device(device), paths.folder,
        resume=resume, overwrite=overwrite, mask=mask_picture, video=paths.video,
    )  # fmt: skip
    if result.summary["stopped"] == "interrupted":
        raise KeyboardInterrupt
    return result
