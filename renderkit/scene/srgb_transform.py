"""A differentiable conversion of a rendered layer to sRGB."""

import itertools

import numpy as np
import torch
from torch import Tensor

from renderkit.io.images.profiles import SRGB_CURVE, to_linear_srgb
from renderkit.ops import Frame

_CELLS = 64
_MIN_ALPHA = 1e-3


class SrgbTransform:
    """Converts frames from an ICC profile to sRGB by a 3D LUT, in linear light, where it is smooth."""

    def __init__(self, profile: bytes) -> None:
        self.profile = profile
        axis = np.linspace(0, 1, _CELLS + 1, dtype=np.float32)
        lattice = np.stack(np.meshgrid(axis, axis, axis, indexing="ij"), -1)
        self._table = to_linear_srgb(lattice.reshape(-1, 3), profile)
        self._on_device: dict[torch.device, Tensor] = {}

    def __call__(self, frame: Frame) -> Frame:
        alpha = frame.alpha.clamp(min=_MIN_ALPHA)[..., None]
        straight = frame.color / alpha
        linear = self._lookup(straight.expand(*straight.shape[:-1], 3))
        return frame._replace(
            color=alpha * _linear_to_srgb(linear[..., 1:2] if straight.shape[-1] == 1 else linear)
        )

    def _lookup(self, colors: Tensor) -> Tensor:
        """Trilinear lookup, extrapolated outside 0 to 1. `grid_sample` has no deterministic backward."""
        if colors.device not in self._on_device:
            with torch.inference_mode(False):
                self._on_device[colors.device] = torch.tensor(self._table, device=colors.device)
        table, scaled = self._on_device[colors.device], colors * _CELLS
        cell = scaled.detach().nan_to_num().floor().clamp(0, _CELLS - 1)
        weights = [(1 - fraction, fraction) for fraction in (scaled - cell).split(1, -1)]
        red, green, blue = cell.long().unbind(-1)
        side, total = _CELLS + 1, torch.zeros_like(colors)
        first = (red * side + green) * side + blue
        for r, g, b in itertools.product((0, 1), repeat=3):
            corner = table[first + (r * side + g) * side + b]
            total = total + weights[0][r] * weights[1][g] * weights[2][b] * corner
        return total


def _linear_to_srgb(linear: Tensor) -> Tensor:
    """The sRGB transfer function, mirrored for negative values."""
    curve, knee = SRGB_CURVE, SRGB_CURVE.c * SRGB_CURVE.d
    power = (linear.abs().clamp(min=knee) ** (1 / curve.gamma) - curve.b) / curve.a
    return torch.where(linear.abs() < knee, linear / curve.c, power * linear.sign())
