"""Times each op on seeded workloads, beside the peers' recorded figures, and optionally fits and files."""

import argparse
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from statistics import fmean

import torch

from benchmarks import (
    captures,
    files,
    fits,
    gaussians2d,
    gaussians3d,
    growth,
    hashgrid,
    mvp,
    pointops,
    ssim,
    surfaces,
)
from benchmarks.measure import Call, Render, Workload, kernel_milliseconds, milliseconds, peak_mib
from benchmarks.meter import Meter
from benchmarks.tables import print_table
from renderkit.ops.native import choose_device

WORKLOADS = [*gaussians2d.WORKLOADS, *gaussians3d.WORKLOADS, *surfaces.WORKLOADS, *mvp.WORKLOADS]


def op_row(workload: Workload, device: torch.device) -> list[str]:
    case, peer = workload.build(device), workload.peer
    gradient = torch.randn_like(_pictures(case.renders[0])[0])

    def backward(render: Render) -> None:
        pictures = _pictures(render)
        torch.autograd.grad(pictures[0], case.inputs, gradient)

    boths: list[Call] = [partial(backward, render) for render in case.renders]

    def means(measure: Callable[[Call], float]) -> list[float]:
        with torch.no_grad():
            forward = fmean(map(measure, case.renders))
        return [forward, fmean(map(measure, boths))]

    ours = means(partial(milliseconds, device=device))
    detail = means(kernel_milliseconds) if device.type == "cuda" else [ms * 1e6 / case.pairs for ms in ours]
    theirs = [peer.forward_ms, peer.both_ms]
    ratios = [their / our for their, our in zip(theirs, ours, strict=True)]
    memory = f"{max(peak_mib(call, device) for call in boths):.1f}"
    return [
        workload.name,
        _pair(ours),
        _pair(detail),
        memory,
        _pair(theirs),
        _pair(ratios),
        str(peer.mib or "-"),
        peer.name,
    ]


def _pictures(render: Render) -> tuple[torch.Tensor, ...]:
    pictures = render()
    return pictures if isinstance(pictures, tuple) else (pictures,)


def _pair(values: list[float]) -> str:
    return " / ".join(f"{value:.0f}" if value >= 100 else f"{value:.3g}" for value in values)


def _print_table(header: list[str], rows: Iterable[list[str]]) -> None:
    """As Markdown, a row as soon as it is measured."""
    print()
    for group in ([header, ["---"] * len(header)], rows):
        for row in group:
            print("| " + " | ".join(cell.replace("|", "\\|").ljust(16) for cell in row) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", default="auto", help="auto (default), cpu, cuda or cuda:N")
    parser.add_argument(
        "--only",
        nargs="+",
        default=[""],
        metavar="TEXT",
        help="the workloads with any of these in their name",
    )
    parser.add_argument("--fit", nargs="+", type=Path, default=[], metavar="PICTURE", help="also fit these")
    parser.add_argument("--train", nargs="+", type=Path, default=[], metavar="CAPTURE", help="and these")
    parser.add_argument("--files", action="store_true", help="also load a million splats from each format")
    parser.add_argument("--one-thread", action="store_true", help="keep autograd on the calling thread")
    parser.add_argument("--growth", action="store_true", help="how time and memory grow, in place of the ops")
    parser.add_argument("--deterministic", action="store_true", help="time in torch's deterministic mode")
    options = parser.parse_args()

    def chosen(name: str) -> bool:
        return any(text in name for text in options.only)

    torch.autograd.set_multithreading_enabled(not options.one_thread)
    device = choose_device(options.device)
    if on_gpu := device.type == "cuda":
        torch.cuda.set_device(device)
    print(torch.cuda.get_device_name() if on_gpu else f"CPU, {torch.get_num_threads()} threads", end=", ")
    print(f"torch {torch.__version__}")
    if options.growth:
        meter = Meter(device, options.deterministic)
        print_table(
            growth.HEADER, (row(name, meter).cells() for name, row in growth.ROWS.items() if chosen(name))
        )
        return
    print("Pairs of figures are forward / forward + backward. The peers' were recorded on an H100.")
    detail = "kernels, ms" if on_gpu else "ns a pair"
    header = ["workload", "ms", detail, "MiB", "peer, ms", "peer / ours", "peer, MiB", "peer"]
    _print_table(header, (op_row(workload, device) for workload in WORKLOADS if chosen(workload.name)))
    if clouds := [workload for workload in pointops.WORKLOADS if chosen(workload.name)]:
        _print_table(pointops.header(device), (row for each in clouds for row in pointops.rows(each, device)))
    if grids := [workload for workload in hashgrid.WORKLOADS if chosen(workload.name)]:
        _print_table(hashgrid.header(device), (row for each in grids for row in hashgrid.rows(each, device)))
    if sizes := [name for name in ssim.SIZES if chosen(name)]:
        _print_table(ssim.HEADER, (ssim.row(name, device) for name in sizes))
    if steps := [name for name in captures.STEP_PEERS if chosen(name)]:
        _print_table(captures.STEP_HEADER, (captures.step_row(name, device) for name in steps))
    if options.train:
        _print_table(captures.FIT_HEADER, captures.fit_rows(options.train, device))
    if options.fit:
        _print_table(fits.HEADER, fits.rows(options.fit, device))
    if options.files:
        _print_table(files.HEADER, files.rows())


if __name__ == "__main__":
    main()
