"""Golden-image tests, for your own test suite."""

import os
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from renderkit.golden import DEFAULT_FAILURE_FOLDER, GoldenTest, render_path_frames
from renderkit.golden_files import frame_paths
from renderkit.io.images.buffer import ImageBuffer
from renderkit.io.images.reader import read_image, to_image_buffer
from renderkit.ops import Frame
from renderkit.ops.native import choose_device
from renderkit.scene.build import build_scene
from renderkit.scene.module import Scene, render_image
from renderkit.scene.schema import TestSpec
from renderkit.scene.source import read_source

__all__ = ["assert_matches_golden"]

# The golden image that each name of failure images stands for, in this process.
_failure_owners: dict[Path, Path] = {}


def assert_matches_golden(
    actual: str | os.PathLike[str] | Scene | Frame | Tensor | NDArray[Any],
    golden: str | os.PathLike[str],
    *,
    max_error: float | None = None,
    max_changed: float | None = None,
    update: bool = False,
    failures: str | os.PathLike[str] = DEFAULT_FAILURE_FOLDER,
) -> None:
    """Raises `AssertionError` if an image differs from its golden image, or if that is missing.

    Args:
        actual: a scene or its path, a `Frame`, or an `(H, W)` or `(H, W, C)` array from 0 to 1.
            A `Frame` stands for its colour, and for its alpha too if the golden image has alpha.
            A scene with keyframes is also tested along its path: always if it is given by its path, and
            if it is loaded, with `update` or once the golden image has frames beside it.
        golden: the PNG to compare with.
        max_error: 8-bit levels by which any pixel may differ. Default: the scene file's `test` block, or 2.
        max_changed: the fraction of the pixels that may differ at all. Default: likewise, or 0.001.
        update: writes the golden image where it is missing or differs, instead of failing.
        failures: the folder that gets the expected, actual and difference images of a failure.
    """
    __tracebackhide__ = True
    golden, tolerance = Path(golden), TestSpec()
    along_path = update or bool(frame_paths(golden))
    inputs: tuple[Path, ...] = ()
    if isinstance(actual, str | os.PathLike):
        source = read_source(Path(actual))
        actual, tolerance = build_scene(source, choose_device()), source.spec.test
        along_path, inputs = True, source.fit_files()
    frames = render_path_frames(actual) if isinstance(actual, Scene) and along_path else ()
    if isinstance(actual, Scene):
        image = render_image(actual)
    elif isinstance(actual, Frame):
        image = _frame_to_image(actual, golden)
    else:
        image = to_image_buffer(actual, "actual")
    given = {"max_error": max_error, "max_changed": max_changed}
    tolerance = tolerance.model_copy(update={key: value for key, value in given.items() if value is not None})
    failure = _failure_path(golden, Path(failures))
    result = GoldenTest(golden, failure, tolerance, update, "`update=True`", inputs).run(image, frames)
    if result.status == "failed":
        raise AssertionError(result.message)


def _failure_path(golden: Path, failures: Path) -> Path:
    """The name for the failure images: the golden image's, under its folders' if another has taken that."""
    resolved = golden.resolve()
    for depth in range(1, len(resolved.parts)):
        path = failures.joinpath(*resolved.parent.parts[len(resolved.parts) - depth :], golden.name)
        if _failure_owners.setdefault(path.absolute(), resolved) == resolved:
            break
    return path


def _frame_to_image(frame: Frame, golden: Path) -> ImageBuffer:
    """Converts a frame, with alpha if the golden image has it. A frame's background is not known."""
    if not (golden.is_file() and read_image(golden).has_alpha):
        return to_image_buffer(frame.color, "actual")
    return ImageBuffer.from_premultiplied(
        to_image_buffer(torch.cat([frame.color, frame.alpha[..., None]], 2), "actual").pixels
    )
