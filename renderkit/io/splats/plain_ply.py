"""The standard 3DGS PLY that trainers write: opacity logits, log scales, and SH in channel-major order."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from renderkit.errors import InputError
from renderkit.io.ply import Element, Ply, Rows, open_ply, write_ply
from renderkit.io.splats.blocks import for_each_block
from renderkit.io.splats.data import MIN_SCALE, SH_C0, Splats, clamp_sh_degree, sh_degree_of, sh_rest_count
from renderkit.io.splats.formats import ClipRange, Options
from renderkit.io.splats.ply_header import format_comments, parse_comments, warn_unread_properties
from renderkit.io.writing import OutputPolicy

_COLUMNS = {
    "means": ["x", "y", "z"],
    "colors": ["f_dc_0", "f_dc_1", "f_dc_2"],
    "opacities": ["opacity"],
    "scales": ["scale_0", "scale_1", "scale_2"],
    "quats": ["rot_0", "rot_1", "rot_2", "rot_3"],
}
_RGB = ["red", "green", "blue"]  # nerfstudio's, in place of f_dc
_LINEAR_OPACITY = "opacity_linear"  # splat-transform's, which may exceed 1
_FILTER_3D = "filter_3D"  # Mip-Splatting's
_NORMALS = ["nx", "ny", "nz"]  # always zero, but viewers that read by position expect them
_OPACITY_EPS = 1e-9  # keeps a logit finite, yet an opacity of 1 comes back as 1 in float32

CLIP_RANGES: dict[str, ClipRange] = {}


def sh_column_names(per_channel: int) -> list[str]:
    return [f"f_rest_{index}" for index in range(3 * per_channel)]


def column_names(sh_per_channel: int, *, normals: bool = True) -> list[str]:
    """The columns of a splat, in the order of the original 3DGS trainer."""
    return [
        *_COLUMNS["means"],
        *(_NORMALS if normals else ()),
        *_COLUMNS["colors"],
        *sh_column_names(sh_per_channel),
        *_COLUMNS["opacities"],
        *_COLUMNS["scales"],
        *_COLUMNS["quats"],
    ]


def find_sh_columns(element: Element) -> list[str]:
    return [name for name in element.columns if name.startswith("f_rest_")]


def has_splat_columns(ply: Ply) -> bool:
    """Whether a PLY has columns of at least two of `f_dc`, `scale` and `rot`.

    A splat file that lacks some columns is then reported as such, and not read as a point cloud.
    """
    present = set(ply.element("vertex").columns)
    return sum(not present.isdisjoint(_COLUMNS[key]) for key in ("colors", "scales", "quats")) > 1


def require_columns(path: Path, element: Element, names: Iterable[str]) -> None:
    present = set(element.columns)
    if missing := [name for name in names if name not in present]:
        raise InputError(
            f"{path}: does not hold 3D Gaussian splats: its {element.name!r} rows lack {', '.join(missing)}"
        )


def sh_layout(path: Path, element: Element) -> tuple[int, list[str]]:
    """The SH degree to keep, and the names of its `f_rest` columns in the order of `Splats.harmonics`."""
    found = len(find_sh_columns(element))
    degree = sh_degree_of(found // 3)
    per_channel = sh_rest_count(degree)
    if found != 3 * per_channel:
        raise InputError(f"{path}: has {found} f_rest columns; degrees 0 to 3 have 0, 9, 24 and 45")
    names = sh_column_names(per_channel)
    require_columns(path, element, names)
    degree = clamp_sh_degree(degree, path)
    return degree, [
        names[channel * per_channel + k] for k in range(sh_rest_count(degree)) for channel in range(3)
    ]


def read(path: Path, options: Options) -> Splats:
    return decode_ply(open_ply(path))


def decode_ply(ply: Ply) -> Splats:
    """Reads the splats of an open PLY, and applies the activations."""
    vertex = ply.element("vertex")
    columns = _select_columns(vertex)
    require_columns(ply.path, vertex, dict.fromkeys(name for names in columns.values() for name in names))
    degree, sh_columns = sh_layout(ply.path, vertex)
    column_indices = {
        key: np.array([vertex.columns.index(name) for name in names], np.intp)
        for key, names in {**columns, "harmonics": sh_columns}.items()
    }
    floats = np.dtype([(name, np.float32) for name in vertex.columns])
    rows = ply.read("vertex")["vertex"]
    splats = Splats.empty(len(rows), degree)
    is_rgb, is_linear = columns["colors"] == _RGB, columns["opacities"] == [_LINEAR_OPACITY]
    full_scale = _color_full_scale(vertex.dtype[_RGB[0]]) if is_rgb else 1
    normals, nonzero_normals = [name for name in _NORMALS if name in vertex.columns], set[str]()

    def decode(block: slice) -> None:
        part = splats.select(block)
        table = rows[block].astype(floats, copy=False).view(np.float32).reshape(part.count, -1)
        table = np.require(table, requirements="A")  # a header of any length leaves the rows unaligned
        for key, array in part.arrays().items():
            table.take(column_indices[key], 1, array.reshape(part.count, -1), mode="clip")
        part.colors[:] = part.colors / full_scale if is_rgb else 0.5 + SH_C0 * part.colors
        if not is_linear:
            part.opacities[:] = 1 / (1 + np.exp(-part.opacities))
        part.scales[:] = np.maximum(np.exp(part.scales), MIN_SCALE)
        nonzero_normals.update(name for name in normals if table[:, vertex.columns.index(name)].any())

    for_each_block(splats.count, decode)
    if is_linear:
        _clamp_opacities(ply.path, splats)
    # `opacity` is redundant beside `opacity_linear`, and all-zero normals carry no information.
    known = {"opacity", _FILTER_3D, *find_sh_columns(vertex), *(set(normals) - nonzero_normals)}
    warn_unread_properties(ply, {"vertex": known.union(*columns.values())})
    settings = parse_comments(ply)
    splats = replace(settings, flat=settings.flat or "scale_2" not in vertex.columns).apply(splats)
    if _FILTER_3D in vertex.columns:
        _fuse_3d_filter(splats, rows)
    return splats


def _select_columns(vertex: Element) -> dict[str, list[str]]:
    """The columns to read for each array of `Splats`, in whichever dialect the file has."""
    present, columns = set(vertex.columns), dict(_COLUMNS)
    if present.isdisjoint(_COLUMNS["colors"]) and present.issuperset(_RGB):
        columns["colors"] = _RGB
    if _LINEAR_OPACITY in present:
        columns["opacities"] = [_LINEAR_OPACITY]
    if "scale_2" not in present:  # 2DGS: the third is a placeholder until the splats are flattened
        columns["scales"] = ["scale_0", "scale_1", "scale_1"]
    return columns


def _color_full_scale(dtype: np.dtype[np.generic]) -> int:
    return 1 if dtype.kind == "f" else 65535 if dtype.name == "uint16" else 255


def _clamp_opacities(path: Path, splats: Splats) -> None:
    if count := int(((splats.opacities < 0) | (splats.opacities > 1)).sum()):
        warnings.warn(f"{path}: clamped the {_LINEAR_OPACITY} of {count:,} splat(s) to [0, 1]", stacklevel=2)
        splats.opacities.clip(0, 1, out=splats.opacities)


def _fuse_3d_filter(splats: Splats, rows: Rows) -> None:
    """Convolves each splat with Mip-Splatting's isotropic 3D filter, in place, preserving its integral."""

    def fuse(block: slice) -> None:
        part = splats.select(block)
        filtered_scales = np.hypot(part.scales, rows[_FILTER_3D][block, None])
        part.opacities[:] *= (part.scales / filtered_scales).prod(1)
        part.scales[:] = filtered_scales

    for_each_block(splats.count, fuse)


def write(path: Path, splats: Splats, policy: OutputPolicy, options: Options) -> None:
    names = column_names(sh_rest_count(splats.degree))
    table = np.empty((splats.count, len(names)), np.float32)
    for_each_block(splats.count, lambda block: np.concatenate(_encode(splats.select(block)), 1, table[block]))
    rows = table.view([(name, np.float32) for name in names])[:, 0]
    write_ply(path, {"vertex": rows}, format_comments(splats), policy)


def _encode(part: Splats) -> list[NDArray[np.floating]]:
    """The PLY's columns for a block of splats, with the activations inverted."""
    opacities = part.opacities.astype(np.float64).clip(_OPACITY_EPS, 1 - _OPACITY_EPS)
    return [
        part.means,
        np.zeros_like(part.means),
        (part.colors - 0.5) / SH_C0,
        part.harmonics.transpose(0, 2, 1).reshape(part.count, -1),
        np.log(opacities / (1 - opacities))[:, None],
        np.log(np.maximum(part.scales, MIN_SCALE)),
        part.quats,
    ]
