"""How a type in space is trained on a capture: its start values, its rates, and how it grows.

Lengths are those of the capture's site, in which the subject is about one unit from the cameras.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from renderkit import ops
from renderkit.geometry.sim3 import Similarity
from renderkit.primitives import model_class
from renderkit.primitives.base import RenderSettings, Tensors
from renderkit.primitives.base3d import Instance, Primitive3D
from renderkit.primitives.fields import ObjectSpec

NEAR = 0.02
# An item that is fainter than this is moved to where it is of use. Past the other, a logit's steps would be
# lost in rounding.
FAINTEST, MOST_OPAQUE = 0.005, 0.9999

_NEIGHBOURS = 3
_LEAST_SPACING, _MOST_SPACING = 1e-4, 1.0


@dataclass(frozen=True)
class Pace:
    """How Adam moves one array, before the activation of its `ParamSpec`."""

    rate: float | tuple[float, ...]
    """One, or one for each of four channels."""
    fall: float = 1.0
    """The share of the rate that is left at the end. It falls exponentially."""
    limits: tuple[float, float] = (-math.inf, math.inf)
    penalty: float = 0.0
    """The weight of the array's mean in the loss."""


@dataclass(frozen=True)
class Seeds:
    """Points on the capture's surfaces."""

    positions: Tensor
    colors: Tensor

    def spacings(self) -> Tensor:
        """The root mean square of each one's distances to its nearest."""
        distances = ops.knn(self.positions, None, _NEIGHBOURS + 1)[1][:, 1:]
        return distances.square().mean(1).sqrt().clamp(_LEAST_SPACING, _MOST_SPACING)


@dataclass(frozen=True)
class Budget:
    count: int
    """The items that it ends with, and never passes."""
    pixel: float
    """What a pixel spans at the subject."""
    degree: int
    """Of the harmonics, for a type that has them."""
    cameras: Tensor
    """`(V, 3)`: where the photos were taken."""
    has_alpha: bool = False


@dataclass(frozen=True)
class Rows:
    """A change of items: the old rows that stay, in their new order, and then new ones."""

    kept: Tensor
    added: Tensors


class BaseTraining(ABC):
    OWN_KEYS: ClassVar[tuple[str, ...]] = ("up", "transform")
    """The keys of the block, besides its arrays, that training chooses."""
    PACES: ClassVar[Mapping[str, Pace]]
    """An array that is left out stays as it is."""
    COUNT_SHARE: ClassVar[float] = 1.0
    STEPS_SHARE: ClassVar[float] = 1.0
    """Of the count and the steps that suit a capture."""
    FIRST_SHARE: ClassVar[float]
    """Of the count, the least that it starts with. With 1 it never grows."""
    FAR: ClassVar[float | None] = None
    """The camera's."""
    HAS_HARMONICS: ClassVar[bool] = False
    FUSED: ClassVar[bool] = False
    """Whether it has `differentiate`."""

    model: Primitive3D

    def __init__(self, spec: ObjectSpec, budget: Budget) -> None:
        self.budget = budget
        self.spec = spec.with_defaults(self.settings())

    def settings(self) -> dict[str, Any]:
        """The keys of the block that it sets otherwise than their defaults, unless the user has."""
        return {}

    def start(self, seeds: Seeds, generator: torch.Generator) -> Primitive3D:
        arrays = self.first(seeds, generator)
        model = model_class(self.spec.type)(self.spec, arrays)
        assert isinstance(model, Primitive3D)
        return model

    @abstractmethod
    def first(self, seeds: Seeds, generator: torch.Generator) -> Tensors:
        """An item for each seed. It may complete `spec` with what follows from them."""

    def grow(self, count: int, strains: Tensor, generator: torch.Generator) -> Rows:
        """The change to that count. `strains` is the usual size of the gradient of each item's place."""
        raise NotImplementedError

    def attach(self, model: Primitive3D, gradients: Tensors, skip: Tensor, position: float) -> None:
        """Begins a stage, with new arrays. A step changes nothing while the float `skip` is not zero."""
        self.model = model

    def detach(self) -> None:
        """Ends the fit. The model outlives it, and is not to keep the buffer with Adam's moments alive."""
        self.model.set_arrays({key: array.detach().clone() for key, array in self.model.arrays().items()})

    def draw(self, camera: ops.Camera) -> ops.Frame:
        view = RenderSettings(
            camera.width, camera.height, camera, NEAR, self.FAR or math.inf, self.FAR or 0.0
        )
        return self.model.render_instances([Instance(self.drawn_arrays(), self.model.spec)], view)

    def drawn_arrays(self) -> Tensors:
        return self.model.arrays()

    def differentiate(self, photo: Any, camera: ops.Camera, descent: Any) -> None:
        """Writes the gradients of a native photo's loss, or sets `skip` if it lacks the room.

        Given Adam's step, it may take the last array's part of that, and not write its gradient.
        """
        raise NotImplementedError

    def make_room(self) -> None:  # noqa: B027
        """Follows each run of steps, after which those that were skipped are taken again."""

    def settle(self, place: Any, seed: int, pace: float) -> None:  # noqa: B027
        """Follows Adam's step, in which the places' rate was `pace` times their own."""

    def export(self, path: Path, to_capture: Similarity) -> None:  # noqa: B027
        """Writes a splat file in the capture's coordinates, if the type has one."""


def draw_donors(weights: Tensor, alive: Tensor, count: int, generator: torch.Generator) -> tuple[Tensor, ...]:
    """Picks living items, in proportion to their weights, to be copied until there are `count`.

    Returns the rows that stay as they are; the rows to split, each as often as it has heirs; and for each of
    those, that number. Masses are integers, so that every rank picks the same.
    """
    alive = alive | ~alive.any()
    weights = weights.nan_to_num(0, 0, 0)
    masses = ((weights / weights.max().clamp(min=1e-30) * 2**24).long() + 1) * alive
    running, wanted = masses.cumsum(0), count - int(alive.sum())
    draws = torch.rand(wanted, generator=generator, device=weights.device, dtype=torch.float64)
    picks = torch.searchsorted(running, (draws * running[-1]).long(), right=True)
    copies = torch.zeros_like(masses).index_add_(0, picks, torch.ones_like(picks))
    heirs = copies + (copies > 0)
    split = torch.repeat_interleave(heirs)
    return (alive & (copies == 0)).nonzero()[:, 0], split, heirs[split]
