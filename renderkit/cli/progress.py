"""A fit's progress on stderr: a live bar on a terminal, and a plain line now and then elsewhere."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from renderkit.cli.common import printable
from renderkit.fitting.events import Listener, Progress

_SECONDS_BETWEEN_LINES = 2.0


def _status(progress: Progress) -> str:
    return (
        f"step {progress.step:,}  {progress.psnr:.2f} dB  {progress.count:,} items  {progress.seconds:.1f} s"
    )


@contextmanager
def show_progress(name: str, quiet: bool) -> Iterator[Listener | None]:
    name = printable(name)
    if quiet:
        yield None
    elif sys.stderr.isatty():
        with _bar(name) as listener:
            yield listener
    else:
        yield _lines(name)


def _lines(name: str) -> Listener:
    due = 0.0

    def listen(progress: Progress) -> None:
        nonlocal due
        if progress.seconds >= due or progress.position == 1:
            due = progress.seconds + _SECONDS_BETWEEN_LINES
            print(f"{name}: {progress.position:4.0%}  {_status(progress)}", file=sys.stderr)

    return listen


@contextmanager
def _bar(name: str) -> Iterator[Listener]:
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
        yield lambda progress: bar.update(task, completed=progress.position, status=_status(progress))
