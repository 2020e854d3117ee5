"""What every type of object offers to scenes and to the fit loop."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from renderkit.geometry.sim3 import Similarity
from renderkit.geometry.transforms import DifferentiableSim3
from renderkit.io.tensors import Arrays
from renderkit.ops import Camera, Frame
from renderkit.primitives.fields import ObjectSpec
from renderkit.primitives.goal import Goal
from renderkit.primitives.parameter import Parameter

Tensors = dict[str, Tensor]
Rates = dict[str, float | Tensor]
# The least and the greatest value of some arrays, in plain units.
Limits = dict[str, tuple[float, float]]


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
    frame: Similarity = Similarity()  # noqa: RUF009
    """Takes the coordinates that the camera looks at to the scene's."""
    motions: Mapping["Primitive", DifferentiableSim3] = field(default_factory=dict)
    """In place of their stances, for the objects whose transforms are being fitted."""
    outlines: bool = False
    """Whether a type with hard outlines is to estimate their gradients. The picture is the same."""
    straight_through: bool = False
    """Whether a clamped alpha keeps any gradient that leads back into its range. The picture is the same."""


class Primitive(nn.Module, ABC):
    """An object in a scene. Its parameters are named as its YAML keys, and are in the same units."""

    PARAMETERS: ClassVar[Mapping[str, Parameter]]

    def __init__(self, spec: ObjectSpec, arrays: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.spec = spec
        self.set_arrays(arrays)

    def arrays(self) -> Tensors:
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
    def resolve_defaults(cls, specs: Sequence[ObjectSpec], stored: Sequence[Arrays]) -> Sequence[ObjectSpec]:
        """Sets the defaults that depend on all a scene's objects of this type; `stored` is their files'."""
        return specs

    @classmethod
    def prepared(cls, spec: ObjectSpec, values: dict[str, Any]) -> tuple[ObjectSpec, dict[str, Any]]:
        """Restates or refuses the values before they become float32 and a lone row is repeated for all.

        Their shapes are not checked yet.
        """
        return spec, values

    @classmethod
    def completed(cls, spec: ObjectSpec, arrays: Tensors) -> Self:
        """From finite arrays on the CPU, deriving those that are left out. Raises `ValueError`."""
        return cls(spec, arrays)

    def zoom(self, factor: float) -> None:
        """Keeps its look, now that the scene's own picture has become this many times as high."""

    @classmethod
    @abstractmethod
    def generate(cls, spec: ObjectSpec, draw: np.random.RandomState, count: int) -> Arrays:
        """Arrays for `random:`. Those left out take their defaults."""

    @abstractmethod
    def render(self, view: View) -> Frame:
        """The object alone, with no background."""

    def rates(self, goal: Goal, **given: float) -> Rates:
        """The arrays' learning rates at this step, from those given or else from `Parameter.rate`."""
        rates: Rates = {key: given.get(key, parameter.rate) for key, parameter in self.PARAMETERS.items()}
        return rates | {key: rates[key] * unit for key, unit in self.rate_units(goal).items()}

    @abstractmethod
    def rate_units(self, goal: Goal) -> Tensors:
        """Factors on the rates of the arrays that move in step with the goal's or with each item's size."""

    def limits(self, goal: Goal) -> Limits:
        """What a fit keeps the arrays within."""
        return {}

    def ignores(self, key: str) -> bool:
        """Whether an array's gradient, though not exactly zero, is only rounding."""
        return False

    def why_idle(self, key: str) -> str | None:
        """What in its settings may keep an array from getting a gradient, and what to set."""
        return None
