"""Parameter declarations (`ParamSpec`), and the activations through which parameters are optimised."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from renderkit.geometry.transforms import Sim3

# Values are clamped this far from 0 and 1 before a logit, as real opacities round to 1.
_LOGIT_MARGIN = 1e-6
# Stands for 0 under a logarithm.
_TINY = 1e-30


class Space:
    """The map from the optimiser's raw values to the plain values that users and files see.

    This base class is the identity.
    """

    def check(self, plain: NDArray[np.float32]) -> None:
        """Raises `ValueError` for a value outside the activation's range. NaN passes."""

    def raw(self, plain: Tensor) -> Tensor:
        return plain

    def plain(self, raw: Tensor) -> Tensor:
        return raw

    def raw_gradient(self, gradient: Tensor, plain: Tensor) -> Tensor:
        """Converts a gradient with respect to the plain `value` into one with respect to the raw value."""
        return gradient


@dataclass(frozen=True)
class LogSpace(Space):
    """The exponential, for positive values such as scales and radii."""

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
    """The sigmoid, for values from 0 to 1 such as opacities."""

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
    """L2 normalisation of each row, for quaternions and normals. A row of zeros stays as it is."""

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
    """The declaration of one array of a type, which has a row for each primitive."""

    row_shapes: tuple[tuple[int | str, ...], ...]
    """The shapes that a row may have. A named axis has any length but 0."""
    rate: float
    """Adam's learning rate, in raw units."""
    space: Space = Space()  # noqa: RUF009
    moved: Callable[[Tensor, Sim3], Tensor] | None = None
    """Applies a 3D object's Sim(3) transform to the array. None if the array is invariant."""

    def takes(self, row_shape: tuple[int, ...]) -> bool:
        return any(
            len(axes) == len(row_shape)
            and all(
                size > 0 if isinstance(axis, str) else size == axis
                for axis, size in zip(axes, row_shape, strict=True)
            )
            for axes in self.row_shapes
        )
