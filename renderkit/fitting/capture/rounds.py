"""The schedule of a capture's fit, scaled to its length."""

import functools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from renderkit.fitting.capture.table import LAST_GAIN
from renderkit.primitives.stepper import Gains, Positions

# Positions in the fit: of the first growth, of that which reaches the count, and of the last.
_FIRST_GROWTH, _FULL, _LAST_GROWTH = 0.02, 0.45, 0.7
_MOST_GROWTHS, _LEAST_VIEWS_PER_GROWTH = 60, 30
_USUAL_VIEWS, _HASTE_POWER, _HASTE = 6000, 0.5, (0.5, 4.0)


@dataclass(frozen=True)
class Rounds:
    """Items are added and moved between stages."""

    views: int
    """That the fit sees in all."""
    grows: bool

    @property
    def growths(self) -> int:
        return min(self.views // _LEAST_VIEWS_PER_GROWTH + 1, _MOST_GROWTHS) if self.grows else 0

    @property
    def haste(self) -> float:
        """A shorter fit takes bolder steps."""
        return min(max(math.pow(_USUAL_VIEWS / self.views, _HASTE_POWER), _HASTE[0]), _HASTE[1])

    @functools.cached_property
    def starts(self) -> Positions:
        """Of each stage."""
        return np.append(0, np.linspace(_FIRST_GROWTH, _LAST_GROWTH, self.growths, endpoint=False))

    def at(self, positions: Positions) -> tuple[NDArray[np.intp], Gains]:
        stages = np.searchsorted(self.starts[1:], positions, side="right")
        return stages, (LAST_GAIN**positions).astype(np.float32)

    def count_at(self, stage: int, first: int, last: int) -> int:
        """It grows by the same factor each time."""
        full = max(int(np.searchsorted(self.starts, _FULL)) - 1, 1)
        return round(math.pow(last / first, min(stage / full, 1)) * first)
