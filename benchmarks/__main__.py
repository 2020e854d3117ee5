"""Times each op on seeded workloads, beside its floor and its peers."""

import argparse
import json
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import commands, files, fits, floors, growth, speed
from benchmarks.meter import Meter
from benchmarks.tables import print_table
from renderkit.errors import InputError, MachineError
from renderkit.ops.native import choose_device

Row = speed.Row | growth.Row | commands.Row


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--device", default="auto", help="auto (default), cpu, cuda or cuda:N")
    add(
        "--only",
        nargs="+",
        default=[""],
        metavar="TEXT",
        help="the rows with any of these in their name, or none",
    )
    add("--json", type=Path, metavar="FILE", help="save the raw numbers of the ops, --growth and --commands")
    add("--deterministic", action="store_true", help="time the ops in torch's deterministic mode")
    add("--one-thread", action="store_true", help="keep autograd on the calling thread")
    add("--growth", action="store_true", help="in place of the ops: how their time and memory grow")
    add(
        "--commands",
        type=Path,
        metavar="PHOTO",
        help="in place of the ops: whole commands, with a fit of this",
    )
    add("--fit", nargs="+", type=Path, default=[], metavar="PICTURE", help="also fit these")
    add("--train", nargs="+", type=Path, default=[], metavar="CAPTURE", help="and these")
    add("--files", action="store_true", help="also load a million splats from each format")
    options = parser.parse_args()
    for path in filter(None, [options.commands, *options.fit, *options.train]):
        if not path.exists():
            parser.error(f"{path}: no such file")
    names = growth.ROWS if options.growth else speed.WORKLOADS
    for text in options.only:
        if text != "none" and not any(text in name for name in names):
            parser.error(f"--only: no row has {text!r} in its name")
    return options


class Report:
    """Prints and saves each row as it comes, so that a run that is cut short loses none."""

    def __init__(self, path: Path | None, **facts: Any) -> None:
        self.path = path
        self.facts: dict[str, Any] = facts | {"failed": []}

    def measured(self, names: Iterable[str], measure: Callable[[str], Row]) -> Iterator[Row]:
        """One that fails is listed, and does not stop the rest."""
        for name in names:
            try:
                yield measure(name)
            except RuntimeError:
                print(f"{name}: {traceback.format_exc()}", file=sys.stderr)
                self._add("failed", name)

    def table(self, key: str, header: Sequence[str], rows: Iterable[Row]) -> None:
        def saved(row: Row) -> list[str]:
            self._add(key, asdict(row))
            return row.cells()

        print_table(header, map(saved, rows))

    def _add(self, key: str, entry: object) -> None:
        self.facts.setdefault(key, []).append(entry)
        if self.path:
            self.path.write_text(json.dumps(self.facts, indent=1) + "\n")


def main() -> int:
    options = _options()
    torch.autograd.set_multithreading_enabled(not options.one_thread)
    device = choose_device(options.device)
    meter = Meter(device, options.deterministic)
    if meter.on_gpu:
        torch.cuda.set_device(device)
    machine = torch.cuda.get_device_name() if meter.on_gpu else f"CPU, {torch.get_num_threads()} threads"
    modes = {"deterministic": options.deterministic, "one_thread": options.one_thread}
    print(machine, f"torch {torch.__version__}", *filter(modes.get, modes), sep=", ")
    print("Pairs of figures are forward / forward + backward.")
    report = Report(options.json, device=machine, torch=torch.__version__, **modes)

    def chosen(names: Iterable[str]) -> list[str]:
        return [name for name in names if any(text in name for text in options.only)]

    if not (options.growth or options.commands) and (names := chosen(speed.WORKLOADS)):
        ceilings = floors.measure_ceilings(device)
        report.facts["ceilings"] = asdict(ceilings)
        print(f"Floors are bound by memory (m), at {ceilings.bytes_a_second / 1e9:,.0f} GB/s,", end=" ")
        print(f"or by arithmetic (a), at {ceilings.operations_a_second / 1e9:,.0f} GFLOP/s.")
        rows = report.measured(names, partial(speed.row, meter=meter, ceilings=ceilings))
        report.table("ops", speed.header(meter), rows)
    if options.growth:
        report.table(
            "growth", growth.HEADER, report.measured(chosen(growth.ROWS), partial(growth.row, meter=meter))
        )
    if options.commands:
        report.table("commands", commands.HEADER, commands.rows(options.commands, device))
    if options.train:
        print_table(fits.CAPTURE_HEADER, fits.capture_rows(options.train, device))
    if options.fit:
        print_table(fits.HEADER, fits.rows(options.fit, device))
    if options.files:
        print_table(files.HEADER, files.rows())
    return 1 if report.facts["failed"] else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (InputError, MachineError) as error:
        sys.exit(f"error: {error}")
