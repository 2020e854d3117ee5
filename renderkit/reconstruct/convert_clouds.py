"""`convert` for point clouds: crops, merges and transforms them in float64, with no torch."""

import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from renderkit.geometry.sim3 import Similarity
from renderkit.io.clouds import Cloud, read_cloud, write_cloud
from renderkit.io.writing import OutputPolicy
from renderkit.reconstruct.options import ConvertOptions
from renderkit.reconstruct.selection import Selection, require_rows

# What the points of a cloud with no such array get in a merge, and the words for that.
_FILLS = {"colors": (1.0, "are white"), "normals": (0.0, "have normals of zero")}


def convert_clouds(
    paths: list[Path], output: Path, options: ConvertOptions, policy: OutputPolicy
) -> tuple[dict[str, Any], list[Selection]]:
    """Writes the output. Returns the summary's keys that describe it, and each input's selection."""
    clouds, selections = {}, []
    for path in paths:
        cloud = read_cloud(path)
        selections.append(selection := Selection(cloud.finite(), path, "point"))
        if options.crop or options.crop_sphere:
            selection.crop(cloud.compact_positions(), options)
        if selection.count:
            clouds[path] = cloud if selection.keep.all() else cloud.select(selection.keep)
    require_rows(selections, paths, "point", options)
    merged = _transform(_merge(clouds), options.transform)
    write_cloud(output, merged, policy)
    return {"format": output.suffix[1:].lower(), "count": merged.count}, selections


def _merge(clouds: dict[Path, Cloud]) -> Cloud:
    """Concatenates clouds in their own coordinates: an up axis is mostly a guess from the file's format."""
    (first_path, first), *others = clouds.items()
    if not others:
        return first
    for path, cloud in others:
        if cloud.up != first.up:
            problem = f"has {cloud.up} up, and {first_path} has {first.up}; both keep their coordinates"
            warnings.warn(f"{path}: {problem}", stacklevel=2)
    parts, arrays = [cloud.arrays() for cloud in clouds.values()], dict[str, Any]()
    for key in dict.fromkeys(key for part in parts for key in part):
        fill, result = _FILLS.get(key, (None, f"would have no size, so no {key} are written"))
        lacking = [path for path, part in zip(clouds, parts, strict=True) if key not in part]
        for path in lacking:
            problem = (
                f"has no {key.replace('colors', 'colours')}: its {clouds[path].count:,} point(s) {result}"
            )
            warnings.warn(f"{path}: {problem}", stacklevel=2)
        if fill is not None or not lacking:
            arrays[key] = np.concatenate(
                [part[key] if key in part else np.full_like(part["positions"], fill, "f4") for part in parts]
            )
    elements = sum((Counter(cloud.ignored_elements) for cloud in clouds.values()), Counter[str]())
    columns = dict.fromkeys(name for cloud in clouds.values() for name in cloud.ignored_columns)
    return Cloud(**arrays, up=first.up, ignored_columns=tuple(columns), ignored_elements=elements)


def _transform(cloud: Cloud, transform: Similarity) -> Cloud:
    if transform.is_identity:
        return cloud
    rotation, normals, radii = Similarity(quat=transform.quat), cloud.normals, cloud.radii
    return replace(
        cloud,
        positions=transform.apply(cloud.positions),
        normals=None if normals is None else rotation.apply(normals).astype(np.float32),
        radii=None if radii is None else radii * np.float32(transform.scale),
    )
