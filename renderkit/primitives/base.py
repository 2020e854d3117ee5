"""The base class of every primitive type, and the settings that it is rendered with."""

import copy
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
from renderkit.primitives.animation import Animation
from renderkit.primitives.fields import ObjectSpec
from renderkit.primitives.parameter import ParamSpec

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class RenderSettings:
    """The image size, camera and options of one render."""

    width: int
    height: int
    camera: Camera | None = None
    """The camera, for 3D objects. Its `viewmat` may be float64."""
    near: float = 0.0
    far: float = 0.0
    blend_range: float = 0.0
    """A finite far plane for the types that need one: `far`, or else a distance past all their primitives."""
    resolution_scale: float = 1.0
    """The image's height over the scene's own."""
    to_world: Similarity = Similarity()  # noqa: RUF009
    """The transform from the coordinates that `camera` views to the scene's."""
    transform_overrides: Mapping["Primitive", DifferentiableSim3] = field(default_factory=dict)
    """Replaces an object's own `to_world`, while its transform is being optimised."""
    sh_degree: int | None = None
    """The highest SH degree that is rendered, while training raises it. None is all."""
    silhouette_gradients: bool = False
    """Whether a type with hard silhouettes estimates their gradients. The image is the same."""
    estimate_normals: bool = True
    """Whether points with no normals get estimated ones, which is slow. Otherwise they face the camera."""
    sample_offset: Tensor | None = None
    """`(2,)`: where 2D Gaussians are sampled, in pixels from the pixels' centres."""
    straight_through: bool = False
    """Whether a clamped alpha keeps any gradient that leads back into its range. The image is the same."""


class Primitive(nn.Module, ABC):
    """An object in a scene: a set of primitives of one type.

    Its parameters have the names and the units of its YAML keys.
    """

    PARAMETERS: ClassVar[Mapping[str, ParamSpec]]

    is_initial = False
    """Whether its values were initialised from a fit's data, and have not been trained yet."""
    _animation: Animation | None = None

    def __init__(self, spec: ObjectSpec, arrays: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.spec = spec
        self.set_arrays(arrays)

    def arrays(self) -> Tensors:
        return {key: array for key, array in self._parameters.items() if array is not None}

    def set_arrays(self, arrays: Mapping[str, Tensor]) -> None:
        """Replaces the given arrays with new float32 parameters."""
        for name in self.PARAMETERS:
            if name in arrays:
                self.register_parameter(name, nn.Parameter(arrays[name].to(torch.float32).contiguous()))

    @property
    def count(self) -> int:
        return len(next(iter(self.arrays().values())))

    @property
    def animation(self) -> Animation | None:
        """The interpolator of the spec's keyframes, if it has any."""
        if not (keyframes := self.spec.keyframes):
            return None
        if not (self._animation and self._animation.keyframes is keyframes):
            self._animation = Animation(keyframes)
        return self._animation

    def at(self, time: float) -> Self:
        """The object as it is at a time in seconds, with no keyframes. Gradients reach its parameters."""
        if not (animation := self.animation):
            return self
        posed = copy.copy(self)
        posed.spec = animation.spec_at(self.spec, time)
        posed._parameters = animation.arrays_at(self.arrays(), time)  # type: ignore[assignment]
        return posed

    def extra_repr(self) -> str:
        return f"count={self.count}"

    def aabb(self) -> list[list[float]] | None:
        """The min and max corners of the primitives' positions (the first array); None if there are none."""
        positions = next(self.parameters()).detach()
        return [positions.amin(0).tolist(), positions.amax(0).tolist()] if len(positions) else None

    @classmethod
    def resolve_defaults(cls, specs: Sequence[ObjectSpec], stored: Sequence[Arrays]) -> Sequence[ObjectSpec]:
        """Sets the defaults that depend on all a scene's objects of this type.

        `stored` holds the arrays of each object's file.
        """
        return specs

    @classmethod
    def preprocess(cls, spec: ObjectSpec, values: dict[str, Any]) -> tuple[ObjectSpec, dict[str, Any]]:
        """Converts or rejects the values before they become float32 and a single row is broadcast.

        Their shapes are not checked yet.
        """
        return spec, values

    @classmethod
    def from_arrays(cls, spec: ObjectSpec, arrays: Tensors) -> Self:
        """Builds an object from finite CPU arrays, deriving any that are missing. Raises `ValueError`."""
        return cls(spec, arrays)

    def scale_pixel_sizes(self, factor: float) -> None:
        """Scales any sizes in pixels, to keep the look when the scene's image height grows by `factor`."""

    @classmethod
    @abstractmethod
    def random_arrays(cls, spec: ObjectSpec, rng: np.random.RandomState, count: int) -> Arrays:
        """Generates the arrays for `random:`. Those left out take their defaults."""

    @abstractmethod
    def render(self, settings: RenderSettings) -> Frame:
        """Renders the object alone, with no background."""

    def culled_rows(self, arrays: Tensors) -> Tensors:
        """Masks, by reason, of the rows that this type's op culls, and that no valid value stands for."""
        return {}

    def has_zero_grad(self, key: str) -> bool:
        """Whether an array's gradient is analytically zero, so that any other value is rounding error."""
        return False

    def explain_zero_grad(self, key: str) -> str | None:
        """A hint for the user: which setting may leave an array with no gradient, and what to change."""
        return None
