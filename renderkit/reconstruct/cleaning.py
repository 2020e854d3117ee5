"""`convert --clean`: finds invisible splats, floaters, needles and smears.

Size alone does not tell a smear: walls, floors and the sky are made of large splats, and would get holes.
So with cameras, a large splat goes only if it hides finer ones from beside the cameras' path, and if the
views on that path barely need it.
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
from renderkit.reconstruct.neighborhoods import Neighborhoods, is_needle, quantile
from renderkit.reconstruct.run_cameras import RunCamera

# The lowest opacity that is rendered, and the least sum of blend weights over all the views that counts.
MIN_OPACITY, MIN_PIXELS = 1 / 255, 0.01

# A floater of one camera is seen by this many views, or by this fraction of the usual number. It is within
# this fraction of the distance from that camera to the other splats: to the one of this rank.
_FEW_VIEWS, _FEW_VIEWS_FRACTION = 2.5, 0.15
_CLEARANCE_FRACTION, _CLEARANCE_RANK = 0.7, 32
# What else is that near the camera, and within this many of its standard deviations, is part of it.
_TOUCHING_SIGMAS = 4.0
# A splat hides a surface if more than this fraction of its weight over that is in front.
_MIN_HIDING = 0.5

# A splat is large from this quantile of the angles that they span from their nearest camera.
_LARGE_QUANTILE = 0.9
# Novel views are this far behind a photo's camera, and then this far aside, in the fit's units. Those that
# are near the path stand for the next photo, and those that are off it for a person who looks around.
_NEAR_PATH, _OFF_PATH = (0.1, 0.1), (0.4, 0.6)
_NOVEL_VIEWS, _OFF_PATH_SIDE, _OFF_PATH_FOCAL = 48, 256, 140.0
# Removing a smear changes the views off the path by this many times the squared error on and near it.
_MIN_ERROR_RATIO = 3.0
# Removing them all may change the views near the path by this much, which is 0.02 dB of a fit of 33 dB.
_MIN_PSNR, _SEARCH_STEPS = 56.0, 15


def find_by_neighbors(gaussians: Gaussians) -> dict[str, Tensor]:
    """Masks of the splats to drop, by reason, for splats with no cameras."""
    neighborhoods = Neighborhoods(gaussians)
    invisible = gaussians.opacities < MIN_OPACITY
    return _by_reason(gaussians, invisible, neighborhoods.floaters(), neighborhoods.protruding())


def find_by_views(gaussians: Gaussians, views: Views, seen: Contribution) -> dict[str, Tensor]:
    """The same for splats that were fitted to these views, to which they contribute what is `seen`."""
    neighborhoods, invisible = Neighborhoods(gaussians), seen.pixels < MIN_PIXELS
    floaters = neighborhoods.floaters() | _camera_floaters(neighborhoods, views, seen)
    rest = ~(invisible | floaters)
    gaussians = with_mask(gaussians, rest)

    distances = ops.knn(views.centers(rest.device), gaussians.means, 1)[1][:, 0]
    angles = neighborhoods.sigmas / distances
    is_large = angles > quantile(angles[~invisible], _LARGE_QUANTILE)
    off_path = [_widened(camera) for camera in _novel_cameras(views, *_OFF_PATH)]
    occlusion = replace(views, cameras=off_path, stage="finding smears").occlusion(gaussians, ~is_large)
    hides = rest & is_large & (occlusion.fraction > _MIN_HIDING)
    protruding = neighborhoods.protruding() & (hides | is_needle(gaussians))

    near_path = replace(views, cameras=_novel_cameras(views, *_NEAR_PATH), stage="checking smears")
    costs = seen.error.maximum(near_path.contribution(gaussians).error)
    ratios = occlusion.error / costs.clamp(min=torch.finfo(costs.dtype).tiny)
    rows = (hides & ~protruding & (ratios > _MIN_ERROR_RATIO)).nonzero()[:, 0]
    rows = rows[ratios[rows].argsort(descending=True, stable=True)]
    protruding[_harmless_prefix(with_mask(gaussians, ~protruding), rows, near_path)] = True
    return _by_reason(gaussians, invisible, floaters, protruding)


def _by_reason(gaussians: Gaussians, invisible: Tensor, floaters: Tensor, large: Tensor) -> dict[str, Tensor]:
    needles = large & is_needle(gaussians)
    return {"invisible": invisible, "floaters": floaters, "needles": needles, "smears": large & ~needles}


def _camera_floaters(neighborhoods: Neighborhoods, views: Views, seen: Contribution) -> Tensor:
    """A mask of the splats that few views see, in the empty space about a camera, in front of a surface."""
    gaussians, visible = neighborhoods.gaussians, seen.pixels >= MIN_PIXELS
    is_rare = seen.views < (_FEW_VIEWS_FRACTION * quantile(seen.views[visible])).clamp(min=_FEW_VIEWS)
    centers, common = views.centers(visible.device), gaussians.means[visible & ~is_rare]
    if len(common) < _CLEARANCE_RANK:
        return torch.zeros_like(visible)
    limits = _CLEARANCE_FRACTION * ops.knn(common, centers, _CLEARANCE_RANK)[1][:, -1]
    distances = (gaussians.means - centers[seen.best_view]).norm(dim=1)
    mask: Tensor = visible & is_rare & (distances < limits[seen.best_view])
    # Glare that several photos agree on is in the views between them too.
    is_shared_glare = neighborhoods.may_be_glare & (seen.views >= _FEW_VIEWS)
    mask &= ~is_shared_glare
    if cameras := [views.cameras[index] for index in seen.best_view[mask].unique().tolist()]:
        own_views = replace(views, cameras=cameras, stage="finding floaters")
        mask &= own_views.occlusion(gaussians, ~mask).fraction > _MIN_HIDING
    if mask.any():  # the far side of a floater is hidden from its camera, and may be seen by many others
        nearest, gaps = (column[:, 0] for column in ops.knn(gaussians.means[mask], gaussians.means, 1))
        cameras_of = seen.best_view[mask][nearest]
        is_near = (gaussians.means - centers[cameras_of]).norm(dim=1) < limits[cameras_of]
        touches = gaps < _TOUCHING_SIGMAS * neighborhoods.sigmas[mask][nearest]
        mask |= is_near & touches & ~is_shared_glare
    return mask


def _novel_cameras(views: Views, back: float, aside: float) -> list[RunCamera]:
    """Views from beside evenly spaced photos, in seeded directions, of what those face."""
    rng, cameras = np.random.RandomState(0), []
    for index in range(_NOVEL_VIEWS):
        photo = views.cameras[index * len(views.cameras) // _NOVEL_VIEWS]
        position, (_, down, forward) = camera_position(photo.viewmat), camera_axes(photo.viewmat)
        offset = aside * normalize(rng.normal(size=3)) - back * forward
        viewmat = look_along(position + photo.unit * offset, normalize(forward - offset), -down)
        cameras.append(photo._replace(viewmat=viewmat))
    return cameras


def _widened(camera: RunCamera) -> RunCamera:
    """A small pinhole camera with the same pose, and a field of view as wide as a viewer's."""
    center = _OFF_PATH_SIDE / 2
    intrinsics = np.array([[_OFF_PATH_FOCAL, 0, center], [0, _OFF_PATH_FOCAL, center], [0, 0, 1]])
    return camera._replace(model="pinhole", size=(_OFF_PATH_SIDE, _OFF_PATH_SIDE), K=intrinsics)


def _harmless_prefix(gaussians: Gaussians, rows: Tensor, views: Views) -> Tensor:
    """The first of `rows`, as many as can be removed together, by bisection.

    That is rendered, as splats of one colour stand in for each other: each is harmless alone, and not all.
    """
    if not len(rows):
        return rows
    originals = list(views.images(gaussians))

    def is_harmful(count: int) -> bool:
        pruned = gaussians._replace(opacities=gaussians.opacities.index_fill(0, rows[:count], 0))
        images = replace(views, stage=f"checking without {count:,} smears").images(pruned)
        errors = [(new - old).square().mean() for new, old in zip(images, originals, strict=True)]
        return torch.stack(errors).mean().item() > 10 ** (-_MIN_PSNR / 10)

    counts = sorted({round(len(rows) * (step / _SEARCH_STEPS) ** 2) for step in range(_SEARCH_STEPS + 1)})
    return rows[: counts[bisect_left(counts, True, 1, key=is_harmful) - 1]]
