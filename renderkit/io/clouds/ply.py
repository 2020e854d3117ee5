"""A PLY's vertex element as a point cloud."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from renderkit.io.clouds.columns import POSITIONS, from_columns, require_positions, to_columns
from renderkit.io.clouds.data import Cloud
from renderkit.io.clouds.ignored import is_trivial_alpha
from renderkit.io.ply import Property, open_ply, write_ply
from renderkit.io.writing import OutputPolicy

_Z_UP_COMMENT = "Vertical Axis: z"  # as nerfstudio marks its splats


def read(path: Path) -> Cloud:
    ply = open_ply(path)
    vertex = ply.element("vertex")
    names = {
        canonical: vertex.columns[index]
        for canonical, index in require_positions(vertex.columns, ply.path).items()
    }
    if ply.encoding == "ascii":  # map coordinates are often declared `float`, yet written with every digit
        vertex.properties.update({names[axis]: Property(np.dtype(np.float64)) for axis in POSITIONS})
    rows = ply.read("vertex")["vertex"]
    cloud = from_columns(ply.path, {canonical: rows[stored] for canonical, stored in names.items()})
    trivial_alpha = [
        name for name in vertex.columns if name.lower().endswith("alpha") and is_trivial_alpha(rows[name])
    ]
    return replace(
        cloud,
        up="z" if _Z_UP_COMMENT.lower() in map(str.lower, ply.comments) else cloud.up,
        ignored_columns=tuple(
            name for name in vertex.properties if name not in (*names.values(), *trivial_alpha)
        ),
        ignored_elements={name: e.count for name, e in ply.elements.items() if e.count and e is not vertex},
    )


def write(path: Path, cloud: Cloud, policy: OutputPolicy) -> None:
    columns = to_columns(cloud)
    dtype = [(name, column.dtype) for name, column in columns.items()]
    comments = [_Z_UP_COMMENT] if cloud.up == "z" else []
    write_ply(path, {"vertex": np.rec.fromarrays(columns.values(), dtype)}, comments, policy)
