"""Work for other threads. NumPy, zlib, the codecs and file writes all release the GIL."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from typing import TypeVar

_T = TypeVar("_T")

# Takes a job, and returns without waiting for it.
Later = Callable[[Callable[[], object]], object]

# A band of this many floats stays in a core's cache through several passes.
_BAND_VALUES = 2**18
_MOST_THREADS = 16


def thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MOST_THREADS)


@contextmanager
def in_background(threads: int, backlog: int | None = None) -> Iterator[Later]:
    """Jobs start in order. The block waits for them all, even if it fails, and else raises their first error.

    Handing one over waits while more than `backlog` are unfinished, and may raise an earlier one's error.
    """
    waiting: deque[Future[object]] = deque()

    def later(job: Callable[[], object]) -> None:
        waiting.append(pool.submit(job))
        while backlog is not None and len(waiting) > backlog:
            waiting.popleft().result()

    with ThreadPoolExecutor(threads, "renderkit-writer") as pool:
        yield later
    for job in waiting:
        job.result()


def in_bands(work: Callable[[slice], _T], shape: tuple[int, ...], multiple: int = 1) -> list[_T]:
    """The results of `work` for runs of an array's rows. The runs do not depend on the thread count."""
    rows = max(_BAND_VALUES // (max(math.prod(shape[1:]), 1) * multiple), 1) * multiple
    bands = [slice(first, min(first + rows, shape[0])) for first in range(0, shape[0], rows)]
    if len(bands) < 2:
        return [work(band) for band in bands]
    context = copy_context()  # which holds the caller's `np.errstate`
    with ThreadPoolExecutor(thread_count(), "renderkit-band") as pool:
        return list(pool.map(lambda band: context.copy().run(work, band), bands))
