"""A fit's schedule: when it densifies, and the factor on its learning rates.

Both are functions of the progress, which runs from 0 at the start of a fit to 1 at its end.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from renderkit.geometry.sim3 import Float64Array


@dataclass(frozen=True)
class Schedule:
    """Stages with a densification between each two, and a linear warm-up and decay of the learning rates.

    Each `ParamGroup` may decay exponentially on top of that.
    """

    starts: tuple[float, ...]
    """The progress at each densification."""
    lr_scale: float
    """A constant factor on the learning rates, but for those of logits."""
    restarts: bool
    """Whether each stage has its own warm-up and decay, and starts Adam from rest."""
    warmup: float
    """The fraction of the fit, or with `restarts` of a stage, in which the factor rises from 0."""
    hold: float
    """The fraction after which it falls."""
    stage_end: float
    """What it falls to in a stage that a restart follows. Otherwise it falls to 0."""
    ramp: float
    """The progress by which a further warm-up, over all the stages, has ended. It may be past 1."""

    @cached_property
    def _edges(self) -> Float64Array:
        return np.array([0, *self.starts, 1.0])

    def at(self, progress: Float64Array) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
        """The stage and the factor on the learning rates, at each progress."""
        edges = self._edges
        stages = edges[1:-1].searchsorted(progress, "right")
        fraction, factors = progress, np.ones(len(progress))
        if self.restarts:
            fraction = (progress - edges[stages]) / np.diff(edges)[stages].clip(min=1e-30)
        if self.warmup:
            factors *= np.minimum(fraction / self.warmup, 1)
        if self.ramp:
            factors *= np.minimum(progress / self.ramp, 1)
        if self.hold < 1:
            end = self.stage_end * self.restarts * (stages < len(self.starts))
            factors *= end + (1 - end) * np.minimum((1 - fraction) / (1 - self.hold), 1)
        return stages, factors.astype(np.float32)
