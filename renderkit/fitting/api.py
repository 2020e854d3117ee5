"""`renderkit.fit`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray

from renderkit.errors import InputError
from renderkit.fitting.job import fit_overrides
from renderkit.fitting.run_folder import RunFolder
from renderkit.fitting.runner import FitResult, run_fit
from renderkit.io.picture import Picture
from renderkit.ops.native import choose_device
from renderkit.scene.source import given_overrides


def fit(
    target: str | os.PathLike[str] | torch.Tensor | NDArray[Any],
    output: str | os.PathLike[str] | None = None,
    *,
    type: str | None = None,
    count: int | None = None,
    steps: int | None = None,
    time: float | None = None,
    psnr: float | None = None,
    loss: str | Mapping[str, float] | None = None,
    mask: str | os.PathLike[str] | None = None,
    seed: int | None = None,
    resume: bool = False,
    overwrite: bool = False,
    device: str | torch.device = "auto",
    overrides: Mapping[str, Any] | None = None,
) -> FitResult:
    """Fits a picture or a scene, as `renderkit fit` does; the options are that command's.

    Args:
        target: the path of a picture or of a scene with a `fit` block, or an `(H, W)` or `(H, W, C)` array.
        output: the run folder. With none, nothing is written.
        overrides: values by dotted name, as `--set` takes them.

    Returns:
        An object with the fitted `scene` and the run's `summary`.

    Raises:
        ValueError: for a wrong file, scene or option.
        KeyboardInterrupt: on Ctrl-C, once the run is saved.
    """
    folder = None if output is None else RunFolder(Path(output))
    if folder:
        folder.check_usable(resume=resume, overwrite=overwrite)
    elif resume:
        raise InputError("resume: needs `output`, the run folder")
    options = fit_overrides(
        "{}", type=type, count=count, steps=steps, time=time, psnr=psnr, loss=loss, mask=mask, seed=seed
    )
    picture = Path(target) if isinstance(target, str | os.PathLike) else Picture.from_array(target, "target")
    result = run_fit(
        picture, {**given_overrides(overrides), **options}, choose_device(device), folder, resume=resume
    )
    if result.summary["stopped"] == "interrupted":
        raise KeyboardInterrupt
    return result
