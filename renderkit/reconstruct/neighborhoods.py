"""Judges splats by their nearest neighbours, which needs no cameras. No rule depends on the units."""

import torch
from torch import Tensor

from renderkit import ops
from renderkit.geometry.rotations import quat_to_rotmat
from renderkit.ops.gaussians3d import Gaussians

# A splat's spacing is the distance to its neighbour of this rank. So a smaller clump is isolated as a whole.
_NEIGHBORS = 16
# It is compared with the spacings of this many of those, the farthest, which lie outside such a clump.
_OUTER_NEIGHBORS = 7
# Fewer splats than this have no typical spacing to stand out from.
_MIN_COUNT = 100
# A floater's spacing is this many times the typical one, and this many standard deviations of it and of its
# neighbours. Or it is this many times its neighbours' spacing, and it touches none of them.
_SPARSE_SPACING, _SPARSE_SIGMAS = 4.0, 8.0
_OUTLIER_SPACING, _OUTLIER_SIGMAS = 6.0, 3.0
# A needle or a smear has a standard deviation of this many of its neighbours' spacings. Both its tips, at
# these standard deviations, are this fraction of that length away from their neighbour of this rank.
_LONG_SPACINGS, _TIP_SIGMAS, _TIP_GAP, _TIP_NEIGHBORS = 6.0, 2.0, 0.4, 4
# The cameras of a capture are taken to be around this quantile of the splats' distances from their median.
_CAMERA_QUANTILE = 0.25

MIN_ARTIFACT_OPACITY = 12 / 255
"""Fainter large splats are how a fit models glare and changes of exposure, and they barely show as shapes."""


def quantile(values: Tensor, fraction: float = 0.5) -> Tensor:
    """A quantile along the last axis. Torch's own has a size limit, and its median is not deterministic."""
    return values.sort().values[..., int(fraction * (values.shape[-1] - 1))].clone()


class Neighborhoods:
    """The spacing about each of some splats. Every tensor is `(N,)`."""

    def __init__(self, gaussians: Gaussians) -> None:
        self.gaussians, means = gaussians, gaussians.means
        neighbors, distances = ops.knn(means, None, min(_NEIGHBORS + 1, len(means)))
        self.sigmas = gaussians.scales.amax(1)
        self.spacings = distances[:, -1].clone()
        self.local_spacings = quantile(self.spacings[neighbors[:, -_OUTER_NEIGHBORS:]])
        self.local_sigmas = quantile(self.sigmas[neighbors])
        self.radii = (means - quantile(means.T)).norm(dim=1)
        """The distances from the splats' median."""

    def floaters(self) -> Tensor:
        """A mask of the isolated splats. A sky is sparse too, but it is far away and its discs overlap."""
        spacings = self.spacings
        remoteness = (self.radii / quantile(self.radii)).nan_to_num(1, 1).clamp(min=1)
        is_sparse: Tensor = spacings > _SPARSE_SPACING * quantile(spacings / remoteness) * remoteness
        is_sparse &= spacings > _SPARSE_SIGMAS * self.sigmas.maximum(self.local_sigmas)
        is_outlier = spacings > (_OUTLIER_SPACING * self.local_spacings).maximum(
            _OUTLIER_SIGMAS * self.sigmas
        )
        return (is_sparse | is_outlier) & (len(spacings) >= _MIN_COUNT)

    def protruding(self) -> Tensor:
        """A mask of the splats that reach far out of their neighbours, unlike one along an edge or a wall."""
        means, quats, scales, opacities, *_ = self.gaussians
        mask = (self.sigmas > _LONG_SPACINGS * self.local_spacings) & (self.local_spacings > 0)
        mask &= (opacities >= MIN_ARTIFACT_OPACITY) & (len(means) >= _MIN_COUNT)
        rows = mask.nonzero()[:, 0]
        lengths = _TIP_SIGMAS * self.sigmas[rows]
        axes = quat_to_rotmat(quats[rows]).take_along_dim(scales[rows].argmax(1)[:, None, None], 2)[..., 0]
        tips = torch.cat([means[rows] + sign * lengths[:, None] * axes for sign in (-1, 1)])
        gaps = ops.knn(means, tips, _TIP_NEIGHBORS)[1][:, -1].view(2, len(rows)).amin(0)
        is_thick = scales[rows].amin(1) > _LONG_SPACINGS * self.local_spacings[rows]  # so on no surface
        mask[rows] = is_thick | (gaps > _TIP_GAP * lengths)
        return mask

    def importance(self) -> Tensor:
        """Opacity² x area over the square of a guess at the distance from the cameras.

        A fit spaces its splats in proportion to that distance, and the cameras surround the splats' median.
        """
        areas = self.gaussians.scales.double().topk(2).values.prod(1)
        inner = quantile(self.radii, _CAMERA_QUANTILE)
        spacings = self.local_spacings.maximum(self.local_sigmas / 100)
        distances: Tensor = self.radii.hypot(inner).double() * spacings
        return self.gaussians.opacities.square() * areas / distances.clamp(min=torch.finfo(areas.dtype).tiny)
