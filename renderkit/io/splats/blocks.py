"""Processing rows in cache-sized blocks on a thread pool. NumPy releases the GIL."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from operator import call

import numpy as np

from renderkit.io.threads import parallel_map, row_slices

BLOCK_ROWS = 8192
_MAX_THREADS = 4  # more would only contend for memory and the GIL


def row_blocks(count: int) -> Iterator[slice]:
    """Consecutive slices of at most `BLOCK_ROWS` that cover `count` rows."""
    return row_slices(count, BLOCK_ROWS)


def run_jobs(jobs: Iterable[Callable[[], object]]) -> None:
    """Runs each job as soon as the iterable yields it, with NumPy's floating-point warnings off."""
    with np.errstate(all="ignore"):
        parallel_map(call, jobs, _MAX_THREADS)


def for_each_block(count: int, work: Callable[[slice], object]) -> None:
    """Calls `work` on every block of `count` rows, in parallel."""
    run_jobs(partial(work, block) for block in row_blocks(count))
