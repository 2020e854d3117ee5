"""The work of `renderkit convert`: reading, filtering and writing splats or a point cloud."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from renderkit.errors import InputError
from renderkit.io import DEFAULT_SPZ_AXES, SpzAxes

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from renderkit.io.clouds import Cloud
    from renderkit.io.images.buffer import Floats
    from renderkit.io.splats import Splats
    from renderkit.io.writing import OutputPolicy

_Primitives = TypeVar("_Primitives", "Splats", "Cloud")
_BoxTest = Callable[[Sequence[float], Sequence[float]], "NDArray[np.bool_]"]

_DROP_REASONS = {"not_finite": "not finite", "crop": "outside --crop", "opacity": "below --min-opacity"}


class Box(NamedTuple):
    """An axis-aligned box, which includes its faces."""

    lower: list[float]
    upper: list[float]


@dataclass(frozen=True)
class ConvertConfig:
    """What to convert, and the filters. None stands for an option that was not given."""

    source: Path
    output: Path
    overwrite: bool
    crop: Box | None
    min_opacity: float | None
    degree: int | None
    spz_axes_in: SpzAxes | None
    spz_axes_out: SpzAxes | None


def convert_file(config: ConvertConfig) -> tuple[dict[str, Any], str]:
    """Writes the output, and returns the summary and its text."""
    from renderkit.io.writing import OutputPolicy
    from renderkit.scene.source import is_cloud_file

    convert = _convert_cloud if is_cloud_file(config.source) else _convert_splats
    return convert(config, OutputPolicy(overwrite=config.overwrite))


def _convert_splats(config: ConvertConfig, policy: "OutputPolicy") -> tuple[dict[str, Any], str]:
    from renderkit.io.aabb import in_aabb
    from renderkit.io.splats import DEFAULT_UP, select_output_format, write_splats

    output_format = select_output_format(config.output)
    _check_spz_axes(config.spz_axes_out, "--spz-axes-out", config.output, output_format.name)
    policy.check(config.output)
    splats, crop_means = _read_splats(config)
    splats, dropped = _filter(splats, partial(in_aabb, crop_means), "splat", config)
    if config.degree is not None:
        splats = splats.truncate_sh(config.degree)
    if splats.up != DEFAULT_UP and not output_format.stores_up:
        from renderkit.primitives.gaussians3d.export import with_default_up

        splats = with_default_up(splats)
    axes = config.spz_axes_out or DEFAULT_SPZ_AXES
    write_splats(config.output, splats, policy, spz_axes=axes, known_finite=True)
    degree = splats.degree if output_format.stores_sh else 0
    written = {"format": output_format.name, "count": splats.count, "degree": degree}
    return _summarize(config.output, written, f"splats of degree {degree}", dropped)


def _convert_cloud(config: ConvertConfig, policy: "OutputPolicy") -> tuple[dict[str, Any], str]:
    from renderkit.io.clouds import read_cloud, validate_cloud_output, write_cloud

    validate_cloud_output(config.output)
    splat_options = {
        "--min-opacity": config.min_opacity,
        "--degree": config.degree,
        "--spz-axes-in": config.spz_axes_in,
        "--spz-axes-out": config.spz_axes_out,
    }
    for flag, value in splat_options.items():
        if value is not None:
            raise InputError(f"{flag}: is for splats, and {config.source} is a point cloud")
    policy.check(config.output)
    cloud = read_cloud(config.source)
    cloud, dropped = _filter(cloud, cloud.in_box, "point", config)
    write_cloud(config.output, cloud, policy)
    written = {"format": config.output.suffix[1:].lower(), "count": cloud.count}
    return _summarize(config.output, written, "points", dropped)


def _format_dropped(dropped: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {_DROP_REASONS[reason]}" for reason, count in dropped.items() if count)


def _summarize(
    output: Path, written: dict[str, Any], noun: str, dropped: dict[str, int]
) -> tuple[dict[str, Any], str]:
    size, reasons = output.stat().st_size, _format_dropped(dropped)
    summary = {
        "output": str(output),
        **written,
        "bytes": size,
        "input_count": written["count"] + sum(dropped.values()),
        "dropped": dropped,
    }
    text = f"{output}: {written['count']:,} {noun}, {size:,} bytes"
    return summary, f"{text}; dropped {reasons}" if reasons else text


def _check_spz_axes(axes: SpzAxes | None, flag: str, path: Path, file_format: str) -> None:
    if axes and file_format != "spz":
        raise InputError(f"{flag}: is for an SPZ file, and {path} is not one")


def _read_splats(config: ConvertConfig) -> tuple["Splats", "Floats"]:
    """Reads the input's splats, and their means in the coordinates that `info` shows and `--crop` takes."""
    from renderkit.io.splats import SPLAT_SUFFIXES, detect_format, read_splats
    from renderkit.scene.source import is_scene, read_source

    path, axes = config.source, config.spz_axes_in
    if path.suffix.lower() in SPLAT_SUFFIXES or not is_scene(path):
        _check_spz_axes(axes, "--spz-axes-in", path, detect_format(path))
        splats = read_splats(path, spz_axes=axes)
        if not (axes and config.crop):
            return splats, splats.means
        with warnings.catch_warnings(action="ignore"):  # the first read gave the same warnings
            return splats, read_splats(path).means
    _check_spz_axes(axes, "--spz-axes-in", path, "scene")
    source = read_source(path)

    from renderkit.scene.export import export_splats

    return export_splats(source)


def _filter(
    primitives: _Primitives, inside_box: _BoxTest, noun: str, config: ConvertConfig
) -> tuple[_Primitives, dict[str, int]]:
    """Applies the filters. Returns what is left, and the number dropped by the first reason that applied."""
    keep = primitives.finite()
    dropped = dict.fromkeys(_DROP_REASONS, 0) | {"not_finite": primitives.count - int(keep.sum())}
    if not_finite := dropped["not_finite"]:
        warnings.warn(
            f"{config.source}: skipped {not_finite:,} {noun}(s) with a NaN or infinite value", stacklevel=2
        )
    masks = {"crop": inside_box(*config.crop)} if config.crop else {}
    if config.min_opacity:
        masks["opacity"] = primitives.arrays()["opacities"] >= config.min_opacity
    for reason, mask in masks.items():
        dropped[reason] = int((keep & ~mask).sum())
        keep &= mask
    if not keep.any():
        reasons = _format_dropped(dropped) or "it has none"
        raise InputError(f"{config.source}: no {noun}s are left to write ({reasons})")
    return primitives if keep.all() else primitives.select(keep), dropped
