"""The table of every workload's time and memory, beside its floor and its peers."""

import gc
from dataclasses import dataclass

import torch

from benchmarks import gaussians2d, gaussians3d, hashgrid, mixed, mvp, pointops, ssim, steps, surfaces
from benchmarks.floors import Ceilings, Floor
from benchmarks.meter import MIB, Meter
from benchmarks.tables import figures, ratios
from benchmarks.workload import Case, Peer, Workloads

WORKLOADS: Workloads = {
    name: build
    for family in (gaussians2d, gaussians3d, surfaces, mvp, mixed, hashgrid, pointops, ssim, steps)
    for name, build in family.WORKLOADS.items()
}

_PROFILED_CALLS = 8


def header(meter: Meter) -> list[str]:
    detail = "its kernels, ms" if meter.on_gpu else "ns a pair"
    return [
        "workload",
        "size",
        "ms",
        detail,
        "floor, ms",
        "peer",
        "peer, ms",
        "peer / ours",
        "MiB",
        "peer, MiB",
    ]


@dataclass(frozen=True)
class Row:
    name: str
    size: str
    ms: list[float]
    kernel_ms: list[float] | None
    pairs: float | None
    floors: list[Floor]
    peers: list[Peer]
    mib: float | None

    def cells(self) -> list[str]:
        detail = self.kernel_ms or ([1e6 * ms / self.pairs for ms in self.ms] if self.pairs else [])
        return [
            f"`{self.name}`",
            self.size,
            figures(self.ms),
            figures(detail),
            " / ".join(
                f"{floor.ms:.2g} {floor.bound}" if floor.ms < 10 else f"{floor.ms:.0f} {floor.bound}"
                for floor in self.floors
            ),
            "; ".join(f"{peer.name} {peer.version}" for peer in self.peers) or "-",
            "; ".join(figures(peer.ms) for peer in self.peers) or "-",
            "; ".join(figures(ratios(peer.ms, self.ms)) for peer in self.peers) or "-",
            figures([self.mib]),
            "; ".join(figures([peer.mib]) for peer in self.peers) or "-",
        ]


def row(name: str, meter: Meter, ceilings: Ceilings) -> Row:
    gc.collect()
    before = torch.cuda.memory_allocated() if meter.on_gpu else 0
    case = WORKLOADS[name](meter.device)
    count, reset = case.epoch or (1, None)
    ms = [time / count for time in meter.milliseconds(case.passes, reset=reset)]
    kernel_ms = mib = None
    if meter.on_gpu:
        kernel_ms = [
            time / count for time in meter.kernel_milliseconds(case.passes, _PROFILED_CALLS // count)
        ]
        held = (torch.cuda.memory_allocated() - before) / MIB if case.epoch else 0
        mib = held + meter.mib(case.passes)
    elif not case.epoch:
        mib = meter.mib(case.passes)
    floors = [*map(ceilings.floor, case.works)]
    return Row(name, case.size, ms, kernel_ms, case.pairs, floors, _peers(case, Meter(meter.device)), mib)


def _peers(case: Case, meter: Meter) -> list[Peer]:
    if meter.on_gpu and case.peers:
        return [*case.peers]
    if case.rival is None:
        return []
    name, version, passes, in_torch = case.rival
    return [Peer(name, version, meter.milliseconds(passes), meter.mib(passes) if in_torch else None)]
