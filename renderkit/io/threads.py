"""Thread pools for I/O and array work. NumPy, zlib, the codecs and file writes all release the GIL."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from typing import TypeVar

_Job = TypeVar("_Job")
_T = TypeVar("_T")

# Submits a job, and returns without waiting for it.
Submit = Callable[[Callable[[], object]], object]

# A chunk of this many floats stays in a core's cache through several passes.
_CHUNK_VALUES = 2**18
_MAX_THREADS = 16


def thread_count() -> int:
    """The number of threads to use: the cores that this process may run on, up to a limit."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MAX_THREADS)


@contextmanager
def background_pool(threads: int, backlog: int | None = None) -> Iterator[Submit]:
    """A `ThreadPoolExecutor` with a bounded queue, whose jobs' errors are raised and not lost.

    Jobs start in order. The block waits for them all, even if it fails, and else raises their first error.
    Submitting one waits while more than `backlog` are unfinished, and may raise an earlier one's error.
    """
    pending: deque[Future[object]] = deque()

    def submit(job: Callable[[], object]) -> None:
        pending.append(pool.submit(job))
        while backlog is not None and len(pending) > backlog:
            pending.popleft().result()

    with ThreadPoolExecutor(threads, "renderkit-writer") as pool:
        yield submit
    for job in pending:
        job.result()


def parallel_map(
    function: Callable[[_Job], _T], jobs: Iterable[_Job], max_threads: int = _MAX_THREADS
) -> list[_T]:
    """`ThreadPoolExecutor.map` under the caller's `np.errstate`, which a new thread would not inherit."""
    context = copy_context()
    with ThreadPoolExecutor(min(max_threads, thread_count()), "renderkit-chunk") as pool:
        return list(pool.map(lambda job: context.copy().run(function, job), jobs))


def row_slices(count: int, rows: int) -> Iterator[slice]:
    """Consecutive slices of at most `rows` that cover `count` rows."""
    return (slice(first, min(first + rows, count)) for first in range(0, count, rows))


def map_row_chunks(function: Callable[[slice], _T], shape: tuple[int, ...], multiple: int = 1) -> list[_T]:
    """Calls `function` on threads for each slice of an array's rows, and returns the results in order.

    Each slice but the last has a multiple of `multiple` rows. The slices do not depend on the thread count.
    Chunks pay even on one thread: 12 megapixels are rounded to uint8 in 39 ms, against 63 ms as one array.
    """
    rows = max(_CHUNK_VALUES // (max(math.prod(shape[1:]), 1) * multiple), 1) * multiple
    chunks = list(row_slices(shape[0], rows))
    return [function(chunk) for chunk in chunks] if len(chunks) < 2 else parallel_map(function, chunks)
