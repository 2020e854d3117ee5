"""An image's colour transform: a flat colour, and the Karhunen-Loève basis of what varies on top of it."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from renderkit.io.g2d import BASIS_ONE, G2dHeader
from renderkit.train.target_image import TargetImage

_SAMPLES = 2**15
# Pixels this far apart differ by about what one Gaussian adds.
_DISTANCE = 2


def color_transform(target: TargetImage) -> tuple[NDArray[np.int8], NDArray[np.float16]]:
    """A header's `basis` and `offset`. The offset is the median, so a plain background costs nothing."""
    (width, height), rng = target.size, np.random.default_rng(0)
    x, y = rng.integers(0, [[width], [height]], (2, _SAMPLES))
    near_x, near_y = np.minimum(x + _DISTANCE, width - 1), np.minimum(y + _DISTANCE, height - 1)
    indices = torch.from_numpy(np.stack([y * width + x, y * width + near_x, near_y * width + x]))
    indices = indices.to(target.pixels.device)
    samples = target.normalized.flatten(1)[:, indices].cpu().double().numpy()
    if target.mask is not None and (kept := target.mask.flatten()[indices].all(0).cpu().numpy()).any():
        samples = samples[:, :, kept]
    differences = (samples[:, 1:] - samples[:, :1]).reshape(len(samples), -1)
    basis = np.linalg.eigh(np.einsum("in,jn->ij", differences, differences)).eigenvectors.T[::-1]
    basis = basis * np.where(basis.sum(1, keepdims=True) < 0, -BASIS_ONE, BASIS_ONE)
    return basis.round().astype(np.int8), np.median(samples[:, 0], 1).astype(np.float16)


def to_coded(pixels: Tensor, header: G2dHeader) -> Tensor:
    """Takes a `(C, H, W)` image, over its peak, to the channels that the Gaussians are coded in."""
    offset = pixels.new_tensor(header.offset.tolist())[:, None, None]
    return _mix(pixels - offset, np.linalg.inv(header.basis / BASIS_ONE))


def from_coded(difference: Tensor, header: G2dHeader) -> Tensor:
    """The inverse of `to_coded`, for a difference between two images."""
    return _mix(difference, header.basis / BASIS_ONE)


def _mix(planes: Tensor, matrix: NDArray[np.floating]) -> Tensor:
    """A matrix product over the channels, whose bits depend on neither the threads nor TF32."""
    rows = planes.new_tensor(matrix)[:, :, None, None]
    mixed = planes[0] * rows[0]
    for plane, row in zip(planes[1:], rows[1:], strict=True):
        mixed += plane * row
    return mixed
