"""Timing calls and finding their peak memory, on either device."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

Call = Callable[[], object]
# Gives the result that takes the gradient, alone or before others that are held meanwhile.
Render = Callable[[], Tensor | tuple[Tensor, ...]]
# Forward, and perhaps forward + backward, each with a call for every camera.
Passes = Sequence[Sequence[Call]]

MIB = 2**20


class Repeats(NamedTuple):
    """At least `least` calls, and then up to `most` for as long as `seconds` last."""

    least: int
    most: int
    seconds: float

    def __call__(self, timed: Callable[[], float]) -> list[float]:
        end = time.perf_counter() + self.seconds
        times: list[float] = []
        while len(times) < self.least or (len(times) < self.most and time.perf_counter() < end):
            times.append(timed())
        return times


_WARM_UPS, FEW, _MANY = Repeats(1, 20, 0.03), Repeats(3, 5, 0.5), Repeats(10, 200, 0.15)


def both_passes(inputs: Sequence[Tensor], *renders: Render) -> Passes:
    """The backward pass takes a random gradient to all the inputs."""

    def results(render: Render) -> tuple[Tensor, ...]:
        given = render()
        return given if isinstance(given, tuple) else (given,)

    def backward(render: Render) -> None:
        held = results(render)
        torch.autograd.grad(held[0], inputs, gradient)

    with torch.no_grad():
        gradient = torch.randn_like(results(renders[0])[0])
    for tensor in inputs:
        tensor.requires_grad_()
    return [renders, [partial(backward, render) for render in renders]]


@dataclass(frozen=True)
class Meter:
    device: torch.device
    deterministic: bool = False

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def milliseconds(
        self, passes: Passes, repeats: Repeats | None = None, reset: Call | None = None
    ) -> list[float]:
        """For each pass, the mean over its cameras of the median of warm calls, waiting for each.

        `reset` runs before every call, off the clock.
        """

        def median(call: Call) -> float:
            timed = partial(self._time_once, call, reset)
            _WARM_UPS(timed)
            return statistics.median((repeats or (_MANY if self.on_gpu else FEW))(timed))

        return self._each(passes, lambda calls: statistics.fmean(map(median, calls)))

    def kernel_milliseconds(self, passes: Passes, count: int) -> list[float]:
        """For each pass, the mean time for which the GPU is busy in a call, over about `count` calls."""

        def busy(calls: Sequence[Call]) -> float:
            calls = [*calls] * max(1, count // len(calls))
            with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
                for call in calls:
                    call()
                torch.cuda.synchronize()
            return float(
                sum(event.self_device_time_total for event in profiler.key_averages()) / len(calls) / 1000
            )

        return self._each(passes, busy)

    def mib(self, passes: Passes) -> float:
        """The most that torch holds during any call of the last pass, above what it held before."""
        with self._mode(len(passes) - 1):
            return max(peak_mib(call, self.device) for call in passes[-1])

    def _each(self, passes: Passes, measure: Callable[[Sequence[Call]], float]) -> list[float]:
        figures = []
        for index, calls in enumerate(passes):
            with self._mode(index):
                figures.append(measure(calls))
        return figures

    @contextmanager
    def _mode(self, pass_index: int) -> Iterator[None]:
        """The first pass runs without autograd."""
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        torch.set_deterministic_debug_mode("error" if self.deterministic else "default")
        try:
            with torch.set_grad_enabled(pass_index > 0):
                yield
        finally:
            torch.set_deterministic_debug_mode("default")

    def _time_once(self, call: Call, reset: Call | None) -> float:
        """On a GPU, between CUDA events."""
        if reset:
            reset()
        if not self.on_gpu:
            began = time.perf_counter()
            call()
            return 1000 * (time.perf_counter() - began)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        call()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end))


def peak_mib(call: Call, device: torch.device) -> float:
    """The most that torch holds during the call, above what it held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return (torch.cuda.max_memory_allocated() - before) / MIB
    with torch.autograd.profiler.profile(profile_memory=True) as profiler:
        call()
    assert profiler.kineto_results
    changes = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return float(max(itertools.accumulate(event.nbytes() for event in changes), default=0) / MIB)
