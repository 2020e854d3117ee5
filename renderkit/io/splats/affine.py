"""Applying an affine transform to splats, in NumPy."""

import numpy as np

from renderkit.geometry.quaternions import normalize_quats, quats_to_rotmats
from renderkit.geometry.sh_basis import sh_rotation_matrix
from renderkit.geometry.sim3 import Float64Array, Similarity, rotmats_to_quats
from renderkit.io.splats.blocks import for_each_block
from renderkit.io.splats.data import MIN_SCALE, Splats

# Singular values this near each other are one uniform scale, stored in float32.
_UNIFORM_TOLERANCE = 1e-5
# Inversion through the origin negates the SH bands of odd degree.
_SH_PARITY = np.repeat([-1, 1, -1], [9, 15, 21])


def apply_affine(splats: Splats, matrix: Float64Array) -> None:
    """Transforms the centres and covariances by a finite 4x4 matrix, in place.

    The SH follow its orthogonal polar factor, which is exact unless it stretches or shears.
    """
    linear = matrix[:3, :3]
    u, stretch, vt = np.linalg.svd(linear)
    sign = np.sign(np.linalg.det(u @ vt))
    proper = np.eye(4)
    proper[:3, :3] = sign * u @ vt  # a mirror is a rotation and an inversion, which leaves covariances alone
    rotation, width = Similarity.from_matrix(proper), 3 * splats.harmonics.shape[1]
    sh_matrix = (sh_rotation_matrix(rotation) * (1 if sign > 0 else _SH_PARITY))[:width, :width]

    def transform(block: slice) -> None:
        part = splats.select(block)
        part.means[:] = part.means @ linear.T + matrix[:3, 3]
        part.harmonics[:] = (part.harmonics.reshape(part.count, -1) @ sh_matrix).reshape(part.harmonics.shape)
        if stretch[0] - stretch[2] <= _UNIFORM_TOLERANCE * stretch[0]:
            part.quats[:] = part.quats @ rotation.quat_left_matrix().T
            part.scales[:] *= stretch[1]
        else:
            _refactor_covariances(part, linear)
        np.maximum(part.scales, MIN_SCALE, out=part.scales)

    for_each_block(splats.count, transform)


def _refactor_covariances(splats: Splats, linear: Float64Array) -> None:
    """Sets the rotations and scales to the SVD of the transformed axes."""
    axes = linear @ quats_to_rotmats(normalize_quats(splats.quats)) * splats.scales[:, None]
    finite = np.isfinite(axes).all((1, 2))
    u, scales, _ = np.linalg.svd(axes[finite])
    splats.scales[:] = np.nan
    splats.scales[finite] = scales
    splats.quats[finite] = rotmats_to_quats(u * np.sign(np.linalg.det(u))[:, None, None])
