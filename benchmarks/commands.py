"""Whole commands, from the start of the process to its end, beside one that only starts torch."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch

HEADER = ["command", "seconds", "baseline, seconds", "difference"]

_CONFIGS = Path(__file__).resolve().parents[1] / "configs"
_SCENES = "blobs.yaml", "dandelion.yaml"
_WARM_UPS, _REPEATS = 1, 3


@dataclass(frozen=True)
class Row:
    name: str
    seconds: float
    baseline_seconds: float

    def cells(self) -> list[str]:
        ours, baseline = self.seconds, self.baseline_seconds
        return [f"`{self.name}`", f"{ours:.2f}", f"{baseline:.2f}", f"{ours - baseline:+.2f}"]


def _seconds(arguments: list[str]) -> float:
    """In an empty folder, with the packages that this process sees."""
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


def rows(photo: Path, device: torch.device) -> list[Row]:
    """Medians. The commands take turns, as a host's speed drifts."""
    wait = f"; torch.zeros(1, device='{device}'); torch.cuda.synchronize('{device}')"
    baseline = ["-c", "import torch" + (wait if device.type == "cuda" else "")]
    jobs = [*(("render", _CONFIGS / scene) for scene in _SCENES), ("fit", photo.resolve())]
    commands = {"--help": ["--help"]}
    commands |= {f"{verb} {path.name}": [verb, str(path), "--device", str(device)] for verb, path in jobs}
    lines = [baseline, *(["-m", "renderkit", *arguments] for arguments in commands.values())]
    rounds = [[*map(_seconds, lines)] for _ in range(_WARM_UPS + _REPEATS)][_WARM_UPS:]
    start, *medians = map(statistics.median, zip(*rounds, strict=True))
    return [Row(f"renderkit {name}", seconds, start) for name, seconds in zip(commands, medians, strict=True)]
