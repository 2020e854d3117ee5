"""Migrates the state in a checkpoint of format version 1. Nothing here imports torch.

That format had three layouts: the fused step's of 2D Gaussians, the autograd step's on an image, and a
capture's. The first is unchanged. The other two become that of `AdamBackend.state_dict`.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from renderkit.io.tensors import Arrays

# Each array of a capture's `table` began at a multiple of this many floats.
_ALIGNMENT = 8
_CLOUD_ROWS = {"positions": (3,), "radii": (), "colors": (3,), "opacities": ()}
_MVP_ROWS = {"positions": (3,), "quats": (4,), "scales": (3,), "template": (6, 6, 6, 4)}
_GAUSSIAN_ROWS = {"means": (3,), "quats": (4,), "scales": (3,), "opacities": (), "colors": (3,)}


def migrate_v1_state(state: Arrays, settings: Mapping[str, Any], step: int) -> Arrays:
    """The state in today's layout. `step` is the checkpoint's."""
    state = dict(state)
    stage, stage_step = state.pop("progress")
    if "table" in state:
        step, initial_count, count, views = state.pop("counts").tolist()
        state = _from_table(state, settings, count) | {"plan": np.array([initial_count, views])}
    elif "gaussians" not in state:
        state = _from_autograd(state)
    return state | {"counters": np.array([step, stage, stage_step])}


def _from_autograd(state: Arrays) -> Arrays:
    """Splits each `adam.NAME`, which was the values before their activation, and then the two moments."""
    migrated = {"view_losses": np.zeros((1, 2), np.int64)}
    for key, array in state.items():
        if key.startswith("adam."):
            migrated[key] = array[1:]
            migrated.setdefault(key.removeprefix("adam."), array[0])  # only a scene parameter has no other
    return migrated | {key: array for key, array in state.items() if not key.startswith("adam.")}


def _from_table(state: Arrays, settings: Mapping[str, Any], count: int) -> Arrays:
    """Splits `table`, whose three rows were the values and the two moments of all arrays, end to end."""
    ((name, block),) = settings["objects"].items()
    rows = _MVP_ROWS if block["type"] == "mvp" else _CLOUD_ROWS
    if block["type"] == "gaussians3d":
        rows = {**_GAUSSIAN_ROWS, "harmonics": ((settings["sh_degree"] + 1) ** 2 - 1, 3)}
    table, migrated = state.pop("table"), {"view_losses": state.pop("errors")}
    shapes = {f"objects.{name}.{key}": (count, *row) for key, row in rows.items()}
    for kind in ("poses", "exposure"):
        if kind in (settings["refine"] or ()):
            shapes[kind] = (len(migrated["view_losses"]), 2, 3)
    begin = 0
    for key, shape in shapes.items():
        planes = table[:, begin : begin + math.prod(shape)].reshape(3, *shape)
        migrated[key], migrated[f"adam.{key}"] = planes[0], planes[1:]
        begin += -(-math.prod(shape) // _ALIGNMENT) * _ALIGNMENT
    return migrated | {f"objects.{name}.{key}": array for key, array in state.items()}  # those not trained
