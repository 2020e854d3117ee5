"""`Trainer`: cuts a fit into chunks of steps, runs the callbacks between them, and decides when to stop."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import numpy as np
import torch

from renderkit.compare import mse_to_psnr
from renderkit.errors import InputError
from renderkit.geometry.sim3 import Float64Array
from renderkit.interrupts import deferred_interrupt
from renderkit.ranks import Ranks
from renderkit.scene.module import Scene, get_provenance, set_provenance
from renderkit.scene.schema import FitSpec
from renderkit.scene.source import Provenance
from renderkit.train.callbacks import Callback, EarlyStopping, Progress, Record, as_callbacks
from renderkit.train.config import validate_options
from renderkit.train.data import Dataset
from renderkit.train.evaluate import Evaluator
from renderkit.train.init import align
from renderkit.train.losses import LossTerms
from renderkit.train.problem import make_backend, make_problem
from renderkit.train.strategies import check_strategy_instance
from renderkit.train.strategies.base import Strategy
from renderkit.train.torch_flags import torch_flags

# Steps are queued for about this long at a time, which is how soon Ctrl-C is heard.
CHUNK_SECONDS = 0.25
# Measuring costs about half a step, so even a huge image takes a few steps at a time.
_MIN_CHUNK_STEPS = 5
# The log has about this many lines, a line being 10 to 100 steps from the last.
_LOG_LINES, _LOG_INTERVAL = 20, (10, 100)
# The options that say what to read, which is done before there is a trainer.
_READING_OPTIONS = ("target", "mask", "holdout", "max_side", "sh_degree", "depth_kind", "type", "init")

Outcome = Literal["steps", "time", "psnr", "callback", "interrupted"]


class Trainer:
    """Optimises a scene, in place, to match a dataset."""

    def __init__(
        self,
        scene: Scene,
        data: Dataset,
        *,
        losses: LossTerms | None = None,
        strategy: Strategy | Mapping[str, Any] | None = None,
        callbacks: Iterable[Callback | Callable[["Trainer", Progress], object]] = (),
        config: FitSpec | None = None,
        ranks: Ranks | None = None,
        **options: Any,
    ) -> None:
        """Prepares the first step. The scene moves to the data's device, and takes its size or coordinates.

        Args:
            losses: a `Loss`, or the weights of several. `"l1"`, `"l2"` and `"ssim"` name the built-in ones.
            strategy: a `Strategy`, or values for the default one, which densifies only if given a `count`.
            callbacks: `Callback`s, or functions that stand for their `on_step`.
            options: keys of a scene's `fit` block, such as `steps`, `count`, `optimize`, `lr` and `refine`.
            config, ranks: for renderkit's own commands.

        Raises:
            ValueError: for an option that is wrong, or does not suit the scene or the data.
        """
        if not (isinstance(scene, Scene) and isinstance(data, Dataset)):
            raise TypeError(
                f"expected a Scene and a Dataset, got {type(scene).__name__} and {type(data).__name__}"
            )
        if given := [key for key in _READING_OPTIONS if key in options]:
            raise TypeError(f"{given[0]} is an option of Dataset or of initialize, not of Trainer")
        if "bpp" in options:
            raise TypeError("bpp is an option of fit and of convert, not of Trainer")
        if not config:
            check_strategy_instance(strategy)
        if not isinstance(strategy, Strategy):
            options["strategy"], strategy = strategy, None
        if "loss" in options:
            raise TypeError("loss: is an option of fit; a Trainer takes `losses`")
        config, self.ranks = config or validate_options(**options), ranks or Ranks()
        self.callbacks = as_callbacks(callbacks)
        if config.psnr:
            self.callbacks.insert(0, EarlyStopping(config.psnr))
        with torch_flags(data.device, deterministic=config.deterministic):
            self.data = align(scene.to(data.device), data)
            self.problem = make_problem(scene, self.data, config, losses, strategy, self.ranks)
            self.backend = make_backend(self.problem)
        if data.capture:
            fit_files, folder = get_provenance(scene)
            set_provenance(scene, Provenance((*fit_files, data.capture.path.absolute()), folder))
        self.config = self.problem.config
        self.steps_taken, self.seconds = 0, 0.0
        """`seconds` leaves out the callbacks' time."""
        self.log: list[Record] = []
        self.stopped: Outcome | None = None
        """Why the fit has ended, if it has."""
        self.progress: Progress | None = None
        self._step_seconds = self._fraction = self._last_midpoint = 0.0
        self._has_started, self._lines_reported = False, 0

    @property
    def scene(self) -> Scene:
        """The scene, as it stands after `steps_taken` steps."""
        self.backend.sync_to_scene()
        return self.problem.scene

    def run(self) -> Scene:
        """Takes all the remaining steps. Ctrl-C ends it between two steps, and it can be called again."""
        self._train(None)
        return self.scene

    def step(self, steps: int = 1) -> Progress | None:
        """Takes this many steps, or those that remain. Returns how the fit then stands."""
        if type(steps) is not int or steps < 1:
            raise InputError(f"steps: expected a whole number from 1 up, got {steps!r}")
        self._train(self.steps_taken + steps)
        return self.progress

    def stop(self) -> None:
        """Ends the fit after the present step. It is for a callback to call."""
        self.stopped = self.stopped or "callback"

    def record(self, **values: float) -> None:
        """Adds values to the present step's line of the log. It is for a callback's `on_step` to call."""
        if not self.progress:
            raise InputError("record: no step has been taken yet")
        if own := values.keys() & self.progress.to_record().keys():
            raise InputError(f"record: `{min(own)}` is one of the log's own keys")
        if not (self.log and self.log[-1]["step"] == self.steps_taken):
            self.log.append(self.progress.to_record())
        self.log[-1].update({key: float(value) for key, value in values.items()})

    def evaluate(self) -> dict[str, Any]:
        """Scores the scene as a run's summary does: `psnr`, `ssim`, and for a capture each of its `views`."""
        with torch_flags(self.data.device, deterministic=self.config.deterministic):
            return self.evaluator().evaluate()

    def evaluator(self) -> Evaluator:
        deltas = {name: delta.detach().clone() for name, delta in self.backend.deltas.items()}
        refine = self.config.refine or ()
        rows = None if "exposure" in refine else deltas.pop("exposure", None)
        exposures = None if rows is None else rows - rows.mean(0)
        return Evaluator(self.scene, self.data, deltas, refine, self.problem.loss.weights, exposures)

    def state_dict(self) -> dict[str, Any]:
        """A copy of all that a trainer with the same arguments needs to go on from this step."""
        tensors = {name: tensor.clone() for name, tensor in self.backend.state_dict().items()}
        log = [dict(line) for line in self.log]
        ended = self.stopped in ("steps", "time")
        return {
            "step": self.steps_taken,
            "seconds": self.seconds,
            "ended": ended,
            "log": log,
            "tensors": tensors,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with torch_flags(self.data.device, deterministic=self.config.deterministic):
            tensors = {name: tensor.to(self.data.device) for name, tensor in state["tensors"].items()}
            try:
                self.backend.load_state_dict(tensors)
            except KeyError as error:
                raise InputError(
                    f"the state has no {error}, so it is of another scene or other options"
                ) from None
            self.backend.sync_to_scene()
        self.steps_taken, self.seconds, self.log = state["step"], state["seconds"], [*map(dict, state["log"])]
        self.stopped = self._budget_spent() if state.get("ended") else None
        self._last_midpoint, self._has_started = 0.0, False

    def _train(self, last_step: int | None) -> None:
        if self.stopped in ("steps", "time"):
            return
        self.stopped = None
        with (
            torch_flags(self.data.device, deterministic=self.config.deterministic),
            deferred_interrupt() as interrupted,
        ):
            if not self._has_started:
                self._has_started, self._lines_reported = True, len(self.log)
                self.seconds = max(self.ranks.all_gather(self.seconds))
                self._fraction = float(self._fraction_after(np.zeros(1))[0])
                for _, model in self.problem.scene.objects.items():
                    model.is_initial = False
                for callback in self.callbacks:
                    callback.on_start(self)
            self.stopped = self.stopped or self._budget_spent()
            while not self.stopped and self.steps_taken != last_step:
                if any(self.ranks.all_gather(interrupted.is_set())):
                    self.stopped = "interrupted"
                else:
                    self._run_callbacks(self._take_chunk(last_step))
            if self.stopped:
                self.backend.finish()
                for callback in self.callbacks:
                    callback.on_end(self)
            else:
                self.backend.sync_to_scene()
        if self.stopped == "interrupted" or (interrupted.is_set() and not self.stopped):
            raise KeyboardInterrupt

    def _take_chunk(self, last_step: int | None) -> list[Callback]:
        """Queues steps, with the metrics at each logged one, and waits for the device once.

        The chunk ends early at a step that a callback is due at. Returns those callbacks.
        """
        began, offsets = time.perf_counter(), np.arange(self._chunk_steps(last_step) + 1)
        fractions = np.maximum(self._fraction_after(offsets), self._fraction)
        fractions[0] = self._fraction
        waits = [
            callback.steps_until_due(self.steps_taken + offsets, fractions) for callback in self.callbacks
        ]
        count = min(self.ranks.all_gather(min([len(offsets) - 1, *filter(None, waits)])))
        midpoints = np.maximum(self._fraction_after(offsets[:count] + 0.5), self._last_midpoint)
        interval = self._log_interval()
        ends = [*range(interval - self.steps_taken % interval, count, interval), count]
        steps_before = self.backend.step
        try:
            metrics = self.backend.advance(midpoints, ends)
        except BaseException:  # from a caller's loss or strategy, after which the fit may go on
            self.steps_taken += self.backend.step - steps_before
            raise
        losses = torch.stack([values for values, _ in metrics]).tolist()
        self._step_seconds = self.ranks.all_gather(time.perf_counter() - began)[0] / count
        data_range = self.data.target.data_range if self.data.target else 1
        for end, (loss, mse), (_, primitives) in zip(ends, losses, metrics, strict=True):
            step, seconds = self.steps_taken + end, self.seconds + end * self._step_seconds  # interpolated
            fraction = (
                float(self._fraction_after(np.array([end]))[0]) if self.config.time else float(fractions[end])
            )
            self.progress = Progress(
                step, seconds, loss, mse_to_psnr(mse / data_range**2), primitives, fraction
            )
            if self.config.time or step in (1, self.config.steps) or step % interval == 0:
                self.log.append(self.progress.to_record())
        self.steps_taken, self.seconds = step, seconds
        self._fraction, self._last_midpoint = float(fractions[count]), midpoints[-1]
        self.stopped = self._budget_spent()
        if self.stopped in ("steps", "time"):
            self.backend.end_schedule()
        return [callback for callback, wait in zip(self.callbacks, waits, strict=True) if wait in (0, count)]

    def _run_callbacks(self, due: list[Callback]) -> None:
        """Calls those that are due, and at the last step all; then reports the log's new lines."""
        assert self.progress
        for is_due in (True, False):
            for callback in self.callbacks:
                if any(callback is one for one in due) == is_due and (is_due or self.stopped):
                    began = time.perf_counter()
                    if callback.every:
                        self.backend.sync_to_scene()
                    callback.on_step(self, self.progress)
                    self.seconds += (time.perf_counter() - began) * callback.IS_TIMED
            if is_due:
                self.stopped, self.seconds = self.ranks.all_gather((self.stopped, self.seconds))[0]
                if self.stopped:
                    self.record()
        for record in self.log[self._lines_reported :]:
            for callback in self.callbacks:
                callback.on_log(self, record)
        self._lines_reported = len(self.log)

    def _fraction_after(self, steps: Any) -> Float64Array:
        """The progress after these further steps: the larger of step / steps and seconds / time."""
        by_steps = (self.steps_taken + steps) / (self.config.steps or np.inf)
        by_time = (self.seconds + steps * self._step_seconds) / (self.config.time or np.inf)
        fractions: Float64Array = np.minimum(np.maximum(by_steps, by_time), 1.0)
        return fractions

    def _budget_spent(self) -> Outcome | None:
        if self.config.steps and self.steps_taken >= self.config.steps:
            return "steps"
        if (
            self.config.time
            and self.steps_taken
            and self.seconds + self._step_seconds / 2 >= self.config.time
        ):
            return "time"
        return None

    def _log_interval(self) -> int:
        shortest, longest = _LOG_INTERVAL
        steps = 0 if self.config.psnr else self.config.steps or self.steps_taken
        return min(max(steps // _LOG_LINES, shortest), longest)

    def _chunk_steps(self, last_step: int | None) -> int:
        """The steps to queue at once. The first chunk is one step, which tells how long a step takes."""
        seconds = max(CHUNK_SECONDS, _MIN_CHUNK_STEPS * self._step_seconds)
        if self.config.time:
            seconds = min(seconds, self.config.time / (2 * _LOG_LINES), self.config.time - self.seconds)
        steps = max(round(seconds / self._step_seconds), 1) if self._step_seconds else 1
        return min([steps, *(end - self.steps_taken for end in (self.config.steps, last_step) if end)])
