"""Convert Gaussian splats or a point cloud to another format, and filter them."""

import argparse
import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, get_args

from renderkit.cli.common import DONE, conclude
from renderkit.errors import InputError
from renderkit.io import SPLAT_SUFFIXES, USUAL_SPZ_AXES, SpzAxes
from renderkit.io.writing import OutputPolicy

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from renderkit.io.clouds import Cloud
    from renderkit.io.picture import Floats
    from renderkit.io.splats import Splats

_Items = TypeVar("_Items", "Splats", "Cloud")
_BoxTest = Callable[[Sequence[float], Sequence[float]], "NDArray[np.bool_]"]

_CROP, _BOX = "--crop", "X0,Y0,Z0,X1,Y1,Z1"
_REASONS = {"not_finite": "not finite", "crop": f"outside {_CROP}", "opacity": "below --min-opacity"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "input",
        type=Path,
        metavar="IN",
        help="a .ply, .splat or .spz file, a scene or run of 3D Gaussians, or a point cloud",
    )
    parser.add_argument(
        "output",
        type=Path,
        metavar="OUT",
        help="its suffix picks the format: .ply, .compressed.ply, .splat or .spz for splats; "
        ".ply, .xyz or .csv for a cloud",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace OUT if it is there already")
    parser.add_argument(
        _CROP,
        type=_box,
        metavar=_BOX,
        help="keep the splats or points that lie in this box: the lowest corner, then the highest, "
        "in the coordinates that `renderkit info` shows for IN; inf leaves a side open",
    )
    parser.add_argument(
        "--min-opacity", type=_opacity, metavar="A", help="keep the splats at least this opaque, from 0 to 1"
    )
    parser.add_argument(
        "--degree", type=int, choices=range(4), help="keep the harmonics up to this degree (default: all)"
    )
    parser.add_argument(
        "--spz-axes-in",
        choices=get_args(SpzAxes),
        help="the axes in an SPZ input: rub (y and z negated against PLY) or rdf (as in PLY) "
        "(default: what the file says, or rub)",
    )
    parser.add_argument(
        "--spz-axes-out", choices=get_args(SpzAxes), help="the same, for an SPZ output (default: rub)"
    )


def join_box(arguments: Sequence[str]) -> list[str]:
    """Joins the numbers after `--crop` to it: argparse would take `-1,0` or `-1e-3` for an option."""
    joined = list(arguments)
    for at in reversed([at for at, word in enumerate(joined) if word == _CROP]):
        if words := list(takewhile(lambda word: _numbers(word) is not None, joined[at + 1 :])):
            joined[at : at + 1 + len(words)] = [f"{_CROP}={' '.join(words)}"]
    return joined


def _numbers(text: str) -> list[float] | None:
    try:
        return [float(word) for word in text.replace(",", " ").split()]
    except ValueError:
        return None


def _box(text: str) -> tuple[list[float], list[float]]:
    numbers = _numbers(text) or []
    if len(numbers) != 6 or any(map(math.isnan, numbers)):
        raise argparse.ArgumentTypeError(f"expected six numbers, {_BOX}, got {text!r}")
    lowest, highest = numbers[:3], numbers[3:]
    for axis, low, high in zip("xyz", lowest, highest, strict=True):
        if low > high:
            raise argparse.ArgumentTypeError(
                f"{axis} runs from {low:g} down to {high:g}; the order is {_BOX}"
            )
    return lowest, highest


def _opacity(text: str) -> float:
    match _numbers(text):
        case [opacity] if 0 <= opacity <= 1:
            return opacity
    raise argparse.ArgumentTypeError(f"expected a number from 0 to 1, such as 0.05, got {text!r}")


def run(options: argparse.Namespace) -> int:
    from renderkit.scene.source import is_cloud_file

    convert = _convert_cloud if is_cloud_file(options.input) else _convert_splats
    convert(options, OutputPolicy(overwrite=options.overwrite))
    return DONE


def _convert_splats(options: argparse.Namespace, policy: OutputPolicy) -> None:
    from renderkit.io.boxes import in_box
    from renderkit.io.splats import DEFAULT_UP, format_to_write, states_up, write_splats

    written = format_to_write(options.output)
    _check_spz_axes(options.spz_axes_out, "--spz-axes-out", options.output, written)
    policy.check(options.output)
    splats, shown_means = _read(options)
    splats, dropped = _filter(splats, partial(in_box, shown_means), "splat", options)
    if options.degree is not None:
        splats = splats.up_to_degree(options.degree)
    if splats.up != DEFAULT_UP and not states_up(written):
        from renderkit.primitives.gaussians3d.export import with_default_up

        splats = with_default_up(splats)
    axes = options.spz_axes_out or USUAL_SPZ_AXES
    write_splats(options.output, splats, policy, spz_axes=axes, known_finite=True)
    degree = 0 if written == "splat" else splats.degree
    facts = {"format": written, "count": splats.count, "degree": degree}
    _report(options, facts, f"splats of degree {degree}", dropped)


def _convert_cloud(options: argparse.Namespace, policy: OutputPolicy) -> None:
    from renderkit.io.clouds import check_cloud_output, read_cloud, write_cloud

    check_cloud_output(options.output)
    for name in ("min_opacity", "degree", "spz_axes_in", "spz_axes_out"):
        if getattr(options, name) is not None:
            raise InputError(
                f"--{name.replace('_', '-')}: is for splats, and {options.input} is a point cloud"
            )
    policy.check(options.output)
    cloud = read_cloud(options.input)
    cloud, dropped = _filter(cloud, cloud.within, "point", options)
    write_cloud(options.output, cloud, policy)
    _report(options, {"format": options.output.suffix[1:].lower(), "count": cloud.count}, "points", dropped)


def _why(dropped: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {_REASONS[reason]}" for reason, count in dropped.items() if count)


def _report(options: argparse.Namespace, facts: dict[str, Any], what: str, dropped: dict[str, int]) -> None:
    size, why = options.output.stat().st_size, _why(dropped)
    summary = {
        "output": str(options.output),
        **facts,
        "bytes": size,
        "input_count": facts["count"] + sum(dropped.values()),
        "dropped": dropped,
    }
    text = f"{options.output}: {facts['count']:,} {what}, {size:,} bytes"
    conclude(options, summary, f"{text}; dropped {why}" if why else text)


def _check_spz_axes(given: str | None, flag: str, path: Path, found: str) -> None:
    if given and found != "spz":
        raise InputError(f"{flag}: is for an SPZ file, and {path} is not one")


def _read(options: argparse.Namespace) -> tuple["Splats", "Floats"]:
    """The input's splats, and their means in the coordinates that `info` shows, which `--crop` takes."""
    from renderkit.io.splats import format_of, read_splats
    from renderkit.scene.source import is_scene, read_source

    path, axes = options.input, options.spz_axes_in
    if path.suffix.lower() in SPLAT_SUFFIXES or not is_scene(path):
        _check_spz_axes(axes, "--spz-axes-in", path, format_of(path))
        splats = read_splats(path, spz_axes=axes)
        if not (axes and options.crop):
            return splats, splats.means
        with warnings.catch_warnings(action="ignore"):  # the same ones again
            return splats, read_splats(path).means
    _check_spz_axes(axes, "--spz-axes-in", path, "scene")
    source = read_source(path)

    from renderkit.scene.export import splats_of

    return splats_of(source)


def _filter(
    items: _Items, within: _BoxTest, noun: str, options: argparse.Namespace
) -> tuple[_Items, dict[str, int]]:
    """What is left, and how many went for each reason. An item counts under the first that applies."""
    kept = items.finite()
    dropped = dict.fromkeys(_REASONS, 0) | {"not_finite": items.count - int(kept.sum())}
    if broken := dropped["not_finite"]:
        warnings.warn(
            f"{options.input}: skipped {broken:,} {noun}(s) with a NaN or infinite value", stacklevel=2
        )
    tests = {"crop": within(*options.crop)} if options.crop else {}
    if options.min_opacity:
        tests["opacity"] = items.arrays()["opacities"] >= options.min_opacity
    for reason, passed in tests.items():
        dropped[reason] = int((kept & ~passed).sum())
        kept &= passed
    if not kept.any():
        raise InputError(f"{options.input}: no {noun}s are left to write ({_why(dropped) or 'it has none'})")
    return items if kept.all() else items.select(kept), dropped
