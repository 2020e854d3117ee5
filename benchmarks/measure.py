"""Timing a call and finding its peak memory, on either device."""

import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

Call = Callable[[], object]
# Gives the picture that takes the gradient, alone or before others that are held meanwhile.
Render = Callable[[], Tensor | tuple[Tensor, ...]]

MIB = 2**20


@dataclass(frozen=True)
class Peer:
    """Another renderer's recorded figures on one H100, measured as `milliseconds` and `peak_mib` do."""

    name: str
    forward_ms: float
    both_ms: float
    mib: float | None = None


@dataclass(frozen=True)
class Case:
    inputs: list[Tensor]
    """Those that take gradients."""
    renders: list[Render]
    """One for each camera. A time is the mean of theirs, and the memory is the largest."""
    pairs: float
    """The (item, pixel) pairs that overlap in one picture, or the samples that its rays take."""


@dataclass(frozen=True)
class Workload:
    name: str
    build: Callable[[torch.device], Case]
    peer: Peer


def milliseconds(call: Call, device: torch.device) -> float:
    """The median of warm calls, waiting for each. On a GPU it is taken between CUDA events."""
    warm_ups, repeats = (20, 200) if device.type == "cuda" else (1, 5)
    return statistics.median([time_once(call, device) for _ in range(warm_ups + repeats)][warm_ups:])


def time_once(call: Call, device: torch.device) -> float:
    if device.type == "cpu":
        began = time.perf_counter()
        call()
        return 1000 * (time.perf_counter() - began)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))


def kernel_milliseconds(call: Call, repeats: int = 10) -> float:
    """The time for which the GPU is busy in a call."""
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()
    return float(sum(event.self_device_time_total for event in profiler.key_averages()) / repeats / 1000)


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
    return float(max(itertools.accumulate(event.nbytes() for event in changes)) / MIB)
