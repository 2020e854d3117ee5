"""`convert --clean`: finds invisible splats, floaters, needles and smears.

Size alone does not tell a smear: walls, floors and the sky are made of large splats, and would get holes.
So with cameras, a large splat goes only if it hides finer ones from beside the cameras' path, and if the
photos' own views barely need it.
"""

from bisect import bisect_left
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from renderkit import ops
from renderkit.geometry.camera_math import camera_axes, camera_position, look_along, normalize
from renderkit.ops.gaussians3d import Gaussians
from renderkit.reconstruct.contribution import Contribution, Views, with_mask
from renderkit.reconstruct.neighborhoods import Neighborhoods
from renderkit.reconstruct.run_cameras import RunCamera

# The lowest opacity that is rendered, and the least sum of blend weights over all the views that counts.
MIN_OPACITY, MIN_PIXELS = 1 / 255, 0.01
# A needle's largest scale is this many times its second.
_NEEDLE_ASPECT = 8.0

# A floater of one camera is seen by this many views, or by this fraction of the usual number. It is within
# this fraction of the distance from that camera to the other splats: to the one of this rank.
_FEW_VIEWS, _FEW_VIEWS_FRACTION = 2.5, 0.15
_CLEARANCE_FRACTION, _CLEARANCE_RANK = 0.7, 32
# A splat hides a surface if more than this fraction of its weight over that is in front.
_MIN_HIDING = 0.5

# A splat is large from this quantile of the angles that they span from their nearest camera.
_LARGE_QUANTILE = 0.9
# Novel views are this far behind a photo's camera, and then this far aside, in the fit's units.
_NOVEL_VIEWS, _NOVEL_BACK, _NOVEL_ASIDE = 64, 0.4, 0.6
_NOVEL_SIZE, _NOVEL_FOCAL = (256, 192), 140.0
# Removing a smear changes the novel views by this many times the squared error that it causes the photos'.
_MIN_ERROR_RATIO = 3.0
# Removing them all may change a sample of the photos' views by this much: 0.04 dB of a fit of 33 dB.
_MIN_PSNR, _CHECKED_VIEWS, _CHECKED_STEPS = 53.0, 32, 15


def find_by_neighbors(gaussians: Gaussians) -> dict[str, Tensor]:
    """Masks of the splats to drop, by reason, for splats with no cameras."""
    neighborhoods = Neighborhoods(gaussians)
    invisible = gaussians.opacities < MIN_OPACITY
    return _by_reason(gaussians, invisible, neighborhoods.floaters(), neighborhoods.protruding())


def find_by_views(gaussians: Gaussians, views: Views, seen: Contribution) -> dict[str, Tensor]:
    """The same for splats that were fitted to these views, to which they contribute what is `seen`."""
    neighborhoods, invisible = Neighborhoods(gaussians), seen.pixels < MIN_PIXELS
    floaters = neighborhoods.floaters() | _camera_floaters(gaussians, views, seen, ~invisible)
    rest = ~(invisible | floaters)
    gaussians = with_mask(gaussians, rest)

    distances = ops.knn(views.centers(rest.device), gaussians.means, 1)[1][:, 0]
    angles = neighborhoods.sigmas / distances
    is_large = angles > angles[~invisible].kthvalue(int(_LARGE_QUANTILE * (~invisible).sum()) + 1).values
    novel = replace(views, cameras=_novel_cameras(views)).occlusion(gaussians, ~is_large)
    hides = rest & is_large & (novel.fraction > _MIN_HIDING)
    protruding = neighborhoods.protruding() & (hides | _is_needle(gaussians))

    ratios = novel.error / seen.error.clamp(min=torch.finfo(seen.error.dtype).tiny)
    rows = (hides & ~protruding & (ratios > _MIN_ERROR_RATIO)).nonzero()[:, 0]
    rows = rows[ratios[rows].argsort(descending=True, stable=True)]
    protruding[_harmless_prefix(with_mask(gaussians, ~protruding), rows, views)] = True
    return _by_reason(gaussians, invisible, floaters, protruding)


def _is_needle(gaussians: Gaussians) -> Tensor:
    largest, second = gaussians.scales.topk(2).values.unbind(1)
    return largest > _NEEDLE_ASPECT * second


def _by_reason(gaussians: Gaussians, invisible: Tensor, floaters: Tensor, large: Tensor) -> dict[str, Tensor]:
    needles = large & _is_needle(gaussians)
    return {"invisible": invisible, "floaters": floaters, "needles": needles, "smears": large & ~needles}


def _camera_floaters(gaussians: Gaussians, views: Views, seen: Contribution, visible: Tensor) -> Tensor:
    """A mask of the splats that few views see, in the empty space about a camera, in front of a surface."""
    is_rare = seen.views < (_FEW_VIEWS_FRACTION * seen.views[visible].median()).clamp(min=_FEW_VIEWS)
    centers, common = views.centers(visible.device), gaussians.means[visible & ~is_rare]
    if len(common) < _CLEARANCE_RANK:
        return torch.zeros_like(visible)
    clearances = ops.knn(common, centers, _CLEARANCE_RANK)[1][:, -1]
    distances = (gaussians.means - centers[seen.best_view]).norm(dim=1)
    mask = visible & is_rare & (distances < _CLEARANCE_FRACTION * clearances[seen.best_view])
    if cameras := [views.cameras[index] for index in seen.best_view[mask].unique().tolist()]:
        mask &= replace(views, cameras=cameras).occlusion(gaussians, ~mask).fraction > _MIN_HIDING
    return mask


def _evenly_spaced(views: Views, count: int) -> list[RunCamera]:
    return [views.cameras[index * len(views.cameras) // count] for index in range(count)]


def _novel_cameras(views: Views) -> list[RunCamera]:
    """Wide views of what the photos face, from where a person who looks around might be."""
    (width, height), rng, cameras = _NOVEL_SIZE, np.random.RandomState(0), []
    intrinsics = np.array([[_NOVEL_FOCAL, 0, width / 2], [0, _NOVEL_FOCAL, height / 2], [0, 0, 1]])
    for photo in _evenly_spaced(views, _NOVEL_VIEWS):
        position, (_, down, forward) = camera_position(photo.viewmat), camera_axes(photo.viewmat)
        offset = _NOVEL_ASIDE * normalize(rng.normal(size=3)) - _NOVEL_BACK * forward
        viewmat = look_along(position + photo.unit * offset, normalize(forward - offset), -down)
        cameras.append(photo._replace(model="pinhole", size=_NOVEL_SIZE, K=intrinsics, viewmat=viewmat))
    return cameras


def _harmless_prefix(gaussians: Gaussians, rows: Tensor, views: Views) -> Tensor:
    """The first of `rows`, as many as can be removed together, by bisection.

    That is rendered, as splats of one colour stand in for each other: each is harmless alone, and not all.
    """
    if not len(rows):
        return rows
    views = replace(views, cameras=_evenly_spaced(views, min(_CHECKED_VIEWS, len(views.cameras))))
    originals = list(views.images(gaussians))

    def is_harmful(count: int) -> bool:
        pruned = gaussians._replace(opacities=gaussians.opacities.index_fill(0, rows[:count], 0))
        errors = [(new - old).square().mean() for new, old in zip(views.images(pruned), originals, strict=True)]
        return torch.stack(errors).mean().item() > 10 ** (-_MIN_PSNR / 10)

    counts = sorted({round(len(rows) * (step / _CHECKED_STEPS) ** 2) for step in range(_CHECKED_STEPS + 1)})
    return rows[: counts[bisect_left(counts, True, 1, key=is_harmful) - 1]]
