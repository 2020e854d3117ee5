"""Corrections to each training photo's pose and exposure, which are trained with the object.

Each kind has a mean of zero over the photos. So the object neither drifts from the held-out cameras nor
changes its brightness.
"""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from renderkit.fitting.capture.table import Column
from renderkit.primitives.base import Space
from renderkit.primitives.motion import product, rotation_matrices
from renderkit.primitives.training import Pace

POSES, EXPOSURE = "poses", "exposure"
# The camera's turn about its centre and its shift, in the scene's axes; or log gains and offsets.
WIDTH = 6

# The first is in pixels.
_POSE_RATE, _EXPOSURE_RATE, _FALL = 0.15, 5e-3, 0.05


def columns(kinds: Collection[str], photos: int, pixel: float) -> dict[str, Column]:
    """A row has a gradient once in a pass, which Adam lengthens by the root of the photos' number."""
    rates = {POSES: _POSE_RATE * pixel, EXPOSURE: _EXPOSURE_RATE}
    return {kind: Column(Space(), Pace(rates[kind] / photos**0.5, _FALL)) for kind in rates if kind in kinds}


def posed(viewmat: Tensor, corrections: Mapping[str, Tensor], index: int) -> Tensor:
    if POSES not in corrections:
        return viewmat
    turn, shift = _own(corrections[POSES], index).to(viewmat)
    rotation = rotation_matrices(torch.nn.functional.pad(turn / 2, (1, 0), value=1)[None])[0]
    axes = viewmat[:, :3]
    centre = shift - product(viewmat[:3, 3], axes[:3])
    turned = product(axes, rotation)
    return torch.cat(
        [turned, torch.nn.functional.pad(-product(centre, turned[:3].T), (0, 1), value=1)[:, None]], 1
    )


def exposure(corrections: Mapping[str, Tensor], index: int) -> tuple[Tensor, Tensor]:
    """Each channel's gain and offset, from the render to the photo."""
    log_gain, offset = _own(corrections[EXPOSURE], index)
    return log_gain.exp(), offset


def _own(rows: Tensor, index: int) -> Tensor:
    return (rows[index] - rows.mean(0)).view(2, 3)
