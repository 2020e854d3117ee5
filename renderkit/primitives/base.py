"""What every type of object offers to scenes and to the fit loop."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from renderkit.io.tensors import Arrays
from renderkit.ops import Camera, Frame
from renderkit.primitives.fields import ObjectSpec, Random
from renderkit.primitives.goal import Goal
from renderkit.primitives.motion import Motion
from renderkit.primitives.similarity import Similarity

# How near to 0 and 1 a value is taken to be when it enters a logit: real opacities round to 1.
_LOGIT_MARGIN = 1e-6
# Stands for 0 under a logarithm.
_TINY = 1e-30


class Space:
    """Where a field is optimised. Users and files see plain values; the optimiser steps in raw ones."""

    def check(self, plain: NDArray[np.float32]) -> None:
        """Raises `ValueError` for a value that has no place in it. NaN passes."""

    def raw(self, plain: Tensor) -> Tensor:
        return plain

    def plain(self, raw: Tensor) -> Tensor:
        return raw

    def raw_gradient(self, gradient: Tensor, plain: Tensor) -> Tensor:
        return gradient


@dataclass(frozen=True)
class LogSpace(Space):
    takes_zero: bool = False

    def check(self, plain: NDArray[np.float32]) -> None:
        if self.takes_zero:
            _refuse(plain < 0, "0 or more")
        else:
            _refuse(plain <= 0, "greater than 0")

    def raw(self, plain: Tensor) -> Tensor:
        return (plain.clamp(min=_TINY) if self.takes_zero else plain).log()

    def plain(self, raw: Tensor) -> Tensor:
        return raw.exp()

    def raw_gradient(self, gradient: Tensor, plain: Tensor) -> Tensor:
        return gradient * plain


class LogitSpace(Space):
    """For values from 0 to 1."""

    def check(self, plain: NDArray[np.float32]) -> None:
        _refuse((plain < 0) | (plain > 1), "from 0 to 1")

    def raw(self, plain: Tensor) -> Tensor:
        return plain.logit(_LOGIT_MARGIN)

    def plain(self, raw: Tensor) -> Tensor:
        return raw.sigmoid()

    def raw_gradient(self, gradient: Tensor, plain: Tensor) -> Tensor:
        inside = plain.clamp(_LOGIT_MARGIN, 1 - _LOGIT_MARGIN)
        return gradient * inside * (1 - inside)


class UnitSpace(Space):
    """For rows of which only the direction counts. A row of zeros stays as it is."""

    def raw(self, plain: Tensor) -> Tensor:
        return nn.functional.normalize(plain, dim=-1)

    def plain(self, raw: Tensor) -> Tensor:
        return nn.functional.normalize(raw, dim=-1)

    def raw_gradient(self, gradient: Tensor, plain: Tensor) -> Tensor:
        unit = self.raw(plain)
        return gradient - unit * (gradient * unit).sum(-1, keepdim=True)


def _refuse(wrong: NDArray[np.bool_], wanted: str) -> None:
    if wrong.any():
        raise ValueError(f"must be {wanted}, but row {np.argwhere(wrong)[0, 0]} is not")


@dataclass(frozen=True)
class Parameter:
    """One array of a type, with a row for each item."""

    row_shapes: tuple[tuple[int | str, ...], ...]
    """The shapes that a row may have. An axis with a name has any length but 0."""
    rate: float
    """Adam's learning rate, in raw units."""
    space: Space = Space()  # noqa: RUF009

    def takes(self, row_shape: tuple[int, ...]) -> bool:
        return any(
            len(axes) == len(row_shape)
            and all(
                size > 0 if isinstance(axis, str) else size == axis
                for axis, size in zip(axes, row_shape, strict=True)
            )
            for axes in self.row_shapes
        )


@dataclass(frozen=True)
class View:
    """What an object is drawn for."""

    width: int
    height: int
    camera: Camera | None = None
    """For objects in space. Its `viewmat` may be float64."""
    near: float = 0.0
    far: float = 0.0
    blend_range: float = 0.0
    """For the types that need one: `far` if that is finite, or else a distance past all their items."""
    zoom: float = 1.0
    """The picture's height over the scene's own."""
    limit: Tensor | None = None
    """For a volume, `([B,] H, W)`: each pixel shows only what lies at a lesser depth."""
    frame: Similarity = Similarity()  # noqa: RUF009
    """Takes the coordinates that the camera looks at to the scene's."""
    motions: Mapping["Primitive", Motion] = field(default_factory=dict)
    """In place of their stances, for the objects whose transforms are being fitted."""
    outlines: bool = False
    """Whether a type with hard outlines is to estimate their gradients. The picture is the same."""


class Primitive(nn.Module, ABC):
    """An object in a scene. Its parameters are named as its YAML keys, and are in the same units."""

    PARAMETERS: ClassVar[Mapping[str, Parameter]]

    def __init__(self, spec: ObjectSpec, arrays: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.spec = spec
        self.set_arrays(arrays)

    def arrays(self) -> dict[str, Tensor]:
        return dict(self.named_parameters())

    def set_arrays(self, arrays: Mapping[str, Tensor]) -> None:
        for name in self.PARAMETERS:
            if name in arrays:
                self.register_parameter(name, nn.Parameter(arrays[name].to(torch.float32).contiguous()))

    @property
    def count(self) -> int:
        return len(next(self.parameters()))

    def extent(self) -> list[list[float]] | None:
        """The least and the greatest corner of the items' places, which are the first array."""
        places = next(self.parameters()).detach()
        return [places.amin(0).tolist(), places.amax(0).tolist()] if len(places) else None

    @classmethod
    def array_names(cls, spec: ObjectSpec) -> list[str]:
        """The arrays that an object with these settings may have."""
        return list(spec.ARRAYS)

    @classmethod
    def rebased(cls, spec: ObjectSpec, values: dict[str, Any]) -> tuple[ObjectSpec, dict[str, Any]]:
        """The same object, in values that bear rounding to float32. Their shapes are not checked yet."""
        return spec, values

    @classmethod
    def completed(cls, spec: ObjectSpec, arrays: dict[str, Tensor]) -> Self:
        """From finite arrays on the CPU, deriving those that are left out. Raises `ValueError`."""
        return cls(spec, arrays)

    def zoom(self, factor: float) -> None:
        """Keeps its look, now that the scene's own picture has become this many times as high."""

    @classmethod
    @abstractmethod
    def generate(cls, spec: ObjectSpec, random: Random) -> Arrays:
        """Arrays for `random:`. Those left out take their defaults."""

    @abstractmethod
    def render(self, view: View) -> Frame:
        """The object alone, with no background."""

    @abstractmethod
    def rates(self, goal: Goal) -> dict[str, float | Tensor]:
        """The arrays' learning rates at this step: `Parameter.rate`, scaled to the goal or row by row."""

    def limits(self, key: str, goal: Goal) -> tuple[float, float] | None:
        """The range that a fit keeps an array within, in plain units."""
        return None

    def ignores(self, key: str) -> bool:
        """Whether an array's gradient, though not exactly zero, is only rounding."""
        return False

    def why_idle(self, key: str) -> str | None:
        """What in its settings may keep an array from getting a gradient, and what to set."""
        return None
