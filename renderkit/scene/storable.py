"""Copies of live objects whose values a file can hold, after an optimiser has pushed them out of range.

Each repair follows from what the ops do with such a value, so that the copy renders as the object does.
"""

import warnings
from collections.abc import Iterator
from itertools import compress
from typing import TypeVar

import torch
from torch import Tensor

from renderkit.primitives.base import Primitive, Tensors
from renderkit.primitives.parameter import ExpActivation

_Model = TypeVar("_Model", bound=Primitive)

# A NaN in these culls no primitive: a normal then counts as none, and a voxel as empty.
_NOT_CULLING = ("normals", "template")


def storable_copy(name: str, model: _Model) -> _Model:
    """A CPU copy of an object, with only valid values. A warning counts what is clamped or left out."""
    arrays = {
        key: array.detach().to("cpu", torch.float32, copy=True) for key, array in model.arrays().items()
    }
    changes = []
    for key, array in arrays.items():
        if (key in _NOT_CULLING or not model.spec.ROWS_ARE_PRIMITIVES) and _may_be_non_finite(array):
            changes.append((f"saved {{:,}} NaN or infinite value(s) of `{key}` as 0", ~array.isfinite()))
            array.nan_to_num_(0, 0, 0)
    culled = torch.zeros(model.count, dtype=torch.bool, device="cpu")
    for reason, rows in _culled_rows(model, arrays):
        changes.append((f"left out {{:,}} primitive(s) with {reason}", rows & ~culled))
        culled |= rows
    spec = model.spec
    if culled.any():
        arrays, kept = {key: array[~culled] for key, array in arrays.items()}, (~culled).tolist()
        spec = spec.with_keyframe_arrays(lambda _, rows: [*compress(rows, kept)] if len(rows) > 1 else rows)
    _remove_negatives(arrays)
    if "opacities" in arrays:
        changes.append(("clamped {:,} `opacities` above 1", arrays["opacities"] > 1))
        arrays["opacities"].clamp_(0, 1)
    if counted := [text.format(int(mask.sum())) for text, mask in changes if mask.any()]:
        warnings.warn(f"objects.{name}: {'; '.join(counted)}", stacklevel=2)
    return type(model)(spec, arrays)


def _may_be_non_finite(array: Tensor) -> bool:
    """A fast test that takes no memory. A sum that overflows is a false alarm."""
    return not array.sum().isfinite()


def _culled_rows(model: Primitive, arrays: Tensors) -> Iterator[tuple[str, Tensor]]:
    """Masks of the primitives that are not rendered and have no valid equivalent, each with its reason."""
    if not model.spec.ROWS_ARE_PRIMITIVES:
        return
    if suspects := [array for array in arrays.values() if _may_be_non_finite(array)]:
        finite = [array.isfinite().reshape(model.count, -1).all(1) for array in suspects]
        yield "a NaN or infinite value", ~torch.stack(finite).all(0)
    if "scales" in arrays and model.PARAMETERS["scales"].activation == ExpActivation(allow_zero=False):
        yield "a scale of 0", (arrays["scales"] == 0).any(1)
    yield from model.culled_rows(arrays).items()


def _remove_negatives(arrays: Tensors) -> None:
    """Replaces negative radii, scales and density factors with values that render the same, in place."""
    if "radii" in arrays:
        arrays["radii"].clamp_(min=0)
    if "densities" in arrays:  # a factor on the template's densities, which may have either sign
        arrays["template"][arrays["densities"] < 0, ..., -1] *= -1
        arrays["densities"].abs_()
    if "scales" in arrays:
        # A Gaussian is symmetric, but a negative scale mirrors the grid that a box samples first.
        if (grid := arrays.get("warp", arrays.get("template"))) is not None:
            for axis, mirrored in enumerate((arrays["scales"] < 0).T):
                grid[mirrored] = grid[mirrored].flip(3 - axis)  # its axes are (N, Z, Y, X, C)
        arrays["scales"].abs_()
