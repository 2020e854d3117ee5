"""A PLY's vertices as a cloud."""

import numpy as np

from renderkit.io.clouds.columns import POSITIONS, from_columns, require_positions
from renderkit.io.clouds.model import Cloud
from renderkit.io.ply import Ply, Property


def read(ply: Ply) -> Cloud:
    vertex = ply.element("vertex")
    names = {ours: vertex.columns[at] for ours, at in require_positions(vertex.columns, ply.path).items()}
    if ply.encoding == "ascii":  # map coordinates are often declared `float`, yet written with every digit
        vertex.properties.update({names[axis]: Property(np.dtype(np.float64)) for axis in POSITIONS})
    rows = ply.read("vertex")["vertex"]
    return from_columns(ply.path, {ours: rows[theirs] for ours, theirs in names.items()})
