"""Processing rows in cache-sized blocks on a thread pool. NumPy releases the GIL."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from renderkit.io.threads import thread_count

BLOCK_ROWS = 8192
_MAX_THREADS = 4  # more would only contend for memory and the GIL


def row_blocks(count: int) -> Iterator[slice]:
    """Consecutive slices of at most `BLOCK_ROWS` that cover `count` rows."""
    return (slice(start, min(start + BLOCK_ROWS, count)) for start in range(0, count, BLOCK_ROWS))


def run_jobs(jobs: Iterable[Callable[[], object]]) -> None:
    """Runs each job as soon as the iterable yields it, with NumPy's floating-point warnings off."""
    with ThreadPoolExecutor(min(_MAX_THREADS, thread_count())) as pool:
        list(pool.map(_run_without_fp_warnings, jobs))


def for_each_block(count: int, work: Callable[[slice], object]) -> None:
    """Calls `work` on every block of `count` rows, in parallel."""
    run_jobs(partial(work, block) for block in row_blocks(count))


def _run_without_fp_warnings(job: Callable[[], object]) -> None:
    with np.errstate(all="ignore"):
        job()
