"""`Callback`, and those that need no run folder. run/callbacks.py has the others."""

import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from renderkit.errors import InputError
from renderkit.extras import import_optional

if TYPE_CHECKING:
    from renderkit.train.trainer import Trainer

Record = dict[str, Any]

# Clipping lets the saved image beat the float one, so it is scored from this many dB below the goal.
_PSNR_MARGIN = 3.0


@dataclass(frozen=True)
class Progress:
    """How a fit stands after a step."""

    step: int
    seconds: float
    loss: float
    psnr: float
    """The PSNR of the float render of the training views, neither clipped nor rounded."""
    count: int
    fraction: float
    """How much of the schedule is done, from 0 to 1."""

    def to_record(self) -> Record:
        """A line of the log."""
        return {key: value for key, value in vars(self).items() if key != "fraction"}


class Callback:
    """Code that runs between a trainer's steps. Its time does not count as the fit's."""

    every: int | None = 10
    """The steps between calls of `on_step`. None calls it whenever the trainer has to wait anyway."""
    IS_TIMED: ClassVar[bool] = False

    def on_start(self, trainer: "Trainer") -> None:
        """Runs before the first step, also of a resumed fit."""

    def on_step(self, trainer: "Trainer", progress: Progress) -> None:
        """Runs after each `every` steps and after the last, with `trainer.scene` as it stands then."""

    def on_log(self, trainer: "Trainer", record: Record) -> None:
        """Gets each new line of the log. The trainer may have taken more steps since."""

    def on_end(self, trainer: "Trainer") -> None:
        """Runs when the fit has ended or is interrupted; `trainer.stopped` says which."""

    def tick(self, steps: NDArray[np.intp], fractions: NDArray[np.float64]) -> NDArray[Any] | None:
        """A number for each step, whose changes make `on_step` due."""
        return steps // self.every if self.every else None

    def steps_until_due(self, steps: NDArray[np.intp], fractions: NDArray[np.float64]) -> int | None:
        """The steps from the first of these until `on_step` is due: 0 for any, and None for none of them."""
        if (ticks := self.tick(steps, fractions)) is None:
            return 0
        return int((ticks != ticks[0]).argmax()) or None


class _FunctionCallback(Callback):
    def __init__(self, function: Callable[["Trainer", Progress], object]) -> None:
        self.function = function

    def on_step(self, trainer: "Trainer", progress: Progress) -> None:
        self.function(trainer, progress)


def as_callbacks(callbacks: Any) -> list[Callback]:
    if not isinstance(callbacks, Iterable):
        raise TypeError(f"callbacks: expected a list, got {callbacks!r}")
    return [*map(_as_callback, callbacks)]


def _as_callback(callback: Any) -> Callback:
    if isinstance(callback, type) or not (isinstance(callback, Callback) or callable(callback)):
        raise TypeError(f"callbacks: expected a Callback instance or a function, got {callback!r}")
    if not isinstance(callback, Callback):
        return _FunctionCallback(callback)
    if not (callback.every is None or (isinstance(callback.every, int) and callback.every > 0)):
        raise InputError(
            f"{type(callback).__name__}.every: expected None or 1 and up, got {callback.every!r}"
        )
    return callback


class EarlyStopping(Callback):
    """Stops once `fit_psnr` reaches a goal. Only training views count: held-out ones have no say."""

    IS_TIMED = True

    def __init__(self, psnr: float) -> None:
        self.psnr = psnr

    def on_step(self, trainer: "Trainer", progress: Progress) -> None:
        if progress.psnr >= self.psnr - _PSNR_MARGIN and trainer.evaluator().fit_psnr() >= self.psnr:
            trainer.stopped = "psnr"


class HeldOutCurve(Callback):
    """Logs `held_out_psnr` at evenly spaced points of the fit, over at most `views` held-out views."""

    def __init__(self, points: int = 10, views: int = 16) -> None:
        self.points, self.views = points, views

    def tick(self, steps: NDArray[np.intp], fractions: NDArray[np.float64]) -> NDArray[Any]:
        return _even_ticks(fractions, self.points)

    def on_step(self, trainer: "Trainer", progress: Progress) -> None:
        if trainer.data.test:
            trainer.record(held_out_psnr=trainer.evaluator().held_out_psnr(self.views))


class TensorBoard(Callback):
    """Writes the log's scalars, and at evenly spaced points a target beside its render, as event files."""

    def __init__(self, folder: str | os.PathLike[str], images: int = 10) -> None:
        check_tensorboard()
        self.folder, self.images = folder, images
        self._writer: Any = None

    def tick(self, steps: NDArray[np.intp], fractions: NDArray[np.float64]) -> NDArray[Any]:
        return _even_ticks(fractions, self.images)

    def on_step(self, trainer: "Trainer", progress: Progress) -> None:
        image = trainer.evaluator().preview()
        self._open(trainer).add_image("target_and_render", image, progress.step, dataformats="HWC")

    def on_start(self, trainer: "Trainer") -> None:
        self._open(trainer)

    def on_log(self, trainer: "Trainer", record: Record) -> None:
        for key, value in record.items():
            if key != "step" and math.isfinite(value):
                self._open(trainer).add_scalar(key, value, record["step"])

    def on_end(self, trainer: "Trainer") -> None:
        self.close()

    def close(self) -> None:
        if self._writer:
            self._writer.close()
        self._writer = None

    def _open(self, trainer: "Trainer") -> Any:
        """The writer. A new one hides what a killed fit logged after the step that this goes on from."""
        if not self._writer:
            from torch.utils.tensorboard import SummaryWriter

            self._writer = SummaryWriter(
                os.fspath(self.folder), purge_step=trainer.steps_taken + 1, flush_secs=5
            )
        return self._writer


def _even_ticks(fractions: NDArray[np.float64], count: int) -> NDArray[np.float64]:
    """How many of `count` evenly spaced points of the fit each fraction has reached, rounding aside."""
    return np.floor(fractions * count + 1e-9)


def check_tensorboard() -> None:
    import_optional("tensorboard", "logging to TensorBoard")
