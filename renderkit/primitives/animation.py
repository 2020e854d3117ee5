"""An object's values at any time, interpolated through its keyframes.

The object itself holds the values of its first keyframe, so whatever knows nothing of time sees that one.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from renderkit.geometry.rotations import slerp
from renderkit.geometry.splines import find_segment, monotone_cubic
from renderkit.primitives.fields import ConfigModel, ObjectKeyframe, ObjectSpec, check_rows

_Spec = TypeVar("_Spec", bound=ObjectSpec)
_Block = TypeVar("_Block", bound=ConfigModel)

# A key's value at each keyframe. None stands for the object's own, which holds until a keyframe gives one.
_Knots = list[Any]


class Animation:
    """The knots of each key that an object's keyframes change."""

    def __init__(self, keyframes: Sequence[ObjectKeyframe]) -> None:
        self.keyframes = keyframes
        self.times = [keyframe.time for keyframe in keyframes]
        changes = [keyframe.changes() for keyframe in keyframes]
        self.knots: dict[str, _Knots] = {key: [] for change in changes for key in change}
        """By dotted name, such as `colors` or `transform.rotate`."""
        for key, knots in self.knots.items():
            for change in changes:
                knots.append(np.array(change[key]) if key in change else knots[-1] if knots else None)
        self._tensors: dict[tuple[str, torch.device], list[Tensor | None]] = {}

    def spec_at(self, spec: _Spec, time: float) -> _Spec:
        """The spec with its settings as they are at this time, and no keyframes."""
        near, values = self._near(time), dict[str, Any](keyframes=None)
        for key, knots in self.knots.items():
            if key not in spec.ARRAYS:
                own = np.array(spec.value_of(key))
                knots = [own if knot is None else knot for knot in knots[near]]
                values[key] = monotone_cubic(self.times[near], knots, time).tolist()
        return _with_values(spec, values)

    def arrays_at(self, arrays: Mapping[str, Tensor], time: float) -> dict[str, Tensor]:
        """The arrays as they are at this time, differentiable with respect to the object's own."""
        near, result = self._near(time), dict(arrays)
        for key in arrays.keys() & self.knots.keys():
            own, stored = arrays[key], self._on_device(key, arrays[key].device)[near]
            knots = [own if knot is None else knot.expand_as(own) for knot in stored]
            if key == "quats":
                index, fraction = find_segment(self.times[near], time)
                result[key] = slerp(knots[index], knots[index + 1], fraction)
            else:
                result[key] = monotone_cubic(self.times[near], knots, time).contiguous()
        return result

    def _near(self, time: float) -> slice:
        """The keyframes that the value at this time depends on: up to two on each side."""
        index = find_segment(self.times, time)[0]
        return slice(max(index - 1, 0), index + 3)

    @torch.inference_mode(False)
    def _on_device(self, key: str, device: torch.device) -> list[Tensor | None]:
        if (key, device) not in self._tensors:
            self._tensors[key, device] = [
                None if knot is None else torch.tensor(knot, dtype=torch.float32, device=device)
                for knot in self.knots[key]
            ]
        return self._tensors[key, device]


def take_first_keyframe(spec: _Spec) -> _Spec:
    """The spec with the values of its first keyframe moved into its own keys."""
    if not spec.keyframes:
        return spec
    first, *rest = spec.keyframes
    values, counted = first.changes(), spec.ARRAYS[0]
    if len(values.get(counted, ())) == 1:  # one row for all must not become the count
        values[counted] *= max(map(len, [getattr(spec, counted) or (), *spec.animated_values(counted)]))
    replaced = dict.fromkeys(alias for key, alias in first.ALIASES.items() if key in values)
    keyframes = [type(first)(time=first.time), *rest]
    return _with_values(spec, {**values, **replaced, "keyframes": keyframes})


def match_keyframes(spec: ObjectSpec, arrays: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The arrays that must replace an object's own to suit its keyframes: RGB in place of grey.

    Raises:
        ValueError: for a keyframe's value that cannot be interpolated with the object's.
    """
    expanded = {}
    for index, keyframe in enumerate(spec.keyframes or ()):
        for key, value in keyframe.changes().items():
            where = f"keyframes.{index}.{key}"
            if (own := arrays.get(key) if key in spec.ARRAYS else spec.value_of(key)) is None:
                raise ValueError(f"{where}: has no value to change from; give the object one too")
            if key not in spec.ARRAYS:
                continue
            if spec.ROWS_ARE_PRIMITIVES:
                check_rows({where: len(value)}, len(own), "the object")
            elif np.shape(value) != own.shape:
                raise ValueError(f"{where}: expected shape {tuple(own.shape)}, got {np.shape(value)}")
            if key == "colors" and np.shape(value)[1] > own.shape[1]:
                expanded[key] = own.detach().expand(-1, 3)
    return expanded


def _with_values(block: _Block, values: Mapping[str, Any]) -> _Block:
    """A copy of a block with these values, whose names may reach one level down."""
    update: dict[str, Any] = {}
    for name, value in values.items():
        key, _, inner = name.partition(".")
        update[key] = (
            update.get(key, getattr(block, key)).model_copy(update={inner: value}) if inner else value
        )
    return block.model_copy(update=update)
