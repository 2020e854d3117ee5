"""Measures each op's workloads, and tabulates them beside their peers and their floors."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from benchmarks import (
    gaussians2d,
    gaussians3d,
    hashgrid,
    mixed,
    mvp,
    pointops,
    spheres_points,
    ssim,
    train_step,
)
from benchmarks.measure import MIB, Benchmarker
from benchmarks.roofline import Ceilings, Floor
from benchmarks.tables import Row, format_figures
from benchmarks.workload import Builders, Peer, Workload


class Op(NamedTuple):
    """An op's section in docs/performance.md."""

    title: str
    workloads: Builders
    unit: str | None = None
    """What `Workload.pairs` counts, if the CPU's table gives a time for each."""


OPS = [
    Op("2D Gaussians", gaussians2d.WORKLOADS, "pair"),
    Op("3D Gaussians", gaussians3d.WORKLOADS, "pair"),
    Op("Spheres", spheres_points.SPHERE_WORKLOADS, "pair"),
    Op("Points", spheres_points.POINT_WORKLOADS, "pair"),
    Op("Volumetric primitives (MVP)", mvp.WORKLOADS, "sample"),
    Op("Mixed scenes", mixed.WORKLOADS),
    Op("Hash grid", hashgrid.WORKLOADS),
    Op("k nearest neighbours", pointops.KNN_WORKLOADS),
    Op("Farthest-point sampling", pointops.FPS_WORKLOADS),
    Op("Ball query", pointops.BALL_QUERY_WORKLOADS),
    Op("Chamfer distance", pointops.CHAMFER_WORKLOADS),
    Op("Grouping", pointops.GROUP_WORKLOADS),
    Op("SSIM", ssim.WORKLOADS),
    Op("Training step", train_step.WORKLOADS),
]
WORKLOADS: Builders = {name: build for op in OPS for name, build in op.workloads.items()}

_PROFILED_CALLS = 8


@dataclass(frozen=True)
class Result:
    """A workload's figures. `ms`, `kernel_ms` and `floors` have an entry for each pass."""

    name: str
    size: str
    ms: list[float]
    kernel_ms: list[float] | None
    pairs: float | None
    floors: list[Floor]
    peers: list[Peer]
    mib: float | None


def run(name: str, bench: Benchmarker, ceilings: Ceilings) -> Result:
    """Builds and measures one workload."""
    gc.collect()
    before = torch.cuda.memory_allocated() if bench.on_gpu else 0
    workload = WORKLOADS[name](bench.device)
    steps, reset = workload.epoch or (1, None)
    ms = [time / steps for time in bench.time_ms(workload.passes, reset=reset)]
    kernel_ms = mib = None
    if bench.on_gpu:
        kernel_ms = [time / steps for time in bench.kernel_ms(workload.passes, _PROFILED_CALLS // steps)]
        resident = (torch.cuda.memory_allocated() - before) / MIB if workload.epoch else 0
        mib = resident + bench.peak_mib(workload.passes)
    elif not workload.epoch:
        mib = bench.peak_mib(workload.passes)
    floors = [*map(ceilings.floor, workload.work)]
    peers = _measure_peers(workload, Benchmarker(bench.device))
    return Result(name, workload.size, ms, kernel_ms, workload.pairs, floors, peers, mib)


def _measure_peers(workload: Workload, bench: Benchmarker) -> list[Peer]:
    """The recorded peers on a GPU that has some; otherwise the live peer, measured now."""
    if bench.on_gpu and workload.peers:
        return [*workload.peers]
    if workload.live_peer is None:
        return []
    name, version, passes, in_torch = workload.live_peer
    return [Peer(name, version, bench.time_ms(passes), bench.peak_mib(passes) if in_torch else None)]


def _format_ratios(peer: Peer, result: Result) -> str:
    return format_figures(theirs / ours for theirs, ours in zip(peer.ms, result.ms, strict=True))


def gpu_tables(results: Sequence[Result], gpu: str) -> tuple[list[Row], list[Row]]:
    """An op's table beside its fastest peer, and the table of its other peers."""
    rows: list[Row] = []
    other_rows: list[Row] = []
    for result in results:
        name, mib = f"`{result.name}`", format_figures([result.mib])
        peers = sorted(result.peers, key=lambda peer: peer.ms[-1])
        best = peers[0] if peers else None
        rows.append(
            {
                "Workload": name,
                "Size": result.size,
                f"{gpu}, ms": format_figures(result.ms),
                "Best peer, ms": f"{best.name}: {format_figures(best.ms)}" if best else "",
                "Peer / ours": _format_ratios(best, result) if best else "",
                "MiB": f"{mib} ({format_figures([best.mib])})" if best and best.mib else mib,
            }
        )
        other_rows += [
            {
                "Workload": name,
                "Other peer, ms": f"{peer.name}: {format_figures(peer.ms)}",
                "Peer / ours": _format_ratios(peer, result),
                "Peer's MiB": format_figures([peer.mib]),
            }
            for peer in peers[1:]
        ]
    return rows, other_rows


def cpu_table(results: Sequence[Result], unit: str | None) -> list[Row]:
    """An op's CPU times, with the time per `unit` or the speed-up over its live peer."""
    rows = []
    for result in results:
        row = {"Workload": f"`{result.name}`", "CPU, ms": format_figures(result.ms)}
        if unit and result.pairs:
            row[f"ns per {unit}"] = format_figures(1e6 * ms / result.pairs for ms in result.ms)
        rows.append(
            row | {f"Speed-up over {peer.name}": _format_ratios(peer, result) for peer in result.peers}
        )
    return rows


def floor_table(results: Sequence[Result]) -> list[Row]:
    """Each workload's floor, beside its kernel time on a GPU."""

    def format_floor(floor: Floor) -> str:
        return f"{floor.ms:.2g} {floor.bound}" if floor.ms < 10 else f"{floor.ms:.0f} {floor.bound}"

    return [
        {
            "Workload": f"`{result.name}`",
            "Kernel time, ms": format_figures(result.kernel_ms or []),
            "Floor, ms": " / ".join(map(format_floor, result.floors)),
        }
        for result in results
    ]


def peer_table(results: Sequence[Result]) -> list[Row]:
    versions = {peer.name: peer.version for result in results for peer in result.peers}
    return [{"Peer": name, "Version": version} for name, version in versions.items()]
