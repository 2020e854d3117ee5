"""Describe a picture, a splat file, a point cloud, a volume, a capture, a scene, a run or a model file."""

import argparse
import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from renderkit.cli.common import DONE, add_set_option, conclude, table
from renderkit.errors import InputError
from renderkit.io import DEFAULT_BLUR, SPLAT_SUFFIXES, VOLUME_SUFFIXES

if TYPE_CHECKING:
    from renderkit.io.picture import Floats

_LAYOUTS = {1: "grey", 2: "grey and alpha", 3: "RGB", 4: "RGBA"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE")
    add_set_option(parser, "image.size=[64,64]")


def run(options: argparse.Namespace) -> int:
    from renderkit.io.captures import check_format, is_capture, lacks_only_poses
    from renderkit.io.splats import refuse_unsupported
    from renderkit.scene.source import is_cloud_file, is_scene

    refuse_unsupported(options.file)
    suffix = "" if options.file.is_dir() else options.file.suffix.lower()
    if is_capture(options.file) or lacks_only_poses(options.file):
        kind, describe = "capture", _capture
    elif is_cloud_file(options.file):
        kind, describe = "point cloud", _cloud
    elif suffix in SPLAT_SUFFIXES:
        kind, describe = "splat file", _splats
    elif suffix in VOLUME_SUFFIXES:
        kind, describe = "volume", _volume
    else:
        check_format(options.file)
        kind, describe = ("scene", _scene) if is_scene(options.file) else ("picture", _picture)
    if options.set and kind != "scene":
        raise InputError(f"--set: is for a scene, not a {kind}")
    conclude(options, *describe(options))
    return DONE


def _statistics(values: "Floats") -> dict[str, float | None]:
    """Of the finite values."""
    import numpy as np

    finite = values[np.isfinite(values)]
    if not finite.size:
        return dict.fromkeys(("min", "mean", "max"))
    return {
        "min": float(finite.min()),
        "mean": float(finite.mean(dtype=np.float64)),
        "max": float(finite.max()),
    }


def _numbers(*values: float | None) -> list[str]:
    return ["-" if value is None else f"{value:.5g}" for value in values]


def _corners(bounds: list[list[float]] | None) -> str:
    """With as many more digits as map coordinates need to show the box's size."""
    if not bounds:
        return ""
    size = max(high - low for low, high in zip(*bounds, strict=True))
    furthest = max(abs(value) for corner in bounds for value in corner)
    digits = 5 + (min(max(int(math.log10(furthest / size)), 0), 10) if 0 < size < math.inf else 0)
    return " to ".join(f"({', '.join(f'{value:.{digits}g}' for value in corner)})" for corner in bounds)


def _parameters(arrays: Mapping[str, "Floats"]) -> tuple[dict[str, dict[str, Any]], str]:
    """The shape and statistics of each array, as data and as a table."""
    parameters: dict[str, dict[str, Any]] = {
        name: {"shape": list(array.shape), **_statistics(array)} for name, array in arrays.items()
    }
    rows = [
        [name, "x".join(map(str, about["shape"])), *_numbers(about["min"], about["mean"], about["max"])]
        for name, about in parameters.items()
    ]
    return parameters, table([["parameter", "shape", "min", "mean", "max"], *rows])


def _splats(options: argparse.Namespace) -> tuple[dict[str, Any], str]:
    from renderkit.io.splats import DEFAULT_UP, format_of, read_splats

    splats = read_splats(options.file)
    parameters, listing = _parameters(splats.arrays())
    summary: dict[str, Any] = {
        "kind": "splats",
        "format": format_of(options.file),
        "count": splats.count,
        "bounds": splats.bounds(),
        "degree": splats.degree,
        "mean_opacity": parameters["opacities"]["mean"],
        "not_finite": splats.count - int(splats.finite().sum()),
        "antialiased": splats.antialiased,
        "blur": splats.blur,
        "up": list(splats.up),
        "parameters": parameters,
    }
    facts = [summary["format"], f"{splats.count:,} splats of degree {splats.degree}"]
    facts.append(f"mean opacity {_numbers(summary['mean_opacity'])[0]}")
    if splats.antialiased:
        facts.append("trained with antialiasing")
    if splats.antialiased or splats.blur != DEFAULT_BLUR:
        facts.append(f"blur {splats.blur:g}")
    if splats.up != DEFAULT_UP:
        facts.append(f"up ({', '.join(_numbers(*splats.up))})")
    if summary["not_finite"]:
        facts.append(f"{summary['not_finite']:,} with a NaN or infinite value")
    return (
        summary,
        f"{options.file}: {', '.join(facts)}\nbounds: {_corners(summary['bounds']) or '-'}\n\n{listing}",
    )


def _cloud(options: argparse.Namespace) -> tuple[dict[str, Any], str]:
    from renderkit.io.clouds import read_cloud

    cloud = read_cloud(options.file)
    finite = cloud.finite()
    mean = (
        None if cloud.colors is None else [_statistics(channel[finite])["mean"] for channel in cloud.colors.T]
    )
    has = {name: name in cloud.arrays() for name in ("colors", "normals", "radii")}
    summary: dict[str, Any] = {
        "kind": "cloud",
        "format": options.file.suffix[1:].lower(),
        "count": cloud.count,
        "bounds": cloud.bounds(),
        "not_finite": cloud.count - int(finite.sum()),
        **{f"has_{name}": present for name, present in has.items()},
        "mean": mean,
        "up": cloud.up,
    }
    title = f"{options.file}: {summary['format']}, {cloud.count:,} points"
    if summary["not_finite"]:
        title += f", {summary['not_finite']:,} with a NaN or infinite position"
    lines = [
        title,
        f"bounds: {' to '.join(str(tuple(corner)) for corner in summary['bounds'] or []) or '-'}",
        f"colours: mean ({', '.join(_numbers(*mean))})" if mean else "colours: no",
        *(f"{name}: {'yes' if has[name] else 'no'}" for name in ("normals", "radii")),
    ]
    return summary, "\n".join(lines)


def _capture(options: argparse.Namespace) -> tuple[dict[str, Any], str]:
    from renderkit.io.captures import read_capture
    from renderkit.io.images import stored_size

    capture = read_capture(options.file)
    shots, points = capture.shots, capture.points
    lenses = {shot.lens for shot in shots}
    models, distorted = sorted({lens.model for lens in lenses}), any(lens.distorted for lens in lenses)
    splits = dict(sorted(Counter(shot.split for shot in shots if shot.split).items()))
    size, stated = stored_size(shots[0].photo), shots[0].lens.size
    summary: dict[str, Any] = {
        "kind": "capture",
        "format": capture.format,
        "views": len(shots),
        "missing": capture.missing,
        "splits": splits,
        "masks": sum(shot.masked for shot in shots),
        "cameras": {"count": len(lenses), "models": models, "distorted": distorted},
        "size": size,
        "count": points.count if points else 0,
        "bounds": points.bounds() if points else None,
        "files": [str(path) for path in capture.files],
    }
    facts = [f"{capture.format} capture", f"{len(shots):,} views"]
    if splits:
        facts[-1] += f" ({', '.join(f'{count:,} {split}' for split, count in splits.items())})"
    if summary["masks"]:
        facts.append(f"{summary['masks']:,} with a mask")
    if capture.missing:
        facts.append(f"{capture.missing:,} more with no photo")
    lines = [
        f"{options.file}: {', '.join(facts)}",
        f"photos: {size[0]}x{size[1]}" + (f", for cameras of {stated[0]}x{stated[1]}" * (size != stated)),
        f"cameras: {len(lenses):,}, {' and '.join(models)}, {'with' if distorted else 'no'} distortion",
        f"points: {points.count:,}, {_corners(summary['bounds'])}" if points else "points: none",
        f"read from: {', '.join(summary['files'])}",
    ]
    return summary, "\n".join(lines)


def _picture(options: argparse.Namespace) -> tuple[dict[str, Any], str]:
    from renderkit.io.images import read_picture
    from renderkit.io.profiles import profile_name

    picture = read_picture(options.file)
    premultiplied, count = picture.original is not None, picture.pixels.shape[2]
    by_kind, listing = _channels(picture.premultiplied() if premultiplied else picture.pixels)
    profile = profile_name(picture.profile) if picture.profile else None
    summary = {"kind": "picture", "size": picture.size, "channels": count, **by_kind}
    summary |= {"premultiplied": premultiplied, "profile": profile}
    facts = [f"{picture.size[0]}x{picture.size[1]}", _LAYOUTS[count], *["premultiplied"] * premultiplied]
    if profile:
        facts.append(f"profile {profile!r}")
    return summary, f"{options.file}: {', '.join(facts)}\n{listing}"


def _volume(options: argparse.Namespace) -> tuple[dict[str, Any], str]:
    from renderkit.io.volumes import read_volume

    voxels = read_volume(options.file).voxels
    voxels = voxels.reshape(*voxels.shape[:3], -1)
    depth, height, width, count = voxels.shape
    by_kind, listing = _channels(voxels)
    summary = {"kind": "volume", "size": [width, height, depth], "channels": count, **by_kind}
    layout = "single values" if count == 1 else _LAYOUTS[count]
    return summary, f"{options.file}: {width}x{height}x{depth} voxels along x, y and z, {layout}\n{listing}"


def _channels(values: "Floats") -> tuple[dict[str, list[float | None]], str]:
    """The statistics of each channel, as data and as a table."""
    channels = [_statistics(values[..., index]) for index in range(values.shape[-1])]
    by_kind = {kind: [channel[kind] for channel in channels] for kind in channels[0]}
    return by_kind, table([[kind, *_numbers(*numbers)] for kind, numbers in by_kind.items()])


def _scene(options: argparse.Namespace) -> tuple[dict[str, Any], str]:
    from renderkit.scene.source import parse_overrides, read_source

    source = read_source(options.file, parse_overrides(options.set))

    from renderkit.ops.native import choose_device
    from renderkit.scene.build import build_scene
    from renderkit.scene.module import count_of

    scene = build_scene(source, choose_device("cpu"))
    models = dict(scene.objects.items())
    objects: dict[str, dict[str, Any]] = {
        name: {"type": model.spec.type, "count": model.count, "bounds": model.extent()}
        | ({"origin": origin} if any(origin := getattr(model.spec, "origin", None) or ()) else {})
        for name, model in models.items()
    }
    parameters, listing = _parameters(
        {name: value.detach().numpy() for name, value in scene.named_parameters()}
    )
    count = count_of(scene)
    summary = {
        "kind": "scene",
        "size": scene.size,
        "count": count,
        "objects": objects,
        "parameters": parameters,
    }
    if len(objects) == 1:
        summary["bounds"] = next(iter(objects.values()))["bounds"]
    lines = [f"{options.file}: {scene.size[0]}x{scene.size[1]}"]
    for name, about in objects.items():
        corners = _corners(about["bounds"])
        lines.append(f"objects.{name}: {about['count']:,} of {about['type']} {corners}".rstrip())
        if "origin" in about:
            lines[-1] += f", stored from the origin {tuple(about['origin'])}"
    return summary, "\n".join([*lines, "", listing])
