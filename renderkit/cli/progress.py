"""Progress on stderr: a live bar on a terminal, and elsewhere a plain line every few seconds."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from renderkit.cli.printing import escape_controls, write_line
from renderkit.ranks import Ranks
from renderkit.train.callbacks import Callback, Progress

_SECONDS_BETWEEN_LINES = 2.0

# Takes the fraction that is done, from 0 to 1, and a short status text.
ProgressCallback = Callable[[float, str], None]


class FitProgress(Callback):
    """Shows how a fit stands, whenever its trainer has to wait anyway."""

    every = None

    def __init__(self, report: ProgressCallback) -> None:
        self.report = report

    def on_step(self, trainer: object, progress: Progress) -> None:
        status = f"step {progress.step:,}  {progress.psnr:.2f} dB  {progress.count:,} primitives"
        self.report(progress.fraction, f"{status}  {progress.seconds:.1f} s")


@contextmanager
def show_progress(name: str, quiet: bool) -> Iterator[ProgressCallback]:
    """Yields a callback that shows the progress of the task `name`."""
    if quiet:
        yield lambda done, status: None
    elif sys.stderr.isatty() and Ranks.from_env().world_size == 1:  # several bars would overwrite each other
        with _progress_bar(escape_controls(name)) as report:
            yield report
    else:
        yield _progress_lines(escape_controls(name))


def _progress_lines(name: str) -> ProgressCallback:
    due = time.monotonic()

    def report(done: float, status: str) -> None:
        nonlocal due
        if time.monotonic() >= due or done == 1:
            due = time.monotonic() + _SECONDS_BETWEEN_LINES
            write_line(f"{name}: {done:4.0%}  {status}", sys.stderr)

    return report


@contextmanager
def _progress_bar(name: str) -> Iterator[ProgressCallback]:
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
