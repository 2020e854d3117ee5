"""What `renderkit info` says of each kind of file. A reader is imported only for its own files."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

from renderkit.cli.statistics import (
    finite_statistics,
    format_bounds,
    format_numbers,
    summarize_arrays,
    summarize_channels,
)
from renderkit.errors import InputError
from renderkit.io import DEFAULT_BLUR, VOLUME_SUFFIXES
from renderkit.io.g2d import is_g2d, read_g2d
from renderkit.io.splats import is_splat_path

Description = tuple[dict[str, Any], str]
"""The summary for `--json`, and the text for people."""

_CHANNEL_LAYOUTS = {1: "grey", 2: "grey and alpha", 3: "RGB", 4: "RGBA"}


def describe_file(path: Path, assignments: list[str]) -> Description:
    """Describes any file or folder. Only a scene takes `assignments`, which are from `--set`."""
    from renderkit.io.captures import is_capture, is_unposed_photo_folder, reject_unsupported_capture
    from renderkit.io.splats import reject_unsupported
    from renderkit.scene.source import SCENE_FILE, is_cloud_file, is_scene

    reject_unsupported(path)
    suffix = "" if path.is_dir() else path.suffix.lower()
    if is_cloud_file(path):
        kind, describe = "a point cloud", _describe_cloud
    elif is_splat_path(path) and not (path / SCENE_FILE).is_file():
        kind, describe = "a splat file", _describe_splats
    elif is_capture(path) or is_unposed_photo_folder(path):
        kind, describe = "a capture", _describe_capture
    elif suffix in VOLUME_SUFFIXES:
        kind, describe = "a volume", _describe_volume
    else:
        reject_unsupported_capture(path)
        if is_scene(path):
            return _describe_scene(path, assignments)
        kind, describe = "an image", _describe_image
    if assignments:
        raise InputError(f"--set: is for a scene, not {kind}")
    return describe(path)


def _describe_splats(path: Path) -> Description:
    from renderkit.io.splats import DEFAULT_UP, detect_format, read_splats

    splats = read_splats(path)
    parameters, table = summarize_arrays(splats.arrays())
    summary: dict[str, Any] = {
        "kind": "splats",
        "format": detect_format(path),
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
    details = [summary["format"], f"{splats.count:,} splats of degree {splats.degree}"]
    details.append(f"mean opacity {format_numbers(summary['mean_opacity'])[0]}")
    if splats.antialiased:
        details.append("trained with antialiasing")
    if splats.antialiased or splats.blur != DEFAULT_BLUR:
        details.append(f"blur {splats.blur:g}")
    if splats.up != DEFAULT_UP:
        details.append(f"up ({', '.join(format_numbers(*splats.up))})")
    if summary["not_finite"]:
        details.append(f"{summary['not_finite']:,} with a NaN or infinite value")
    return (
        summary,
        f"{path}: {', '.join(details)}\nbounds: {format_bounds(summary['bounds']) or '-'}\n\n{table}",
    )


def _describe_cloud(path: Path) -> Description:
    from renderkit.io.clouds import read_cloud

    cloud = read_cloud(path)
    finite = cloud.finite()
    mean = (
        None
        if cloud.colors is None
        else [finite_statistics(channel[finite])["mean"] for channel in cloud.colors.T]
    )
    has = {name: name in cloud.arrays() for name in ("colors", "normals", "radii")}
    summary: dict[str, Any] = {
        "kind": "cloud",
        "format": path.suffix[1:].lower(),
        "count": cloud.count,
        "bounds": cloud.bounds(),
        "not_finite": cloud.count - int(finite.sum()),
        **{f"has_{name}": present for name, present in has.items()},
        "mean": mean,
        "up": cloud.up,
    }
    title = f"{path}: {summary['format']}, {cloud.count:,} points"
    if summary["not_finite"]:
        title += f", {summary['not_finite']:,} with a NaN or infinite position"
    lines = [
        title,
        f"bounds: {' to '.join(str(tuple(corner)) for corner in summary['bounds'] or []) or '-'}",
        f"colours: mean ({', '.join(format_numbers(*mean))})" if mean else "colours: no",
        *(f"{name}: {'yes' if has[name] else 'no'}" for name in ("normals", "radii")),
    ]
    return summary, "\n".join(lines)


def _describe_capture(path: Path) -> Description:
    from renderkit.io.captures import read_capture
    from renderkit.io.images.reader import read_image_size

    capture = read_capture(path)
    views, points = capture.images, capture.points
    cameras = {view.intrinsics for view in views}
    models, distorted = (
        sorted({camera.model for camera in cameras}),
        any(camera.distorted for camera in cameras),
    )
    splits = dict(sorted(Counter(view.split for view in views if view.split).items()))
    size, camera_size = read_image_size(views[0].path), views[0].intrinsics.size
    summary: dict[str, Any] = {
        "kind": "capture",
        "format": capture.format,
        "views": len(views),
        "missing": capture.missing,
        "splits": splits,
        "masks": sum(view.masked for view in views),
        **{f"{kind}_maps": sum(kind in view.priors for view in views) for kind in ("depth", "normal")},
        "cameras": {"count": len(cameras), "models": models, "distorted": distorted},
        "size": size,
        "count": points.count if points else 0,
        "bounds": points.bounds() if points else None,
        "files": [str(path) for path in capture.files],
    }
    details = [f"{capture.format} capture", f"{len(views):,} views"]
    if splits:
        details[-1] += f" ({', '.join(f'{count:,} {split}' for split, count in splits.items())})"
    if summary["masks"]:
        details.append(f"{summary['masks']:,} with a mask")
    details += [
        f"{count:,} with a {kind} map" for kind in ("depth", "normal") if (count := summary[f"{kind}_maps"])
    ]
    if capture.missing:
        details.append(f"{capture.missing:,} more with no photo")
    lines = [
        f"{path}: {', '.join(details)}",
        f"photos: {size[0]}x{size[1]}"
        + (f", for cameras of {camera_size[0]}x{camera_size[1]}" * (size != camera_size)),
        f"cameras: {len(cameras):,}, {' and '.join(models)}, {'with' if distorted else 'no'} distortion",
        f"points: {points.count:,}, {format_bounds(summary['bounds'])}" if points else "points: none",
        f"read from: {', '.join(summary['files'])}",
    ]
    return summary, "\n".join(lines)


def _describe_image(path: Path) -> Description:
    from renderkit.io.images.profiles import profile_name
    from renderkit.io.images.reader import read_image

    image = read_image(path)
    premultiplied, count = image.stored_premultiplied is not None, image.pixels.shape[2]
    by_statistic, table = summarize_channels(image.premultiply() if premultiplied else image.pixels)
    profile = profile_name(image.profile) if image.profile else None
    summary = {"kind": "picture", "size": image.size, "channels": count, **by_statistic}
    summary |= {"premultiplied": premultiplied, "profile": profile}
    details = [
        f"{image.size[0]}x{image.size[1]}",
        _CHANNEL_LAYOUTS[count],
        *["premultiplied"] * premultiplied,
    ]
    if profile:
        details.append(f"profile {profile!r}")
    return summary, f"{path}: {', '.join(details)}\n{table}"


def _describe_volume(path: Path) -> Description:
    from renderkit.io.volumes import read_volume

    voxels = read_volume(path).voxels
    voxels = voxels.reshape(*voxels.shape[:3], -1)
    depth, height, width, count = voxels.shape
    by_statistic, table = summarize_channels(voxels)
    summary = {"kind": "volume", "size": [width, height, depth], "channels": count, **by_statistic}
    layout = "single values" if count == 1 else _CHANNEL_LAYOUTS[count]
    return summary, f"{path}: {width}x{height}x{depth} voxels along x, y and z, {layout}\n{table}"


def _describe_g2d(path: Path) -> Description:
    """What a .g2d file has besides its scene."""
    from renderkit.io.images.profiles import profile_name

    header, size = read_g2d(path).header, path.stat().st_size
    profile, bpp = header.profile and profile_name(header.profile), 8 * size / math.prod(header.size)
    details = [_CHANNEL_LAYOUTS[header.channels], f"{size:,} bytes", f"{bpp:.4f} bpp"]
    summary = {"format": "g2d", "channels": header.channels, "bytes": size, "bpp": bpp, "profile": profile}
    return summary, ", ".join(details + [f"profile {profile!r}"] * bool(profile))


def _describe_scene(path: Path, assignments: list[str]) -> Description:
    from renderkit.scene.source import parse_overrides, read_source

    source = read_source(path, parse_overrides(assignments))

    from renderkit.ops.native import choose_device
    from renderkit.scene.build import build_scene
    from renderkit.scene.module import primitive_count

    scene = build_scene(source, choose_device("cpu"))
    models = dict(scene.objects.items())
    objects: dict[str, dict[str, Any]] = {
        name: {"type": model.spec.type, "count": model.count, "bounds": model.aabb()}
        | ({"origin": origin} if any(origin := getattr(model.spec, "origin", None) or ()) else {})
        | ({"animated": list(model.animation.knots)} if model.animation else {})
        for name, model in models.items()
    }
    parameters, table = summarize_arrays(
        {name: value.detach().numpy() for name, value in scene.named_parameters()}
    )
    count = primitive_count(scene)
    summary = {
        "kind": "scene",
        "size": scene.size,
        "count": count,
        "objects": objects,
        "parameters": parameters,
    }
    if len(objects) == 1:
        summary["bounds"] = next(iter(objects.values()))["bounds"]
    lines = [f"{path}: {scene.size[0]}x{scene.size[1]}"]
    if scene.duration:
        summary["duration"] = scene.duration
        lines[0] += f", {scene.duration:g} s"
    if is_g2d(path) and path.is_file():
        keys, details = _describe_g2d(path)
        summary, lines = summary | keys, [f"{lines[0]}, {details}"]
    for name, entry in objects.items():
        corners = format_bounds(entry["bounds"])
        lines.append(f"objects.{name}: {entry['count']:,} of {entry['type']} {corners}".rstrip())
        if "origin" in entry:
            lines[-1] += f", stored from the origin {tuple(entry['origin'])}"
        if entry.get("animated"):
            lines[-1] += f", with keyframes of {', '.join(entry['animated'])}"
    return summary, "\n".join([*lines, "", table])
