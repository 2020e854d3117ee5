"""The fit loop: cuts the schedule into calls of a stepper, reports, and decides when to stop."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from renderkit.compare import decibels
from renderkit.fitting.events import Listener, Progress
from renderkit.primitives.stepper import Positions, Stepper

CHECKPOINT_SECONDS = 60.0

# A call of the stepper lasts about this long at most, which is how soon Ctrl-C is heard.
_CALL_SECONDS = 0.25
# The log has about this many lines, a line being 10 to 100 steps from the last.
_LOG_LINES = 20
_LOG_INTERVAL = (10, 100)

Outcome = Literal["steps", "time", "psnr", "interrupted"]


@dataclass
class Clock:
    """How far a fit is. Its position is the larger of step / steps and seconds / time."""

    steps: int | None
    time: float | None
    step: int = 0
    seconds: float = 0.0

    def position_after(self, steps: Any, step_seconds: float) -> Any:
        by_steps = (self.step + steps) / self.steps if self.steps else 0.0
        by_time = (self.seconds + steps * step_seconds) / self.time if self.time else 0.0
        return np.minimum(np.maximum(by_steps, by_time), 1.0)

    def spent(self, step_seconds: float) -> Outcome | None:
        if self.steps and self.step >= self.steps:
            return "steps"
        if self.time and self.step and self.seconds + step_seconds / 2 >= self.time:
            return "time"
        return None


@dataclass
class Loop:
    stepper: Stepper
    clock: Clock
    data_range: float
    report: Listener
    save: Callable[[], None]
    """Writes a checkpoint. Its time is not the fit's."""
    is_good_enough: Callable[[Progress], bool] | None = None

    def run(self) -> Outcome:
        clock = self.clock
        origin, saved_at = time.perf_counter() - clock.seconds, clock.seconds
        step_seconds, position = 0.0, 0.0
        with _deferred_interrupt() as interrupted:
            while not (outcome := clock.spent(step_seconds)):
                call_began = time.perf_counter()
                clock.seconds = call_began - origin
                positions = np.maximum(self._next_positions(step_seconds), position)
                self.stepper.advance(positions)
                measured = self.stepper.measure()
                now = time.perf_counter()
                step_seconds, position = (now - call_began) / len(positions), positions[-1]
                clock.step, clock.seconds = clock.step + len(positions), now - origin
                progress = Progress(
                    step=clock.step,
                    seconds=clock.seconds,
                    loss=measured.loss,
                    psnr=decibels(measured.squared_error / self.data_range**2),
                    count=measured.count,
                    position=float(clock.position_after(0, 0.0)),
                    logged=bool(clock.time)
                    or clock.step in (1, clock.steps)
                    or not clock.step % self._interval(),
                )
                self.report(progress)
                if progress.logged and self.is_good_enough and self.is_good_enough(progress):
                    return "psnr"
                if interrupted.is_set() and not clock.spent(step_seconds):
                    return "interrupted"
                if clock.seconds - saved_at >= CHECKPOINT_SECONDS:
                    self.save()
                    origin, saved_at = time.perf_counter() - clock.seconds, clock.seconds
        return outcome

    def _interval(self) -> int:
        shortest, longest = _LOG_INTERVAL
        if self.is_good_enough:
            return shortest
        return min(max((self.clock.steps or self.clock.step) // _LOG_LINES, shortest), longest)

    def _next_positions(self, step_seconds: float) -> Positions:
        """The middle of each step of the next call. The first call is one step, which gives the pace."""
        clock = self.clock
        seconds = _CALL_SECONDS
        if clock.time:
            seconds = min(seconds, clock.time / (2 * _LOG_LINES), clock.time - clock.seconds)
        count = max(round(seconds / step_seconds), 1) if step_seconds else 1
        count = min(
            count, self._interval() - clock.step % self._interval(), (clock.steps or math.inf) - clock.step
        )
        positions: Positions = clock.position_after(np.arange(count) + 0.5, step_seconds)
        return positions


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """Turns the first Ctrl-C or SIGTERM into a flag, so that the fit stops between steps. A second acts at once."""
    heard = threading.Event()
    previous: dict[int, Any] = {}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def hear(*_: Any) -> None:
        heard.set()
        restore()

    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) is not None:  # None is a handler that Python could not put back
                previous[number] = signal.signal(number, hear)
    try:
        yield heard
    finally:
        restore()
