"""The viewer's export: `convert` with its filters, into a download. A browser names no path."""

import os
import shlex
import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from renderkit.io.page import PAGE_SUFFIX
from renderkit.io.splats.formats import SPLAT_OUTPUT_SUFFIXES
from renderkit.reconstruct.conversion import Conversion
from renderkit.reconstruct.options import ConvertOptions, flag
from renderkit.scene.source import parse_overrides

SUFFIXES = PAGE_SUFFIX, *SPLAT_OUTPUT_SUFFIXES

# Catching warnings is global, so exports take turns.
_LOCK = threading.Lock()


class SplatFilter(NamedTuple):
    """The options of `convert` that the viewer previews. The default keeps every splat."""

    crop: tuple[float, ...] | None = None
    min_opacity: float | None = None


class Download(NamedTuple):
    """An exported file, and its summary and warnings as text."""

    name: str
    content: bytes
    report: str


@dataclass(frozen=True)
class Exporter:
    """Exports the scene that the viewer was started on, with its `--set` assignments."""

    path: Path
    assignments: Sequence[str]
    device: str

    def file_name(self, suffix: str) -> str:
        """A name that is not the input's."""
        path = self.path.resolve() if self.path.name in ("", "..") else self.path
        stem = path.name if path.is_dir() else path.stem.removesuffix(".compressed")
        return f"{os.fsencode(stem).decode(errors='replace')}-export{suffix}"

    def command(self, splat_filter: SplatFilter, suffix: str) -> str:
        """The shell command that writes the same file, in the folder where the viewer was started."""
        paths = str(self.path), self.file_name(suffix)
        words = ["renderkit", "convert", *(f"./{path}" if path.startswith("-") else path for path in paths)]
        if splat_filter.crop:
            words += ["--crop", ",".join(f"{value:.15g}" for value in splat_filter.crop)]
        if splat_filter.min_opacity:
            words += ["--min-opacity", str(splat_filter.min_opacity)]
        return shlex.join([*words, *(word for text in self.assignments for word in ("--set", text))])

    def export(self, splat_filter: SplatFilter, suffix: str) -> Download:
        """Converts into a temporary folder, and returns the file's bytes."""
        options, name = ConvertOptions.parse(flag, **splat_filter._asdict()), self.file_name(suffix)
        with _LOCK, TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
            output = Path(folder, name)
            conversion = Conversion.check([self.path], output, options, parse_overrides(self.assignments))
            lines = [conversion.describe(conversion.run(self.device)), *(str(w.message) for w in caught)]
            return Download(name, output.read_bytes(), "\n".join(lines).replace(f"{folder}{os.sep}", ""))
