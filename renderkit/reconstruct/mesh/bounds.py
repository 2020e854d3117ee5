"""The box to mesh, and the size of its voxels."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from renderkit.geometry.camera_rays import project_points, world_to_camera
from renderkit.geometry.sim3 import Float64Array
from renderkit.geometry.tensor_math import dot
from renderkit.ops import Camera
from renderkit.ops.planes import normalize
from renderkit.reconstruct.mesh.depth_maps import NORMAL_SCALE, DepthMaps

_SAMPLES, _VOTING_VIEWS = 200_000, 64
# In distances from the cameras to the subject: the depth up to which a view counts as looking at a point, and
# that up to which a capture with no subject is meshed.
_SUBJECT_DEPTH, _MAX_DEPTH = 1.6, 4.0
# The subject is what this fraction of the views have in frame, if that is at least this fraction of the
# surface.
_MIN_VOTES, _MIN_SUBJECT = 0.4, 0.15
# The quantile beyond which points may be floaters, and the margin then added, over the box's longest side.
_TAIL, _MARGIN = 0.002, 0.06
# Depths that differ by more than this fraction are of two surfaces.
_NOISE_SAMPLES, _MAX_DISAGREEMENT = 20_000, 0.04
# The box's longest side has about this many voxels, if a voxel is then half a pixel to one; and at most that
# many.
_RESOLUTION, _MAX_RESOLUTION = 512, 1024


class Samples(NamedTuple):
    """Some of the depth maps' pixels."""

    points: Tensor
    """`(N, 3)`."""
    depths: Tensor
    footprints: Tensor
    """The length that each one's pixel spans."""
    views: Tensor
    """The index of each one's camera."""
    cameras: list[Camera]

    def within(self, box: Float64Array) -> "Samples":
        low, high = self.points.new_tensor(box)
        return self._select(((low <= self.points) & (self.points <= high)).all(1))

    def near(self, unit: float) -> "Samples":
        """Those that are not far beyond the subject, which are at least half."""
        return self._select(self.depths <= self.depths.median().clamp(min=_MAX_DEPTH * unit))

    def _select(self, keep: Tensor) -> "Samples":
        return Samples(
            self.points[keep], self.depths[keep], self.footprints[keep], self.views[keep], self.cameras
        )


def sample_surface(depth_maps: DepthMaps) -> Samples:
    pixels = sum(math.prod(camera.size) for camera in depth_maps.cameras)
    stride, parts, cameras = math.ceil(math.sqrt(pixels / _SAMPLES)), [], list[Camera]()
    for depth_map in depth_maps.each("rendering depth"):
        camera, points = depth_map.camera, depth_map.points(stride)
        depths = world_to_camera(points, camera.viewmat)[:, 2]
        parts.append((points, depths, depth_map.footprints(depths), torch.full_like(depths, len(cameras))))
        cameras.append(camera)
    points, depths, footprints, views = map(torch.cat, zip(*parts, strict=True))
    return Samples(points, depths, footprints, views, cameras)


def subject_box(samples: Samples, unit: float) -> Float64Array:
    """`(2, 3)`: the box of the surface that many views look at; if none, of all that is near."""
    cameras = samples.cameras[:: math.ceil(len(samples.cameras) / _VOTING_VIEWS)]
    votes = torch.zeros_like(samples.depths)
    for camera in cameras:
        local = world_to_camera(samples.points, camera.viewmat)
        votes += project_points(local, camera)[:, 0].isfinite() & (local[:, 2] < _SUBJECT_DEPTH * unit)
    keep = votes >= _MIN_VOTES * len(cameras)
    has_subject = keep.float().mean() >= _MIN_SUBJECT
    return bounding_box(samples.points[keep] if has_subject else samples.near(unit).points, _TAIL)


def bounding_box(points: Tensor, tail: float = 0.0) -> Float64Array:
    box = np.quantile(points.cpu().double().numpy(), [tail, 1 - tail], axis=0)
    padded: Float64Array = box + np.array([[-_MARGIN], [_MARGIN]]) * np.ptp(box, axis=0).max()
    return padded


def depth_noise(depth_maps: DepthMaps, samples: Samples) -> float:
    """The median distance by which the views disagree about the surface."""
    stride = len(samples.points) // _NOISE_SAMPLES + 1
    points, views, errors = samples.points[::stride], samples.views[::stride], []
    for index, (camera, depth, normal, _) in enumerate(depth_maps.each("comparing views")):
        local = world_to_camera(points, camera.viewmat)
        pixels = project_points(local, camera)
        in_view = pixels[:, 0].isfinite() & (views != index)
        (columns, rows), depths = pixels[in_view].long().unbind(1), local[in_view, 2]
        differences = (depth[rows, columns] - depths).abs()
        cosines = dot(normal[rows, columns] / NORMAL_SCALE, normalize(local[in_view]))[:, 0].abs()
        errors.append((differences * cosines)[differences < _MAX_DISAGREEMENT * depths])
    return float(torch.cat(errors).median().nan_to_num(0))


def default_voxel_size(box: Float64Array, footprint: float) -> float:
    side = float(np.ptp(box, axis=0).max())
    return max(min(max(side / _RESOLUTION, footprint / 2), footprint), side / _MAX_RESOLUTION)
