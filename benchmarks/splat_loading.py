"""Times loading a million splats of SH degree 3 from each format, with the file in the page cache."""

import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from benchmarks import splat_scenes
from benchmarks.measure import MIB, Benchmarker, Repeats
from benchmarks.tables import Row
from renderkit import load
from renderkit.io.splats import write_splats
from renderkit.io.splats.formats import SPLAT_OUTPUT_SUFFIXES

_REPEATS = Repeats(5, 5, 0)


@dataclass(frozen=True)
class Result:
    """A format's suffix, the size of its file, and the median time to load it."""

    name: str
    mib: float
    ms: float


def run() -> Iterator[Result]:
    splats, bench = splat_scenes.make_scene("room_1m").splats(), Benchmarker(torch.device("cpu"))
    with tempfile.TemporaryDirectory() as folder:
        for suffix in SPLAT_OUTPUT_SUFFIXES:
            path = Path(folder, f"room{suffix}")
            write_splats(path, splats)
            [ms] = bench.time_ms([[partial(load, path, device="cpu")]], _REPEATS)
            yield Result(suffix, path.stat().st_size / MIB, ms)


def table(results: Iterable[Result]) -> list[Row]:
    return [
        {"Format": f"`{result.name}`", "MiB": f"{result.mib:.0f}", "Seconds": f"{result.ms / 1000:.2f}"}
        for result in results
    ]
