"""The fit loop: cuts the schedule into calls of a stepper, reports, and decides when to stop."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import torch

from renderkit.compare import mse_to_psnr
from renderkit.fitting.events import Listener, Progress
from renderkit.fitting.live import Live
from renderkit.fitting.timelapse import Timelapse
from renderkit.interrupts import deferred_interrupt
from renderkit.primitives.stepper import Stepper
from renderkit.ranks import Ranks

CHECKPOINT_SECONDS = 60.0
# Steps are queued for about this long at a time, which is how soon Ctrl-C is heard.
BURST_SECONDS = 0.25
# Measuring costs about half a step, so even a huge picture takes a few steps at a time.
_LEAST_BURST_STEPS = 5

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
    timelapse: Timelapse | None = None
    """Nor is its time."""
    live: Live | None = None
    """Nor its."""
    ranks: Ranks = field(default_factory=Ranks)
    """Those that take the steps together. They agree on all that depends on the time or on a signal."""

    _step_seconds: float = field(default=0.0, init=False)
    _position: float = field(default=0.0, init=False)

    def run(self) -> Outcome:
        clock, gather = self.clock, self.ranks.all_gather
        clock.seconds = max(gather(clock.seconds))
        mark, saved_at = time.perf_counter(), clock.seconds
        with deferred_interrupt() as interrupted:
            while not (outcome := clock.spent(self._step_seconds)):
                if any(gather(interrupted.is_set())):
                    return "interrupted"
                if clock.seconds - saved_at >= CHECKPOINT_SECONDS:
                    self.save()
                    mark, saved_at = time.perf_counter(), clock.seconds
                reports, mark = self._burst(mark)
                for progress in reports:
                    self.report(progress)
                if self.live:
                    mark += self.live.answer(self.stepper, reports[-1])
                if (
                    reports[-1].logged
                    and self.is_good_enough
                    and any(gather(self.is_good_enough(reports[-1])))
                ):
                    return "psnr"
        return outcome

    def _burst(self, since: float) -> tuple[list[Progress], float]:
        """Queues steps, measuring at each logged one, and waits for the device at the end.

        Returns a report for each measurement, its time interpolated within the burst, and the time now.
        """
        clock, interval, count = self.clock, self._interval(), self._burst_steps()
        middles = clock.position_after(np.arange(count) + 0.5, self._step_seconds)
        positions = np.maximum(middles, self._position)
        ends = [*range(interval - clock.step % interval, count, interval), count]
        reached = clock.position_after(np.arange(count) + 1, self._step_seconds)
        frames = self.ranks.all_gather(self.timelapse.due(reached) if self.timelapse else [])[0]
        measurements = []
        for begin, end in pairwise(sorted({0, *ends, *frames})):
            self.stepper.advance(positions[begin:end])
            if end in ends:
                measurements.append(self.stepper.measure())
            if self.timelapse and end in frames:
                since += self.timelapse.take(self.stepper, clock.step + end)
        errors = torch.stack([measurement.errors for measurement in measurements]).tolist()
        now = time.perf_counter()
        self._step_seconds, self._position = self.ranks.all_gather(now - since)[0] / count, positions[-1]
        reports = []
        for end, measurement, (loss, squared_error) in zip(ends, measurements, errors, strict=True):
            step = clock.step + end
            progress = Progress(
                step=step,
                seconds=clock.seconds + end * self._step_seconds,
                loss=loss,
                psnr=mse_to_psnr(squared_error / self.data_range**2),
                count=measurement.count,
                position=float(clock.position_after(end, self._step_seconds)),
                logged=bool(clock.time) or step in (1, clock.steps) or step % interval == 0,
            )
            reports.append(progress)
        clock.step, clock.seconds = reports[-1].step, reports[-1].seconds
        return reports, now

    def _interval(self) -> int:
        shortest, longest = _LOG_INTERVAL
        if self.is_good_enough:
            return shortest
        return min(max((self.clock.steps or self.clock.step) // _LOG_LINES, shortest), longest)

    def _burst_steps(self) -> int:
        """The first burst is one step, which gives the pace."""
        clock, seconds = self.clock, max(BURST_SECONDS, _LEAST_BURST_STEPS * self._step_seconds)
        if clock.time:
            seconds = min(seconds, clock.time / (2 * _LOG_LINES), clock.time - clock.seconds)
        limits = [max(round(seconds / self._step_seconds), 1) if self._step_seconds else 1]
        if clock.steps:
            limits.append(clock.steps - clock.step)
        if self.is_good_enough:
            limits.append(self._interval() - clock.step % self._interval())
        return min(limits)
