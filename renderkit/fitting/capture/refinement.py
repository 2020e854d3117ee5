"""Corrections to each training photo's pose and exposure, which are trained with the object.

Each kind has a mean of zero over the photos. So the object neither drifts from the held-out cameras nor
changes its brightness.
"""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from renderkit.fitting.capture.table import Column
from renderkit.primitives.base import Space
from renderkit.primitives.motion import rotation_matrices
from renderkit.primitives.training import Pace

POSES, EXPOSURE = "poses", "exposure"
# A turn of the scene about its origin and a shift; or each channel's log gain, and its offset.
WIDTH = 6

_RATES = {POSES: 2e-4, EXPOSURE: 5e-3}


def columns(kinds: Collection[str], photos: int) -> dict[str, Column]:
    """A row has a gradient once in a pass, which Adam lengthens by the root of the photos' number."""
    return {
        kind: Column(Space(), Pace(_RATES[kind] / photos**0.5, fall=0.05)) for kind in _RATES if kind in kinds
    }


def posed(viewmat: Tensor, corrections: Mapping[str, Tensor], index: int) -> Tensor:
    if POSES not in corrections:
        return viewmat
    turn, shift = _own(corrections[POSES], index).to(viewmat)
    rotation = rotation_matrices(torch.nn.functional.pad(turn / 2, (1, 0), value=1)[None])[0]
    motion = torch.cat([rotation, shift[:, None]], 1)
    return (viewmat[:, :3, None] * motion).sum(1) + torch.nn.functional.pad(viewmat[:, 3:], (3, 0))


def exposure(corrections: Mapping[str, Tensor], index: int) -> tuple[Tensor, Tensor]:
    """Each channel's gain and offset, from the render to the photo."""
    log_gain, offset = _own(corrections[EXPOSURE], index)
    return log_gain.exp(), offset


def _own(rows: Tensor, index: int) -> Tensor:
    return (rows[index] - rows.mean(0)).view(2, 3)
