"""Times writing splats as SOG and GLB, beside splat-transform if that is on the PATH.

    python -m benchmarks.splat_writing [FILE] [--device cuda]

With no file, the splats are a seeded million of SH degree 3.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import torch

from benchmarks import splat_scenes
from benchmarks.measure import MIB
from benchmarks.tables import Row, format_table
from renderkit.io.splats import Splats, read_splats, write_splats
from renderkit.io.splats.sog import encode_webp
from renderkit.io.splats.sog_encode import quantize, resolve_device

_SUFFIXES = (".sog", ".glb")
_PEER = "splat-transform"


@dataclass(frozen=True)
class Result:
    """A writer, the size of its file, and its time. A command that timed out has no size."""

    name: str
    writer: str
    mib: float | None
    seconds: float


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def run(splats: Splats, device: torch.device, repeats: int, peer_timeout: float | None) -> Iterator[Result]:
    """Times `write_splats`, and then whole commands that start from a PLY. The peer's runs on the CPU."""
    with tempfile.TemporaryDirectory() as folder:
        write_splats(ply := Path(folder, "in.ply"), splats)
        torch.zeros(1, device=device).item()  # starts CUDA, which is in the commands' times
        for suffix in _SUFFIXES:
            path = Path(folder, f"out{suffix}")
            write = partial(write_splats, path, splats, device=device)
            first, mib = _seconds(write), path.stat().st_size / MIB
            yield Result(suffix, "`write_splats`, first call", mib, first)
            if repeats:
                yield Result(suffix, "`write_splats`", mib, median(_seconds(write) for _ in range(repeats)))
            ours = [sys.executable, "-m", "renderkit", "convert", "--quiet", "--device", str(device)]
            yield _time_command("`renderkit convert`", ours, ply, path, None)
            if peer_timeout and shutil.which(_PEER):
                yield _time_command(_PEER, [_PEER, "--quiet", "--gpu", "cpu"], ply, path, peer_timeout)


def _time_command(writer: str, command: list[str], ply: Path, path: Path, timeout: float | None) -> Result:
    path.unlink(missing_ok=True)
    try:
        seconds = _seconds(partial(subprocess.run, [*command, ply, path], check=True, timeout=timeout))
    except subprocess.TimeoutExpired as stopped:
        return Result(path.suffix, writer, None, stopped.timeout)
    return Result(path.suffix, writer, path.stat().st_size / MIB, seconds)


def table(results: Iterable[Result]) -> list[Row]:
    return [
        {
            "Format": f"`{result.name}`",
            "Writer": result.writer,
            "MiB": "" if result.mib is None else f"{result.mib:.1f}",
            "Seconds": f"over {result.seconds:.0f}" if result.mib is None else f"{result.seconds:.2f}",
        }
        for result in results
    ]


def stage_table(splats: Splats, device: torch.device) -> list[Row]:
    """The time to quantise each of a SOG's images, and to compress it. In a write, threads overlap them."""
    rows, start = [], time.perf_counter()
    for name, pixels in quantize(splats, device, {}):
        quantized = time.perf_counter()
        size = len(encode_webp(pixels))
        rows.append(
            {
                "Image": f"`{name}`",
                "Bytes a splat": f"{size / splats.count:.2f}",
                "Quantising, s": f"{quantized - start:.2f}",
                "WebP, s": f"{time.perf_counter() - quantized:.2f}",
            }
        )
        start = time.perf_counter()
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", nargs="?", type=Path, help="a splat file whose up is -y")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--repeats", type=int, default=3, help="calls after the first")
    parser.add_argument("--peer-timeout", type=float, default=300, help=f"seconds; 0 leaves {_PEER} out")
    options = parser.parse_args()
    splats = read_splats(options.file) if options.file else splat_scenes.make_scene("room_1m").splats()
    device = resolve_device(options.device)
    print(f"{splats.count:,} splats of degree {splats.degree} on {device}\n")
    print(format_table(table(run(splats, device, options.repeats, options.peer_timeout))), end="\n\n")
    print(format_table(stage_table(splats, device)))


if __name__ == "__main__":
    main()
