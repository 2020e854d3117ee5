"""The benchmarks' command line. It prints the tables of docs/performance.md and docs/scaling.md."""

import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer
from typer import Option

from benchmarks import commands, fits, growth, op_times, roofline, splat_loading, trained
from benchmarks.measure import Benchmarker
from benchmarks.report import Report
from benchmarks.tables import print_section
from renderkit.errors import InputError, MachineError
from renderkit.ops.native import choose_device

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def _select(names: Iterable[str], only: Sequence[str] | None) -> list[str]:
    return [name for name in names if not only or any(text in name for text in only)]


def _short_name(machine: str) -> str:
    """A GPU's model, for a column's heading: H100 from "NVIDIA H100 80GB HBM3"."""
    return model[0] if (model := re.search(r"\w*\d\w*", machine)) else machine


def _run_ops(names: Sequence[str], bench: Benchmarker, report: Report, device_name: str) -> None:
    """Prints each op's tables when its workloads are done, and then the peers' versions and the floors."""
    ceilings = roofline.measure_ceilings(bench.device)
    report.data["ceilings"] = asdict(ceilings)
    run = partial(op_times.run, bench=bench, ceilings=ceilings)
    all_results = []
    for op in op_times.OPS:
        results = report.collect(
            "ops", report.run_each((name for name in names if name in op.workloads), run)
        )
        if bench.on_gpu:
            print_section(op.title, *op_times.gpu_tables(results, device_name))
        else:
            print_section(op.title, op_times.cpu_table(results, op.unit))
        all_results += results
    print_section("Peers", op_times.peer_table(all_results))
    print_section(f"Floors on the {device_name}", op_times.floor_table(all_results))
    print(f"\nFloors are bound by memory (m), at {ceilings.bytes_a_second / 1e9:,.0f} GB/s,", end=" ")
    print(f"or by arithmetic (a), at {ceilings.operations_a_second / 1e9:,.0f} GFLOP/s.")


@app.command()
def main(
    requested_device: Annotated[str, Option("--device", help="auto, cpu, cuda or cuda:N.")] = "auto",
    only: Annotated[
        list[str] | None,
        Option("--only", metavar="TEXT", help="The workloads with this in their name, or none. Repeatable."),
    ] = None,
    json_path: Annotated[
        Path | None, Option("--json", dir_okay=False, help="Save every result's raw figures here.")
    ] = None,
    deterministic: Annotated[
        bool, Option("--deterministic", help="Time the ops in torch's deterministic mode.")
    ] = False,
    one_thread: Annotated[bool, Option("--one-thread", help="Keep autograd on the calling thread.")] = False,
    run_growth: Annotated[
        bool, Option("--growth", help="In place of the ops: how their time and memory grow.")
    ] = False,
    command_photo: Annotated[
        Path | None,
        Option(
            "--commands",
            metavar="PHOTO",
            exists=True,
            help="In place of the ops: whole commands, with a fit of this.",
        ),
    ] = None,
    images: Annotated[
        list[Path] | None, Option("--fit", metavar="IMAGE", exists=True, help="Also fit this. Repeatable.")
    ] = None,
    captures: Annotated[
        list[Path] | None,
        Option("--train", metavar="CAPTURE", exists=True, help="Also train on this. Repeatable."),
    ] = None,
    runs: Annotated[
        list[Path] | None,
        Option(
            "--trained", metavar="RUN", exists=True, help="Also rasterise this run of a capture. Repeatable."
        ),
    ] = None,
    files: Annotated[bool, Option("--files", help="Also load a million splats from each format.")] = False,
) -> None:
    """Times each op on seeded workloads, beside its peers and its floor."""
    workloads = growth.WORKLOADS if run_growth else op_times.WORKLOADS
    for text in only or []:
        if text != "none" and not _select(workloads, [text]):
            raise typer.BadParameter(f"no workload has {text!r} in its name", param_hint="--only")
    names = _select(workloads, only)

    torch.autograd.set_multithreading_enabled(not one_thread)
    device = choose_device(requested_device)
    bench = Benchmarker(device, deterministic)
    if bench.on_gpu:
        torch.cuda.set_device(device)
    machine = torch.cuda.get_device_name() if bench.on_gpu else f"CPU, {torch.get_num_threads()} threads"
    device_name = _short_name(machine) if bench.on_gpu else "CPU"
    modes = {"deterministic": deterministic, "one_thread": one_thread}
    print(machine, f"torch {torch.__version__}", *filter(modes.get, modes), sep=", ")
    print("Two figures in a cell are forward / forward + backward.")
    report = Report(json_path, device=machine, torch=torch.__version__, **modes)

    if run_growth:
        cases = report.collect("growth", report.run_each(names, partial(growth.run, bench=bench)))
        print_section(f"Growth on the {device_name}", growth.table(cases))
    elif names and not command_photo:
        _run_ops(names, bench, report, device_name)
    if command_photo:
        times = report.collect("commands", commands.run(command_photo, device))
        print_section("Whole commands", commands.table(times, device_name))
    if captures:
        curves = report.collect("captures", fits.run_gaussians(captures, device))
        others = report.collect("captures", fits.run_captures(captures, device))
        print_section("Fitting a capture", fits.curve_table(curves), fits.capture_table(others, device_name))
    if runs:
        scenes = report.collect("trained", (trained.run(path, bench) for path in runs))
        print_section("Trained scenes", trained.table(scenes, device_name))
    if images:
        fused = report.collect("images", fits.run_fused(images, device))
        print_section("Fitting an image", fits.fused_table(fused, device_name))
        others = report.collect("images", fits.run_others(images, device))
        print_section("Other losses and types", fits.others_table(others, device_name))
    if files:
        print_section("Loading splats", splat_loading.table(report.collect("files", splat_loading.run())))
    if report.data["failed"]:
        raise typer.Exit(1)


if __name__ == "__main__":
    try:
        app(prog_name="python -m benchmarks")
    except (InputError, MachineError) as error:
        sys.exit(f"error: {error}")
