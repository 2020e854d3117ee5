"""Judges splats by their nearest neighbours, which needs no cameras. No rule depends on the units."""

import torch
from torch import Tensor

from renderkit import ops
from renderkit.geometry.rotations import quat_to_rotmat
from renderkit.ops.gaussians3d import Gaussians

# A splat's spacing is the distance to its neighbour of this rank.
_NEIGHBORS = 16
# Fewer splats than this have no typical spacing to stand out from.
_MIN_COUNT = 100
# A splat is linked to a neighbour within this many of that one's spacings, so a stray one bridges no gap.
_LINK_SPACINGS = 1.5
# A connected component of up to this many splats, and this fraction of them, is a clump. The rest is surface.
_MAX_CLUMP, _MAX_CLUMP_FRACTION = 256, 0.01
# A floater's spacing is this many times the typical one, and this many standard deviations of it and of the
# surface nearby. Or its gap to the surface is this many of the spacings there, and of its own deviations.
_SPARSE_SPACING, _SPARSE_SIGMAS = 4.0, 8.0
_GAP_SPACINGS, _GAP_SIGMAS = 5.5, 3.0
# A needle's largest scale is this many times its second.
_NEEDLE_ASPECT = 8.0
# A needle's or a smear's standard deviation is this many of the surface's spacings. One of its tips, at these
# standard deviations, is this fraction of that length away from the surface's splat of this rank.
_NEEDLE_SPACINGS, _SMEAR_SPACINGS = 4.0, 6.0
_TIP_SIGMAS, _TIP_GAP, _TIP_NEIGHBORS = 2.0, 0.4, 4
# The spacings' highest decile over their lowest: 1 to 4 for an object, and over 15 with surroundings.
_MAX_OBJECT_SPREAD = 8.0
# The cameras of a capture are taken to be around this quantile of the splats' distances from their median.
_CAMERA_QUANTILE = 0.25
# The backdrop lies between the median of those distances and this many times their 99th percentile.
_BACKDROP_MARGIN = 1.5
# A large splat that is fainter than this models glare or a change of exposure. An object has less of those.
_MAX_OBJECT_GLARE, _MAX_GLARE = 0.05, 0.15


def quantile(values: Tensor, fraction: float = 0.5) -> Tensor:
    """A quantile along the last axis. Torch's own has a size limit, and its median is not deterministic."""
    return values.sort().values[..., int(fraction * (values.shape[-1] - 1))].clone()


def is_needle(gaussians: Gaussians) -> Tensor:
    largest, second = gaussians.scales.topk(2).values.unbind(1)
    return largest > _NEEDLE_ASPECT * second


def connected_components(neighbors: Tensor) -> Tensor:
    """Labels each node by its component's lowest, given `(N, K)` undirected edges (Shiloach and Vishkin)."""
    labels, before = torch.arange(len(neighbors), device=neighbors.device), None
    while before is None or not torch.equal(before, labels):
        before = labels.clone()
        for column in neighbors.T:
            ends = labels[column]
            labels.scatter_reduce_(0, labels.maximum(ends), labels.minimum(ends), "amin")
            while not torch.equal(roots := labels[labels], labels):
                labels = roots
    return labels


class Neighborhoods:
    """The spacing about each of some splats, and of the surface nearest to it. Its tensors are `(N,)`."""

    def __init__(self, gaussians: Gaussians) -> None:
        self.gaussians, means = gaussians, gaussians.means
        neighbors, distances = ops.knn(means, None, min(_NEIGHBORS + 1, len(means)))
        self.sigmas, self.spacings = gaussians.scales.amax(1), distances[:, -1].clone()
        self.in_clump = _clumps(neighbors, distances)
        self.gaps = torch.zeros_like(self.spacings)
        """The distances to the surface."""
        if self.in_clump.any():
            surface = (~self.in_clump).nonzero()[:, 0]
            nearest, gaps = ops.knn(means[surface], means[self.in_clump], _NEIGHBORS + 1)
            neighbors[self.in_clump], self.gaps[self.in_clump] = surface[nearest].to(neighbors), gaps[:, 0]
        self.local_spacings = quantile(self.spacings[neighbors])
        self.local_sigmas = quantile(self.sigmas[neighbors])
        self.radii = (means - quantile(means.T)).norm(dim=1)
        """The distances from the splats' median."""
        lowest, highest = (quantile(self.local_spacings, fraction) for fraction in (0.1, 0.9))
        self.has_surroundings = bool(highest >= _MAX_OBJECT_SPREAD * lowest)
        self.may_be_glare = gaussians.opacities < (_MAX_GLARE if self.has_surroundings else _MAX_OBJECT_GLARE)
        is_distant: Tensor = self.radii > quantile(self.radii)
        is_distant &= self.radii < _BACKDROP_MARGIN * quantile(self.radii, 0.99)
        self.in_backdrop = is_distant & self.has_surroundings
        """Far trees, buildings and sky, whose depth is so uncertain that they come in shreds and clumps."""

    def floaters(self) -> Tensor:
        """A mask of the isolated splats. A sky is sparse too, but it is far away and its discs overlap."""
        spacings = self.spacings
        remoteness = (self.radii / quantile(self.radii)).nan_to_num(1, 1).clamp(min=1)
        is_sparse: Tensor = spacings > _SPARSE_SPACING * quantile(spacings / remoteness) * remoteness
        is_sparse &= spacings > _SPARSE_SIGMAS * self.sigmas.maximum(self.local_sigmas)
        is_detached = self.gaps > (_GAP_SPACINGS * self.local_spacings).maximum(_GAP_SIGMAS * self.sigmas)
        return (is_sparse | (is_detached & ~self.in_backdrop)) & (len(spacings) >= _MIN_COUNT)

    def protruding(self) -> Tensor:
        """A mask of the splats that reach far out of the surface, unlike one along an edge or a wall."""
        means, quats, scales, *_ = self.gaussians
        limits = (
            torch.where(is_needle(self.gaussians), _NEEDLE_SPACINGS, _SMEAR_SPACINGS) * self.local_spacings
        )
        mask = (self.sigmas > limits) & (limits > 0)
        mask &= ~(self.may_be_glare | self.in_backdrop) & (len(means) >= _MIN_COUNT)
        rows = mask.nonzero()[:, 0]
        lengths = _TIP_SIGMAS * self.sigmas[rows]
        axes = quat_to_rotmat(quats[rows]).take_along_dim(scales[rows].argmax(1)[:, None, None], 2)[..., 0]
        tips = torch.cat([means[rows] + sign * lengths[:, None] * axes for sign in (-1, 1)])
        gaps = ops.knn(means[~self.in_clump], tips, _TIP_NEIGHBORS)[1][:, -1].view(2, len(rows)).amax(0)
        is_thick = scales[rows].amin(1) > limits[rows]  # so on no surface
        mask[rows] = is_thick | (gaps > _TIP_GAP * lengths)
        return mask

    def importance(self) -> Tensor:
        """An object's opacity x area; with surroundings, opacity² x area over the likely distance².

        A fit spaces its splats in proportion to their distance from the cameras, which surround their median.
        """
        opacities, areas = self.gaussians.opacities, self.gaussians.scales.double().topk(2).values.prod(1)
        if not self.has_surroundings:
            return opacities * areas
        spacings = self.local_spacings.maximum(self.local_sigmas / 100)
        distances: Tensor = self.radii.hypot(quantile(self.radii, _CAMERA_QUANTILE)).double() * spacings
        return opacities.square() * areas / distances.clamp(min=torch.finfo(areas.dtype).tiny)


def _clumps(neighbors: Tensor, distances: Tensor) -> Tensor:
    """A mask of the splats in small components of the kNN graph. It is empty if those are most splats."""
    count = len(neighbors)
    is_linked = distances <= _LINK_SPACINGS * distances[:, -1][neighbors]
    rows = torch.arange(count, dtype=neighbors.dtype, device=neighbors.device)
    labels = connected_components(neighbors.where(is_linked, rows[:, None]))
    mask = labels.bincount()[labels] <= max(_NEIGHBORS, min(_MAX_CLUMP, _MAX_CLUMP_FRACTION * count))
    return mask & (2 * mask.sum() < count)
