"""A fit's schedule: when it densifies, and the factor on its learning rates.

Both are functions of the progress, which runs from 0 at the start of a fit to 1 at its end.
"""

from dataclasses import dataclass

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
    hold: float
    stage_end: float
    ramp: float
    """The progress by which a further warm-up, over all the stages, has ended. It may be past 1."""

    def at(self, progress: Float64Array) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
        """The stage and the factor on the learning rates, at each progress."""
        edges = np.array([0, *self.starts, 1.0])
        stages = np.searchsorted(edges[1:-1], progress, side="right")
        fraction, end = progress, np.zeros(len(progress))
        if self.restarts:
            fraction = (progress - edges[stages]) / np.diff(edges)[stages].clip(min=1e-30)
            end[stages < len(self.starts)] = self.stage_end
        rise = np.minimum(fraction / self.warmup, 1) if self.warmup else np.ones(len(progress))
        rise *= np.minimum(progress / self.ramp, 1) if self.ramp else 1
        fall = np.minimum((1 - fraction) / (1 - self.hold), 1) if self.hold < 1 else 1.0
        return stages, (rise * (end + (1 - end) * fall)).astype(np.float32)
