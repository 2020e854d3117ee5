"""The base class of every primitive type, and the settings that it is rendered with."""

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
# The (min, max) that each array is clamped to, in plain units (after its activation).
Limits = dict[str, tuple[float, float]]


@dataclass(frozen=True)
class View:
    """The image size, camera and options of one render."""

    width: int
    height: int
    camera: Camera | None = None
    """The camera, for 3D objects. Its `viewmat` may be float64."""
    near: float = 0.0
    far: float = 0.0
    blend_range: float = 0.0
    """A finite far plane for the types that need one: `far`, or else a distance past all their primitives."""
    zoom: float = 1.0
    """The image's height over the scene's own."""
    frame: Similarity = Similarity()  # noqa: RUF009
    """The transform from the coordinates that `camera` views to the scene's."""
    motions: Mapping["Primitive", DifferentiableSim3] = field(default_factory=dict)
    """Replaces `to_world`, for the objects whose transforms are being optimised."""
    outlines: bool = False
    """Whether a type with hard silhouettes estimates their gradients. The image is the same."""
    straight_through: bool = False
    """Whether a clamped alpha keeps any gradient that leads back into its range. The image is the same."""


class Primitive(nn.Module, ABC):
    """An object in a scene: a set of primitives of one type.

    Its parameters have the names and the units of its YAML keys.
    """

    PARAMETERS: ClassVar[Mapping[str, Parameter]]

    def __init__(self, spec: ObjectSpec, arrays: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.spec = spec
        self.set_arrays(arrays)

    def arrays(self) -> Tensors:
        return dict(self.named_parameters())

    def set_arrays(self, arrays: Mapping[str, Tensor]) -> None:
        """Replaces the given arrays with new float32 parameters."""
        for name in self.PARAMETERS:
            if name in arrays:
                self.register_parameter(name, nn.Parameter(arrays[name].to(torch.float32).contiguous()))

    @property
    def count(self) -> int:
        return len(next(self.parameters()))

    def extent(self) -> list[list[float]] | None:
        """The min and max corners of the primitives' positions (the first array); None if there are none."""
        places = next(self.parameters()).detach()
        return [places.amin(0).tolist(), places.amax(0).tolist()] if len(places) else None

    @classmethod
    def resolve_defaults(cls, specs: Sequence[ObjectSpec], stored: Sequence[Arrays]) -> Sequence[ObjectSpec]:
        """Sets the defaults that depend on all a scene's objects of this type.

        `stored` holds the arrays of each object's file.
        """
        return specs

    @classmethod
    def prepared(cls, spec: ObjectSpec, values: dict[str, Any]) -> tuple[ObjectSpec, dict[str, Any]]:
        """Converts or rejects the values before they become float32 and a single row is broadcast.

        Their shapes are not checked yet.
        """
        return spec, values

    @classmethod
    def completed(cls, spec: ObjectSpec, arrays: Tensors) -> Self:
        """Builds an object from finite CPU arrays, deriving any that are missing. Raises `ValueError`."""
        return cls(spec, arrays)

    def zoom(self, factor: float) -> None:
        """Scales any sizes in pixels, to keep the look when the scene's image height grows by `factor`."""

    @classmethod
    @abstractmethod
    def generate(cls, spec: ObjectSpec, draw: np.random.RandomState, count: int) -> Arrays:
        """Generates the arrays for `random:`. Those left out take their defaults."""

    @abstractmethod
    def render(self, view: View) -> Frame:
        """Renders the object alone, with no background."""

    def rates(self, goal: Goal, **given: float) -> Rates:
        """Each array's learning rate at this step: that given, or else `ParamSpec.lr`, times its scale."""
        rates: Rates = {key: given.get(key, parameter.rate) for key, parameter in self.PARAMETERS.items()}
        return rates | {key: rates[key] * unit for key, unit in self.rate_units(goal).items()}

    @abstractmethod
    def rate_units(self, goal: Goal) -> Tensors:
        """Learning-rate factors, for arrays whose steps scale with the target or each primitive's size."""

    def limits(self, goal: Goal) -> Limits:
        """The ranges that a fit clamps the arrays to."""
        return {}

    def ignores(self, key: str) -> bool:
        """Whether an array's gradient is analytically zero, so that any other value is rounding error."""
        return False

    def why_idle(self, key: str) -> str | None:
        """A hint for the user: which setting may leave an array with no gradient, and what to change."""
        return None
