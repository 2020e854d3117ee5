"""Parameter declarations (`ParamSpec`), and the activations through which parameters are optimised."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from renderkit.geometry.transforms import Sim3


class Activation:
    """The map from the space that an optimiser steps in to the plain values that users and files see.

    It bounds those values. This base class is the identity.
    """

    def validate(self, value: NDArray[np.float32]) -> None:
        """Raises `ValueError` for a value outside the activation's range. NaN passes."""


@dataclass(frozen=True)
class ExpActivation(Activation):
    """The exponential, for positive values such as scales and radii."""

    allow_zero: bool = False

    def validate(self, value: NDArray[np.float32]) -> None:
        if self.allow_zero:
            _raise_if_any(value < 0, "0 or more")
        else:
            _raise_if_any(value <= 0, "greater than 0")


class SigmoidActivation(Activation):
    """The sigmoid, for values from 0 to 1 such as opacities."""

    def validate(self, value: NDArray[np.float32]) -> None:
        _raise_if_any((value < 0) | (value > 1), "from 0 to 1")


class NormalizeActivation(Activation):
    """L2 normalisation of each row, for quaternions and normals. A row of zeros stays as it is."""


def _raise_if_any(invalid: NDArray[np.bool_], expected: str) -> None:
    if invalid.any():
        raise ValueError(f"must be {expected}, but row {np.argwhere(invalid)[0, 0]} is not")


@dataclass(frozen=True)
class ParamSpec:
    """The declaration of one array of a type, which has a row for each primitive."""

    row_shapes: tuple[tuple[int | str, ...], ...]
    """The shapes that a row may have. A named axis has any length but 0."""
    activation: Activation = Activation()  # noqa: RUF009
    transform: Callable[[Tensor, Sim3], Tensor] | None = None
    """Applies a 3D object's Sim(3) transform to the array. None if the array is invariant."""

    def accepts_shape(self, row_shape: tuple[int, ...]) -> bool:
        return any(
            len(axes) == len(row_shape)
            and all(
                size > 0 if isinstance(axis, str) else size == axis
                for axis, size in zip(axes, row_shape, strict=True)
            )
            for axes in self.row_shapes
        )
