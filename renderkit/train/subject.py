"""Finds the subject of a fitted capture in the scene's depth maps.

A pixel is in the foreground if something to its left and something to its right are further away, which holds
for no floor or wall. The subject is the largest cluster of the surface that is in the foreground from many
sides, much as a visual hull is within all silhouettes.
"""

import itertools
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from renderkit.geometry.camera_rays import pixel_rays
from renderkit.geometry.sim3 import Float64Array
from renderkit.ops import Camera
from renderkit.scene.module import Scene, get_device, render_request
from renderkit.train.capture_views import LoadedView
from renderkit.train.frusta import Frusta

_DEPTH_MAPS, _DEPTH_MAP_SIDE = 24, 96
# What lies further is left out, as the least glimpse of a sky would outweigh the rest in the expected depth.
_MAX_DEPTH = 5.0
_MAX_POINTS, _MIN_POINTS = 12_000, 100
# As fractions of a pixel's depth: how much further its background is, and the step to a neighbour that makes
# it a blend of two surfaces.
_MIN_RELIEF, _MAX_DEPTH_STEP = 0.08, 0.15
# The depth of anything fainter, such as the haze that a fit starts from, is not that of a surface.
_SOLID_ALPHA = 0.9
# A point of the subject is in the foreground of these fractions of all views, and of those that frame it.
_MIN_VOTES, _MIN_UNCROPPED_VOTES = 0.35, 0.6
# In distances from the cameras to the origin: the subject's largest radius, and the side of a voxel. Voxels
# that touch belong to one cluster.
_MAX_RADIUS, _VOXEL = 0.75, 0.03
# A voxel with under this fraction of the points of a typical point's voxel holds only floaters.
_MIN_DENSITY = 0.15


def find_subject(scene: Scene, frusta: Frusta) -> Float64Array | None:
    """Points `(N, 3)` on the subject that these views face. None if nothing stands out."""
    distance, total = float(np.median(np.linalg.norm(frusta.centers, axis=1))), len(frusta.views)
    frusta = frusta.select(np.arange(total) * _DEPTH_MAPS % total < _DEPTH_MAPS)
    foregrounds = [_foreground(scene, *pair) for pair in zip(frusta.views, frusta.viewmats, strict=True)]
    points = np.concatenate([foreground.points for foreground in foregrounds])
    points = points[np.linalg.norm(points, axis=1) < _MAX_RADIUS * distance]
    points = points[:: len(points) // _MAX_POINTS + 1]
    votes = [foreground.covers(xy) for foreground, xy in zip(foregrounds, frusta.locate(points), strict=True)]
    needed = np.maximum(_MIN_VOTES, _MIN_UNCROPPED_VOTES * frusta.contain(points).mean(0))
    points = points[np.mean(votes, 0) >= needed]
    return points[_largest_cluster(points, _VOXEL * distance)] if len(points) >= _MIN_POINTS else None


class _Foreground(NamedTuple):
    """What stands out in one view."""

    mask: NDArray[np.bool_]
    """`(H, W)`."""
    points: Float64Array
    """`(N, 3)`: its pixels, unprojected."""

    def covers(self, xy: Float64Array) -> NDArray[np.bool_]:
        """Whether each of the image positions `(2, N)`, as `Frusta.locate` gives them, is in the mask."""
        columns, rows = (np.nan_to_num(xy) * np.array(self.mask.shape)[::-1, None]).astype(int)
        return np.asarray(self.mask[rows, columns] & ~np.isnan(xy[0]))


@torch.no_grad()
def _foreground(scene: Scene, view: LoadedView, viewmat: Float64Array) -> _Foreground:
    """The foreground of the scene's depth map. What is transparent or masked counts as infinitely far."""
    camera = _thumbnail_camera(view, viewmat, get_device(scene))
    request = render_request(scene, camera)
    settings = replace(request.settings, far=min(request.settings.far, _MAX_DEPTH))
    _, alpha, depth = replace(request, settings=settings).render()
    rays = pixel_rays(camera)[1]
    is_surface = (alpha > 0.5) & (rays[..., 2] > 0)
    if view.mask is not None:
        is_surface &= functional.interpolate(view.mask[None, None], depth.shape)[0, 0].to(depth.device) > 127
    step = functional.max_pool2d(torch.stack([depth, -depth]), 3, 1, 1).sum(0)
    is_sharp = (step < _MAX_DEPTH_STEP * depth).cpu().numpy()
    depths, across = depth.where(is_surface, torch.inf).cpu().numpy(), 0 if view.up[0] else 1
    left = np.maximum.accumulate(depths, across)
    right = np.flip(np.maximum.accumulate(np.flip(depths, across), across), across)
    mask = (np.minimum(left, right) > (1 + _MIN_RELIEF) * depths) & (alpha > _SOLID_ALPHA).cpu().numpy()
    local = (rays * (depth / rays[..., 2])[..., None]).cpu().double().numpy()[mask & is_sharp]
    return _Foreground(mask, (local - viewmat[:3, 3]) @ viewmat[:3, :3])


def _thumbnail_camera(view: LoadedView, viewmat: Float64Array, device: torch.device) -> Camera:
    intrinsics = view.intrinsics
    width, height = (math.ceil(side * _DEPTH_MAP_SIDE / max(intrinsics.size)) for side in intrinsics.size)
    zoom = np.array([*np.divide((width, height), intrinsics.size), 1])[:, None]
    pose, matrix = (
        torch.tensor(values, dtype=torch.float32, device=device)
        for values in (viewmat, zoom * intrinsics.matrix())
    )
    return Camera(pose, matrix, width, height, intrinsics.model)


def _largest_cluster(points: Float64Array, voxel: float) -> NDArray[np.bool_]:
    """A mask of the points in the connected component of occupied voxels that holds the most."""
    cells, index, counts = np.unique(
        np.floor(points / voxel).astype(int), axis=0, return_inverse=True, return_counts=True
    )
    index = index.ravel()
    is_dense = counts >= _MIN_DENSITY * np.median(counts[index])
    unvisited = {(x, y, z): row for row, (x, y, z) in enumerate(cells.tolist()) if is_dense[row]}
    clusters = []
    while unvisited:
        cell, row = unvisited.popitem()
        frontier, rows = [cell], [row]
        for x, y, z in frontier:
            for other in itertools.product((x - 1, x, x + 1), (y - 1, y, y + 1), (z - 1, z, z + 1)):
                if other in unvisited:
                    frontier.append(other)
                    rows.append(unvisited.pop(other))
        clusters.append(rows)
    return np.isin(index, max(clusters, key=lambda rows: counts[rows].sum()))
