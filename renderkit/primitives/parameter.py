"""How a type declares one of its arrays, and the spaces in which arrays are optimised."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from renderkit.geometry.transforms import Sim3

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
    moved: Callable[[Tensor, Sim3], Tensor] | None = None
    """In space: the array after its object is scaled, turned and shifted. None if that changes nothing."""

    def takes(self, row_shape: tuple[int, ...]) -> bool:
        return any(
            len(axes) == len(row_shape)
            and all(
                size > 0 if isinstance(axis, str) else size == axis
                for axis, size in zip(axes, row_shape, strict=True)
            )
            for axes in self.row_shapes
        )
