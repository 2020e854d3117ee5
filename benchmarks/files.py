"""Loading a million splats of degree 3 from each format, with the file in the system's cache."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from benchmarks import splat_scenes
from benchmarks.meter import MIB, Meter, Repeats
from renderkit import load
from renderkit.io.splats import write_splats

HEADER = ["format", "MiB", "load, ms"]

_FIVE = Repeats(5, 5, 0)


def rows() -> Iterator[list[str]]:
    splats = splat_scenes.make("room_1m").splats()
    with tempfile.TemporaryDirectory() as folder:
        for ending in (".ply", ".compressed.ply", ".splat", ".spz"):
            path = Path(folder, f"room{ending}")
            write_splats(path, splats)
            [time] = Meter(torch.device("cpu")).milliseconds([[partial(load, path, device="cpu")]], _FIVE)
            yield [ending, f"{path.stat().st_size / MIB:.0f}", f"{time:.0f}"]
