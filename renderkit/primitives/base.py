"""What every type of object offers to scenes and to the fit loop."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from renderkit.io.tensors import Arrays
from renderkit.ops import Frame
from renderkit.primitives.fields import ObjectSpec, Random
from renderkit.primitives.goal import Goal


class Space:
    """Where a field is optimised. Users and files see plain values; the optimiser steps in raw ones."""

    def raw(self, plain: Tensor) -> Tensor:
        return plain

    def plain(self, raw: Tensor) -> Tensor:
        return raw

    def raw_gradient(self, gradient: Tensor, plain: Tensor) -> Tensor:
        return gradient


class LogSpace(Space):
    def raw(self, plain: Tensor) -> Tensor:
        return plain.log()

    def plain(self, raw: Tensor) -> Tensor:
        return raw.exp()

    def raw_gradient(self, gradient: Tensor, plain: Tensor) -> Tensor:
        return gradient * plain


@dataclass(frozen=True)
class Parameter:
    """One array of a type, with a row for each item."""

    row_shapes: tuple[tuple[int, ...], ...]
    """The shapes that a row may have."""
    rate: float
    """Adam's learning rate, in raw units."""
    space: Space = Space()  # noqa: RUF009


@dataclass(frozen=True)
class View:
    """What an object is drawn for."""

    width: int
    height: int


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
    @abstractmethod
    def array_names(cls, spec: ObjectSpec) -> list[str]:
        """The arrays that an object with these settings has."""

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
