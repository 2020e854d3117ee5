"""A PLY's vertices as a cloud."""

from pathlib import Path

import numpy as np

from renderkit.io.clouds.columns import POSITIONS, from_columns, require_positions, to_columns
from renderkit.io.clouds.model import Cloud
from renderkit.io.ply import Ply, Property, write_ply


def read(ply: Ply) -> Cloud:
    vertex = ply.element("vertex")
    names = {ours: vertex.columns[at] for ours, at in require_positions(vertex.columns, ply.path).items()}
    if ply.encoding == "ascii":  # map coordinates are often declared `float`, yet written with every digit
        vertex.properties.update({names[axis]: Property(np.dtype(np.float64)) for axis in POSITIONS})
    rows = ply.read("vertex")["vertex"]
    return from_columns(ply.path, {ours: rows[theirs] for ours, theirs in names.items()})


def write(path: Path, cloud: Cloud) -> None:
    columns = to_columns(cloud)
    dtype = [(name, column.dtype) for name, column in columns.items()]
    write_ply(path, {"vertex": np.rec.fromarrays(columns.values(), dtype)})
