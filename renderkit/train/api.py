"""`renderkit.fit`."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from renderkit.errors import InputError
from renderkit.io.images.reader import to_image_buffer
from renderkit.ops.native import choose_device
from renderkit.scene.schema import FitSpec
from renderkit.scene.source import overrides_from_values
from renderkit.train.callbacks import Callback, Progress, as_callbacks, check_tensorboard
from renderkit.train.config import fit_overrides
from renderkit.train.data import PathOrPixels
from renderkit.train.losses import Loss, LossTerms, split_terms
from renderkit.train.run.preflight import check_fit
from renderkit.train.runner import FitResult, run_fit
from renderkit.train.start import Extensions
from renderkit.train.strategies import check_strategy_instance
from renderkit.train.strategies.base import Strategy
from renderkit.train.trainer import Trainer


def fit(
    target: PathOrPixels,
    output: str | os.PathLike[str] | None = None,
    *,
    type: str | None = None,
    init: str | os.PathLike[str] | None = None,
    loss: LossTerms | None = None,
    mask: PathOrPixels | None = None,
    strategy: Strategy | Mapping[str, Any] | None = None,
    callbacks: Iterable[Callback | Callable[[Trainer, Progress], object]] = (),
    timelapse: bool | str | os.PathLike[str] = False,
    tensorboard: bool = False,
    resume: bool = False,
    overwrite: bool = False,
    device: str | torch.device = "auto",
    overrides: Mapping[str, Any] | None = None,
    **options: Any,
) -> FitResult:
    """Fits an image, a video, a capture or a scene, as `renderkit fit` does, with that command's options.

    Args:
        target: the path of an image, a video, a folder of photos, a capture or a scene with a `fit` block;
            or an `(H, W[, C])` array.
        output: the run folder. With none, nothing is written.
        init: the path of a run, a model or a splat file to go on from.
        loss: as `--loss` takes it; or a `Loss`; or the weights of names and `Loss`es.
        mask: a path or an array, as for the target.
        strategy: a `Strategy`, or values for the default one.
        callbacks: `Callback`s, or functions that stand for their `on_step`.
        timelapse: the path of a .mp4 or .gif that shows the fit, or True for timelapse.mp4 in the run folder.
        overrides: values by dotted name, as `--set` takes them.
        options: the other keys of a scene's `fit` block, such as `count`, `steps` and `lr`.

    Returns:
        An object with the fitted `scene`, the run's `summary` and a capture's `scene_to_capture`.

    Raises:
        ValueError: for a wrong file, scene or option.
        KeyboardInterrupt: on Ctrl-C, once the run is saved.
    """
    for name, needs_output in (("resume", resume), ("tensorboard", tensorboard)):
        if needs_output and output is None:
            raise InputError(f"{name}: needs `output`, the run folder")
    if tensorboard:
        check_tensorboard()
    if not (init is None or isinstance(init, str | os.PathLike)):
        raise TypeError(
            "init: expected a path; to go on from a Scene, save it or use renderkit.train.Trainer"
        )
    check_strategy_instance(strategy)
    custom: dict[Loss, float] = {}
    if not (
        loss is None
        or isinstance(loss, str)
        or (isinstance(loss, Mapping) and all(isinstance(key, str) for key in loss))
    ):
        weights, custom = split_terms(loss, "loss")
        loss = weights if any(weights.values()) else None
    own_strategy = strategy if isinstance(strategy, Strategy) else None
    extensions = Extensions(as_callbacks(callbacks), custom, own_strategy, tensorboard)
    image = Path(target) if isinstance(target, str | os.PathLike) else to_image_buffer(target, "target")
    mask_path = Path(mask) if isinstance(mask, str | os.PathLike) else None
    mask_image = None if mask is None or mask_path else to_image_buffer(mask, "mask")
    nodes = overrides_from_values(overrides) | fit_overrides(
        "{}",
        type=type,
        init=init,
        loss=loss,
        mask=mask_path,
        strategy=None if own_strategy else strategy,
        **options,
    )
    run = None if output is None else Path(output)
    paths = check_fit(image, nodes, run, timelapse=timelapse, resume=resume, overwrite=overwrite)
    chosen = choose_device(device)
    with TemporaryDirectory() if paths.posing and not run else nullcontext(run or "") as folder:
        poses = paths.posing.run(Path(folder), is_kept=bool(run)) if paths.posing else None
        result = run_fit(
            image, nodes, chosen, paths.folder,
            resume=resume, overwrite=overwrite, mask=mask_image, video=paths.video, extensions=extensions,
            poses=poses,
        )  # fmt: skip
    if poses and not run:
        result.summary["poses"]["output"] = None
    if result.summary["stopped"] == "interrupted":
        raise KeyboardInterrupt
    return result


def _with_options(signature: inspect.Signature) -> inspect.Signature:
    """The signature with a keyword for each key of the `fit` block in place of `**options`, for `help`."""
    *named, _ = signature.parameters.values()
    keys = [key for key in FitSpec.model_fields if key not in signature.parameters]
    options = [inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=None) for key in keys]
    return signature.replace(parameters=named + options)


fit.__signature__ = _with_options(inspect.signature(fit))  # type: ignore[attr-defined]
