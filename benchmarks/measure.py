"""Measures the time and the peak memory of calls, on either device."""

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
# Returns the output to differentiate, alone or followed by others that stay alive during the backward pass.
Render = Callable[[], Tensor | tuple[Tensor, ...]]
# Forward, and optionally forward + backward, each with a call for every camera.
Passes = Sequence[Sequence[Call]]

MIB = 2**20


class Repeats(NamedTuple):
    """How often to time a call: `min_calls` times, and then up to `max_calls` within `seconds`."""

    min_calls: int
    max_calls: int
    seconds: float

    def __call__(self, timed: Callable[[], float]) -> list[float]:
        end = time.perf_counter() + self.seconds
        times: list[float] = []
        while len(times) < self.min_calls or (len(times) < self.max_calls and time.perf_counter() < end):
            times.append(timed())
        return times


_WARM_UPS, FEW_REPEATS, _MANY_REPEATS = Repeats(1, 20, 0.03), Repeats(3, 5, 0.5), Repeats(10, 200, 0.15)


def make_passes(inputs: Sequence[Tensor], *renders: Render) -> Passes:
    """The forward and forward + backward calls, which backpropagate a random gradient to all the inputs."""

    def outputs(render: Render) -> tuple[Tensor, ...]:
        output = render()
        return output if isinstance(output, tuple) else (output,)

    def backward(render: Render) -> None:
        alive = outputs(render)
        torch.autograd.grad(alive[0], inputs, grad_output)

    with torch.no_grad():
        grad_output = torch.randn_like(outputs(renders[0])[0])
    for tensor in inputs:
        tensor.requires_grad_()
    return [renders, [partial(backward, render) for render in renders]]


@dataclass(frozen=True)
class Benchmarker:
    """Measures passes on one device, optionally in torch's deterministic mode."""

    device: torch.device
    deterministic: bool = False

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def time_ms(
        self, passes: Passes, repeats: Repeats | None = None, reset: Call | None = None
    ) -> list[float]:
        """For each pass, the mean over its cameras of the median of warm calls, synchronising after each.

        `reset` runs before every call, and is not timed.
        """

        def median(call: Call) -> float:
            timed = partial(self._time_once, call, reset)
            _WARM_UPS(timed)
            return statistics.median((repeats or (_MANY_REPEATS if self.on_gpu else FEW_REPEATS))(timed))

        return self._map_passes(passes, lambda calls: statistics.fmean(map(median, calls)))

    def kernel_ms(self, passes: Passes, count: int) -> list[float]:
        """For each pass, the mean time for which the GPU is busy in a call, over about `count` calls."""

        def busy_ms(calls: Sequence[Call]) -> float:
            calls = [*calls] * max(1, count // len(calls))
            with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
                for call in calls:
                    call()
                torch.cuda.synchronize()
            return float(
                sum(event.self_device_time_total for event in profiler.key_averages()) / len(calls) / 1000
            )

        return self._map_passes(passes, busy_ms)

    def peak_mib(self, passes: Passes) -> float:
        """torch's peak allocation in any call of the last pass, above what was allocated before."""
        with self._torch_modes(len(passes) - 1):
            return max(measure_peak_mib(call, self.device) for call in passes[-1])

    def _map_passes(self, passes: Passes, measure: Callable[[Sequence[Call]], float]) -> list[float]:
        values = []
        for index, calls in enumerate(passes):
            with self._torch_modes(index):
                values.append(measure(calls))
        return values

    @contextmanager
    def _torch_modes(self, pass_index: int) -> Iterator[None]:
        """Sets torch's deterministic and grad modes for a pass. The first pass runs without autograd."""
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        torch.set_deterministic_debug_mode("error" if self.deterministic else "default")
        try:
            with torch.set_grad_enabled(pass_index > 0):
                yield
        finally:
            torch.set_deterministic_debug_mode("default")

    def _time_once(self, call: Call, reset: Call | None) -> float:
        """One call's time in ms: between CUDA events on a GPU, and by the wall clock on a CPU."""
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


def measure_peak_mib(call: Call, device: torch.device) -> float:
    """torch's peak allocation during the call, above what was allocated before."""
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
