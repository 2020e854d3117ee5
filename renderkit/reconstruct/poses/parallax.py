"""How far the camera moved: as the matches show before mapping, and as a model shows after it."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import pycolmap
from numpy.typing import NDArray

from renderkit.reconstruct.poses.features import Features
from renderkit.reconstruct.poses.pairs import Pair

# The quantile that counts, so that a far background or a pause does not.
_QUANTILE = 0.85
_SAMPLED_PAIRS, _SAMPLED_MATCHES, _SAMPLED_POINTS = 100, 64, 2000
# The lenses that are searched: the log of the focal length in longer sides, and the radial distortion.
_LOWEST_LENS, _HIGHEST_LENS = (np.log(0.3), -0.15), (np.log(2.5), 0.15)
_GRID, _REFINEMENTS = 7, 4


def rotation_residual(features: Sequence[Features], inliers: Mapping[Pair, NDArray[np.uint32]]) -> float:
    """The motion of the matches that no turn on the spot explains, in longer sides of the image.

    A mapper cannot tell this: it may explain a pan as a walk past a wall, through a distorting lens.
    """
    pairs = sorted(inliers)[:: len(inliers) // _SAMPLED_PAIRS + 1]
    points = np.empty((2, len(pairs), _SAMPLED_MATCHES, 2))
    for row, pair in enumerate(pairs):
        matches = inliers[pair][np.linspace(0, len(inliers[pair]) - 1, _SAMPLED_MATCHES).astype(int)]
        for side, found in enumerate(features[image] for image in pair):
            centered = found.keypoints[matches[:, side], :2] - np.divide(found.size, 2)
            points[side, row] = centered / max(found.size)
    low, high = np.array(_LOWEST_LENS), np.array(_HIGHEST_LENS)
    for _ in range(_REFINEMENTS):
        lenses = itertools.product(*np.linspace(low, high, _GRID).T)
        residual, best = min((_residual(points, np.exp(lens[0]), lens[1]), lens) for lens in lenses)
        step = (high - low) / (_GRID - 1)
        low, high = np.maximum(best - step, _LOWEST_LENS), np.minimum(best + step, _HIGHEST_LENS)
    return residual


def _residual(points: NDArray[np.float64], focal: float, distortion: float) -> float:
    """Aligns each pair's rays by Kabsch's rotation. `points` is `(2, pairs, matches, 2)`."""
    plane = points / focal
    plane *= 1 - distortion * (plane**2).sum(-1, keepdims=True).clip(max=1)
    rays = np.concatenate([plane, np.ones_like(plane[..., :1])], -1)
    first, second = rays / np.linalg.norm(rays, axis=-1, keepdims=True)
    u, _, v = np.linalg.svd(first.transpose(0, 2, 1) @ second)
    turned = first @ u @ v
    errors = focal * np.linalg.norm(turned[..., :2] / turned[..., 2:] - plane[1], axis=-1)
    return float(np.quantile(np.quantile(errors, _QUANTILE, axis=1), _QUANTILE))


def parallax(model: pycolmap.Reconstruction) -> float:
    """The widest angle, in degrees, between the rays that see a point, for the nearer points of a model."""
    centers = {image_id: model.image(image_id).projection_center() for image_id in model.reg_image_ids()}
    ids, cosines = sorted(model.point3D_ids()), []
    for point in map(model.point3D, ids[:: len(ids) // _SAMPLED_POINTS + 1]):
        rays = point.xyz - np.array([centers[seen.image_id] for seen in point.track.elements])
        rays /= np.linalg.norm(rays, axis=1, keepdims=True)
        cosines.append((rays @ rays.T).min())
    return float(np.quantile(np.degrees(np.arccos(np.clip(cosines, -1, 1))), _QUANTILE))
