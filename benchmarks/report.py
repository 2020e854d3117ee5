"""Collects results as they come, so that a run that is cut short loses none."""

import json
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from benchmarks import commands, fits, growth, op_times, splat_loading, trained

Result = TypeVar(
    "Result",
    op_times.Result,
    growth.Result,
    commands.Result,
    fits.Result,
    splat_loading.Result,
    trained.Result,
)


class Report:
    """A run's raw figures. Each result is logged to stderr, and saved to the JSON file if there is one."""

    def __init__(self, path: Path | None, **metadata: Any) -> None:
        self.path = path
        self.data: dict[str, Any] = metadata | {"failed": []}

    def run_each(self, names: Iterable[str], run: Callable[[str], Result]) -> Iterator[Result]:
        """Runs the named workloads. One that fails is listed under `failed`, and does not stop the rest."""
        for name in names:
            try:
                yield run(name)
            except RuntimeError:
                print(f"{name}: {traceback.format_exc()}", file=sys.stderr)
                self._append("failed", name)

    def collect(self, key: str, results: Iterable[Result]) -> list[Result]:
        """Records each result under `key` as it is produced, and returns them all."""
        collected = []
        for result in results:
            print(json.dumps(asdict(result)), file=sys.stderr)
            self._append(key, asdict(result))
            collected.append(result)
        return collected

    def _append(self, key: str, entry: object) -> None:
        self.data.setdefault(key, []).append(entry)
        if self.path:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.write_text(json.dumps(self.data, indent=1) + "\n")
