"""Batches of quaternions in NumPy, for the file readers and writers, which import no torch."""

import numpy as np
from numpy.typing import NDArray

from renderkit.geometry.sim3 import Float64Array


def normalize_quats(quats: NDArray[np.floating]) -> Float64Array:
    """Unit quaternions `(N, 4)` in float64. A zero quaternion becomes the identity."""
    wide = quats.astype(np.float64)
    wide[:, 0] += ~wide.any(1)
    return np.asarray(wide / np.linalg.norm(wide, axis=1, keepdims=True))


def quats_to_rotmats(quats: Float64Array) -> Float64Array:
    """Rotation matrices `(N, 3, 3)` from quaternions `(N, 4)` of any norm. A zero quaternion gives NaN."""
    with np.errstate(all="ignore"):
        quats = quats / np.abs(quats).max(1, keepdims=True)  # so that the norm cannot overflow
        w, x, y, z = quats.T / np.linalg.norm(quats, axis=1)
    rotations = [
        [1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)],
        [2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)],
        [2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)],
    ]
    return np.transpose(rotations, (2, 0, 1))
