"""A conversion of splats or point clouds: checks it before any work, runs it, and sums it up."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

from renderkit.errors import InputError
from renderkit.io.clouds import validate_cloud_output
from renderkit.io.page import PAGE_SUFFIX
from renderkit.io.writing import OutputPolicy, same_file
from renderkit.reconstruct.convert_clouds import convert_clouds
from renderkit.reconstruct.convert_splats import check_splat_output, convert_splats, needs_torch
from renderkit.reconstruct.inputs import SplatSource, check_splat_input
from renderkit.reconstruct.options import ConvertOptions
from renderkit.reconstruct.selection import describe_dropped, total_dropped
from renderkit.scene.source import CAMERAS_FILE, SPLATS_FILE, Overrides, is_cloud_file

_SPLAT_OPTIONS = "min_opacity", "clean", "count", "degree", "frame", "spz_axes_in", "spz_axes_out"


@dataclass(frozen=True)
class Conversion:
    """A conversion whose inputs, output and options have been checked, which takes no torch."""

    paths: list[Path]
    output: Path
    options: ConvertOptions
    policy: OutputPolicy
    sources: list[SplatSource]
    """Empty for point clouds."""

    @classmethod
    def check(
        cls, paths: list[Path], output: Path, options: ConvertOptions, overrides: Overrides
    ) -> "Conversion":
        """Raises an `InputError` for whatever can be known to be wrong without reading any arrays."""
        for first, second in combinations(paths, 2):
            if same_file(first, second):
                raise InputError(f"{second}: is given twice, and would be merged with itself")
        clouds = [path for path in paths if is_cloud_file(path)]
        if clouds:
            _check_clouds(clouds, paths, output, options, overrides)
        else:
            check_splat_output(output, options)
        policy = _output_policy(paths, options)
        policy.check(output)
        sources = [] if clouds else [check_splat_input(path, overrides) for path in paths]
        if options.spz_axes_in and not any(source.format == "spz" for source in sources):
            raise InputError(f"{options.label('spz_axes_in')}: is for an SPZ file, and {paths[0]} is not one")
        if options.clean or options.count or output.suffix.lower() == PAGE_SUFFIX:
            _warn_of_unused_cameras(paths)
        return cls(paths, output, options, policy, sources)

    @property
    def needs_torch(self) -> bool:
        return bool(self.sources) and needs_torch(self.sources, self.output, self.options)

    def run(self, device: str, progress: Callable[[float, str], None] | None = None) -> dict[str, Any]:
        """Writes the output, and returns the summary."""
        progress = progress or (lambda done, stage: None)
        written, selections = (
            convert_splats(self.sources, self.output, self.options, self.policy, device, progress)
            if self.sources
            else convert_clouds(self.paths, self.output, self.options, self.policy)
        )
        return {
            "output": str(self.output),
            **written,
            "bytes": self.output.stat().st_size,
            "input_count": sum(len(selection.keep) for selection in selections),
            "dropped": total_dropped(selections),
        }

    def describe(self, summary: dict[str, Any]) -> str:
        """The summary as a line of text."""
        plural = "s" * (summary["count"] != 1)
        noun = f"splat{plural} of degree {summary['degree']}" if self.sources else f"point{plural}"
        text = f"{self.output}: {summary['count']:,} {noun}, {summary['bytes']:,} bytes"
        if (views := summary.get("views")) is not None:
            text += f", judged by {views:,} views" if views else ", judged by neighbours with no cameras"
        reasons = describe_dropped(summary["dropped"], self.options)
        return f"{text}; dropped {reasons}" if reasons else text


def _warn_of_unused_cameras(paths: list[Path]) -> None:
    for path in paths:
        if path.name == SPLATS_FILE and path.with_name(CAMERAS_FILE).is_file():
            advice = f"name its run, {path.parent}, for a better result"
            warnings.warn(f"{path}: a splat file has no cameras; {advice}", stacklevel=4)


def _output_policy(paths: list[Path], options: ConvertOptions) -> OutputPolicy:
    """One input may be filtered in place. A merge replaces none: a second `*.ply all.ply` would double."""
    hint = f"give {options.label('overwrite')} to replace it"
    if len(paths) == 1:
        return OutputPolicy(overwrite=options.overwrite, hint=hint)
    hint = f"if it is one more input, name the output after it, or else {hint}"
    return OutputPolicy(overwrite=options.overwrite, inputs=tuple(paths), hint=hint)


def _check_clouds(
    clouds: list[Path], paths: list[Path], output: Path, options: ConvertOptions, overrides: Overrides
) -> None:
    for path in paths:
        if path not in clouds:
            check_splat_input(path, {})  # a missing or unknown file has a better message
            raise InputError(
                f"{clouds[0]}: is a point cloud, and {path} holds splats; one file cannot have both"
            )
    validate_cloud_output(output)
    given = options.model_dump(include=set(_SPLAT_OPTIONS), exclude_defaults=True)
    for name in (*map(options.label, given), *(node.location for node in overrides.values())):
        raise InputError(f"{name}: is for splats, and {clouds[0]} is a point cloud")
