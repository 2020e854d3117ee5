"""The PLY that trainers write: opacities as logits, scales as logarithms, harmonics channel by channel."""

import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from renderkit.errors import InputError
from renderkit.io.ply import Element, Ply, write_ply
from renderkit.io.splats.blocks import for_blocks
from renderkit.io.splats.model import MIN_SCALE, Y0, Splats, coefficients, kept_degree

_COLUMNS = {
    "means": ["x", "y", "z"],
    "colors": ["f_dc_0", "f_dc_1", "f_dc_2"],
    "opacities": ["opacity"],
    "scales": ["scale_0", "scale_1", "scale_2"],
    "quats": ["rot_0", "rot_1", "rot_2", "rot_3"],
}
_NORMALS = ["nx", "ny", "nz"]  # always zero, but viewers that read by position expect them
_OPACITY_MARGIN = 1e-9  # keeps a logit finite, yet an opacity of 1 comes back as 1 in float32


def harmonic_names(per_channel: int) -> list[str]:
    return [f"f_rest_{index}" for index in range(3 * per_channel)]


def is_meant_as_splats(ply: Ply) -> bool:
    """Also if some columns are missing: that is a fault to report, and no reason to take it for a cloud."""
    present = set(ply.element("vertex").columns)
    return sum(not present.isdisjoint(_COLUMNS[key]) for key in ("colors", "scales", "quats")) > 1


def require_columns(path: Path, element: Element, names: Iterable[str]) -> None:
    present = set(element.columns)
    if missing := [name for name in names if name not in present]:
        raise InputError(
            f"{path}: does not hold 3D Gaussian splats: its {element.name!r} rows lack {', '.join(missing)}"
        )


def harmonic_columns(path: Path, element: Element) -> tuple[int, list[str]]:
    """The degree, and the columns in the order of `Splats.harmonics`."""
    found = sum(name.startswith("f_rest_") for name in element.columns)
    degree = math.isqrt(found // 3 + 1) - 1
    stored = coefficients(degree)
    if found != 3 * stored:
        raise InputError(f"{path}: has {found} f_rest columns; degrees 0 to 3 have 0, 9, 24 and 45")
    names = harmonic_names(stored)
    require_columns(path, element, names)
    degree = kept_degree(degree, path)
    return degree, [names[channel * stored + k] for k in range(coefficients(degree)) for channel in range(3)]


def read(ply: Ply) -> Splats:
    vertex = ply.element("vertex")
    require_columns(ply.path, vertex, (name for names in _COLUMNS.values() for name in names))
    degree, harmonics = harmonic_columns(ply.path, vertex)
    places = {
        key: np.array([vertex.columns.index(name) for name in names], np.intp)
        for key, names in {**_COLUMNS, "harmonics": harmonics}.items()
    }
    floats = np.dtype([(name, np.float32) for name in vertex.columns])
    rows = ply.read("vertex")["vertex"]
    splats = Splats.empty(len(rows), degree)

    def decode(block: slice) -> None:
        part = splats.select(block)
        table = rows[block].astype(floats, copy=False).view(np.float32).reshape(part.count, -1)
        table = np.require(table, requirements="A")  # a header of any length leaves the rows unaligned
        for key, array in part.arrays().items():
            table.take(places[key], 1, array.reshape(part.count, -1), mode="clip")
        part.colors[:] = 0.5 + Y0 * part.colors
        part.opacities[:] = 1 / (1 + np.exp(-part.opacities))
        part.scales[:] = np.maximum(np.exp(part.scales), MIN_SCALE)

    for_blocks(splats.count, decode)
    return splats


def write(path: Path, splats: Splats) -> None:
    names = [*_COLUMNS["means"], *_NORMALS, *_COLUMNS["colors"], *harmonic_names(coefficients(splats.degree))]
    names += [*_COLUMNS["opacities"], *_COLUMNS["scales"], *_COLUMNS["quats"]]
    table = np.empty((splats.count, len(names)), np.float32)
    for_blocks(splats.count, lambda block: np.concatenate(_encode(splats.select(block)), 1, table[block]))
    write_ply(path, {"vertex": table.view([(name, np.float32) for name in names])[:, 0]})


def _encode(part: Splats) -> list[NDArray[np.floating]]:
    opacities = part.opacities.astype(np.float64).clip(_OPACITY_MARGIN, 1 - _OPACITY_MARGIN)
    return [
        part.means,
        np.zeros_like(part.means),
        (part.colors - 0.5) / Y0,
        part.harmonics.transpose(0, 2, 1).reshape(part.count, -1),
        np.log(opacities / (1 - opacities))[:, None],
        np.log(np.maximum(part.scales, MIN_SCALE)),
        part.quats,
    ]
