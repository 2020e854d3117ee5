"""Corrections to a photo's pose and exposure, which are trained with the object."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from renderkit.fitting.capture.table import Column
from renderkit.geometry.rotations import quat_to_rotmat, rotvec_to_quat
from renderkit.geometry.tensor_math import matmul_exact
from renderkit.ops import Frame
from renderkit.primitives.parameter import Activation
from renderkit.primitives.training import Pace

SHAPE = 2, 3

# The first is in pixels.
_POSE_RATE, _EXPOSURE_RATE, _FALL = 0.15, 5e-3, 0.05


def columns(kinds: Collection[str], photos: int, pixel: float) -> dict[str, Column]:
    """A row has a gradient once in a pass, which Adam lengthens by the root of the photos' number."""
    rates = {"poses": _POSE_RATE * pixel, "exposure": _EXPOSURE_RATE}
    return {
        kind: Column(Activation(), Pace(rates[kind] / photos**0.5, _FALL)) for kind in rates if kind in kinds
    }


class Correction(NamedTuple):
    poses: Tensor | None = None
    """The camera's turn about its centre, and its shift, in the scene's axes."""
    exposure: Tensor | None = None
    """Each channel's log gain, and its offset, from the render to the photo."""

    @classmethod
    def among(cls, rows: Mapping[str, Tensor], index: int) -> "Correction":
        """Their mean over the photos is zero, so the object neither drifts nor changes its brightness."""
        return cls(**{kind: values[index] - values.mean(0) for kind, values in rows.items()})

    def posed(self, viewmat: Tensor) -> Tensor:
        if self.poses is None:
            return viewmat
        turn, shift = self.poses.to(viewmat)
        axes = matmul_exact(viewmat[:, :3], quat_to_rotmat(rotvec_to_quat(turn)[None])[0])
        centre = shift - matmul_exact(viewmat[:3, 3], viewmat[:3, :3])
        return torch.cat(
            [axes, functional.pad(-matmul_exact(centre, axes[:3].T), (0, 1), value=1)[:, None]], 1
        )

    def exposed(self, frame: Frame, background: Tensor | None) -> Tensor:
        """The picture that the photo should be. None stands for black."""
        color, alpha = frame.color, frame.alpha[..., None]
        if self.exposure is not None:
            color = color * self.exposure[0].exp() + alpha * self.exposure[1]
        return color if background is None else color + (1 - alpha) * background
