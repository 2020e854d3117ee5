"""Progress on stderr: a live bar on a terminal, and a plain line now and then elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from renderkit.cli.common import emit, printable
from renderkit.fitting.events import Listener, Progress
from renderkit.ranks import Ranks

_SECONDS_BETWEEN_LINES = 2.0

# Takes the share that is done, from 0 to 1, and a few words on how it stands.
Report = Callable[[float, str], None]


def _status(progress: Progress) -> str:
    return (
        f"step {progress.step:,}  {progress.psnr:.2f} dB  {progress.count:,} items  {progress.seconds:.1f} s"
    )


@contextmanager
def show_progress(name: str, quiet: bool) -> Iterator[Listener | None]:
    """Of a fit."""
    with reporting(name, quiet) as report:
        yield None if quiet else lambda progress: report(progress.position, _status(progress))


@contextmanager
def reporting(name: str, quiet: bool) -> Iterator[Report]:
    if quiet:
        yield lambda done, status: None
    elif sys.stderr.isatty() and Ranks.launched().size == 1:  # several bars would draw over each other
        with _bar(printable(name)) as report:
            yield report
    else:
        yield _lines(printable(name))


def _lines(name: str) -> Report:
    due = time.monotonic()

    def report(done: float, status: str) -> None:
        nonlocal due
        if time.monotonic() >= due or done == 1:
            due = time.monotonic() + _SECONDS_BETWEEN_LINES
            emit(f"{name}: {done:4.0%}  {status}", sys.stderr)

    return report


@contextmanager
def _bar(name: str) -> Iterator[Report]:
    from rich import progress as rich
    from rich.console import Console

    columns = (
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        rich.TaskProgressColumn(),
        rich.TextColumn("{task.fields[status]}"),
        rich.TimeRemainingColumn(),
    )
    with rich.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(name, total=1, status="")
        yield lambda done, status: bar.update(task, completed=done, status=status)
