"""Rate control: how many of a fit's Gaussians, at which quantisation step, make a file of the asked size."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from renderkit.geometry.sim3 import Float64Array
from renderkit.io.images.buffer import Floats

# Twice the amplitude takes a bit more in itself, and in each of the five parameters of shape and position.
_BITS_PER_OCTAVE = 6
TYPICAL_BITS = 24
"""About what a Gaussian takes in a photo's file."""
# A search for the size ends within this fraction of the budget.
_SLACK = 0.002


@dataclass(frozen=True)
class RateModel:
    """Predicts the bits of Gaussians from their amplitudes, which its methods take in falling order."""

    step: float
    base_bits: float = 11.0
    """The bits of a Gaussian with an amplitude of one step."""

    def bits(self, amplitudes: Floats) -> Float64Array:
        """The bits of each prefix of the Gaussians."""
        octaves = np.log2(np.maximum(amplitudes.astype(np.float64) / self.step, 1))
        return np.cumsum(self.base_bits + _BITS_PER_OCTAVE * octaves)

    def affordable(self, amplitudes: Floats, budget: float) -> int:
        """How many of them fit in the budget and do not round to zero."""
        return int(np.searchsorted(self.bits(amplitudes[amplitudes > self.step / 2]), budget, "right"))

    def calibrated(self, amplitudes: Floats, bits: float) -> "RateModel":
        """The model under which these Gaussians take the bits that were measured."""
        error = (bits - self.bits(amplitudes)[-1]) / len(amplitudes)
        return replace(self, base_bits=max(self.base_bits + float(error), 1))

    def refined_to_fill(self, amplitudes: Floats, budget: float, min_step: float) -> "RateModel":
        """A model whose step is finer, if that is what it takes for the Gaussians to use up the budget."""
        model = self
        while model.step > min_step and len(amplitudes):
            kept = amplitudes[amplitudes > model.step / 2]
            missing = budget - (model.bits(kept)[-1] if len(kept) else 0)
            if missing <= _SLACK * budget:
                break
            octaves = min(missing / (_BITS_PER_OCTAVE * max(len(kept), 1)), 0.125)
            model = replace(model, step=max(model.step * 2 ** -float(octaves), min_step))
        return model


def longest_prefix(encode: Callable[[int], bytes], guess: int, most: int, budget: int) -> bytes:
    """The file of as many Gaussians as fit in `budget` bytes. `encode(0)` must fit.

    Each try aims by the bytes of a weak Gaussian, within the bracket that the earlier ones leave.
    """
    low, high, best, count = 0, most + 1, encode(0), min(guess, most)
    for attempt in range(1, 64):
        if len(data := encode(count)) <= budget:
            low, best = count, data
        else:
            high = count
        if high - low <= 1 or len(best) >= budget * (1 - _SLACK):
            break
        aim = count + math.floor((budget * (1 - _SLACK / 2) - len(data)) * 8 / (0.75 * TYPICAL_BITS))
        count = min(max(aim, low + 1), high - 1) if attempt < 4 else (low + high) // 2
    return best
