"""Times whole commands, from the start of the process to its end, beside one that only imports torch."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.tables import Row

_CONFIGS = Path(__file__).resolve().parents[1] / "configs"
_SCENES = "blobs.yaml", "dandelion.yaml"
_WARM_UPS, _REPEATS = 1, 3


@dataclass(frozen=True)
class Result:
    """A command's median time, and that of starting torch on the same device."""

    name: str
    seconds: float
    baseline_seconds: float


def _time_python(arguments: list[str]) -> float:
    """Runs Python in an empty folder, with the packages that this process sees, and returns the seconds."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(Path(path).resolve()) for path in sys.path)}
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        done = subprocess.run(
            [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True
        )
        seconds = time.perf_counter() - began
    if done.returncode:
        raise SystemExit(f"python {' '.join(arguments)} failed:\n{done.stderr}")
    return seconds


def run(photo: Path, device: torch.device) -> list[Result]:
    """Times each command. Their repeats are interleaved, because a host's speed drifts."""
    start_cuda = f"; torch.zeros(1, device='{device}'); torch.cuda.synchronize('{device}')"
    baseline = ["-c", "import torch" + (start_cuda if device.type == "cuda" else "")]
    jobs = [*(("render", _CONFIGS / scene) for scene in _SCENES), ("fit", photo.resolve())]
    commands = {"--help": ["--help"]}
    commands |= {f"{verb} {path.name}": [verb, str(path), "--device", str(device)] for verb, path in jobs}
    lines = [baseline, *(["-m", "renderkit", *arguments] for arguments in commands.values())]
    rounds = [[*map(_time_python, lines)] for _ in range(_WARM_UPS + _REPEATS)][_WARM_UPS:]
    start, *medians = map(statistics.median, zip(*rounds, strict=True))
    return [
        Result(f"renderkit {name}", seconds, start) for name, seconds in zip(commands, medians, strict=True)
    ]


def table(results: Sequence[Result], device_name: str) -> list[Row]:
    """The baseline, and then each command."""
    times = {'python -c "import torch"': results[0].baseline_seconds}
    times |= {result.name: result.seconds for result in results}
    return [
        {"Command": f"`{name}`", f"{device_name}, s": f"{seconds:.2f}"} for name, seconds in times.items()
    ]
