"""Automatic framing: completes a camera spec so that the subject fills the image.

The subject is the visible part of the objects, without outliers: floaters and sky.
"""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from renderkit import ops
from renderkit.geometry.camera_math import (
    camera_coordinates,
    camera_position,
    elevate_viewmat,
    look_along,
    orbit_viewmat,
    point_depth,
    point_on_optical_axis,
    upright_axes,
    viewmat_scale,
)
from renderkit.geometry.directions import fibonacci_sphere, solid_angle_fraction
from renderkit.geometry.sim3 import Float64Array, Similarity
from renderkit.limits import DEFAULT_FOV
from renderkit.primitives.base3d import MAX_DISTANCE, Primitive3D
from renderkit.scene.camera_matrices import spec_intrinsics, spec_viewmat
from renderkit.scene.camera_schema import CameraSpec

# About this many primitives of each object are sampled.
_SAMPLES = 20_000
# An object with no more primitives than this is framed whole.
_MAX_UNFILTERED_COUNT = 100
# The outlier fence, in bulk radii from the median. What lies beyond it may be sky.
_FENCE = 2.0
# Floaters lie in these tails of each axis.
_TAIL_PERCENT = 1.0
# A primitive is part of something solid if this many others touch it, or lie within twice the bulk spacing.
_NEIGHBORS = 4
# A lone one is solid too if its radius is at least this many bulk radii, and its distance at most this many.
_LARGE_RADIUS, _LARGE_DISTANCE = 0.25, 4.0
# The fraction of a solid outlier's radius that is framed. Most are needles, and the margin holds the rest.
_OUTLIER_RADIUS_FRACTION = 0.4
# Solid parts past the fence are sky if they lie in over this fraction of all directions, or this many bulk
# radii from the median.
_SKY_FRACTION, _SKY_DISTANCE = 0.1, 20.0
_SKY_CELLS = 128
# The fraction of the image's width or height that the subject fills.
_FILL_FRACTION = 0.88
# A fisheye keeps the subject within this many radians of its axis.
_MAX_FISHEYE_ANGLE = 1.2
# The camera stays at least this many of the subject's radii away, which leaves space for the tails.
_MIN_DISTANCE = 1.25
_NEAR_FRACTION = 0.01
_ORBIT_SAMPLES = 36
# A moving object is framed by the spheres that reach furthest in this many directions.
_HULL_DIRECTIONS = 256
# In degrees. At the pole itself a camera would lose its azimuth.
_MAX_ELEVATION = 90 - 1e-4


@dataclass(frozen=True)
class _OutlierRule:
    """Thresholds of outlier removal for one kind of object."""

    bulk_percent: float
    """The percentage of the primitives, nearest to the median first, that are sure not to be sky."""
    margin: float
    """How far the tails may extend and still be framed, as a fraction of the extent of the rest."""


# Splats come with a sky and floaters. A scan's far walls have few of its points, and yet are the subject.
_OUTLIER_RULES = {
    "splats": _OutlierRule(bulk_percent=75, margin=0.0),
    "scans": _OutlierRule(bulk_percent=95, margin=0.25),
}


@dataclass(frozen=True)
class SceneBounds:
    """The subject's extent, as bounding spheres in world space: centres `(N, 3)` and radii `(N,)`."""

    centers: Float64Array
    radii: Float64Array

    @classmethod
    def from_models(cls, models: Iterable[Primitive3D]) -> "SceneBounds":
        """The bounds of these objects, over all their motion.

        Outliers are removed from each by itself, so that a small one is not taken for a large one's floaters.
        """
        models = list(models)
        parts = [part for model in models for part in _swept_bounds(model) if len(part.radii)]
        # If nothing is visible, as when a fit starts from haze, fall back to the primitives' positions.
        return cls.union(parts or [*map(_position_bounds, models)])

    @classmethod
    def union(cls, parts: Iterable["SceneBounds"]) -> "SceneBounds":
        """The union of several bounds. Its radius is never zero, even if they are empty or a point."""
        if not (parts := [part for part in parts if len(part.radii)]):
            return cls(np.zeros((1, 3)), np.ones(1))
        centers = np.concatenate([part.centers for part in parts])
        radii = np.concatenate([part.radii for part in parts])
        is_a_point = not radii.any() and not np.ptp(centers, axis=0).any()
        return cls(centers, radii + is_a_point)

    def transformed(self, transform: Similarity) -> "SceneBounds":
        return SceneBounds(transform.apply(self.centers), transform.scale * self.radii)

    def hull(self) -> "SceneBounds":
        """A few of the spheres, which have nearly the convex hull of them all."""
        if len(self.radii) <= _HULL_DIRECTIONS:
            return self
        extents = (
            self.centers @ direction + self.radii for direction in fibonacci_sphere(_HULL_DIRECTIONS).T
        )
        rows = np.unique([extent.argmax() for extent in extents])
        return SceneBounds(self.centers[rows], self.radii[rows])

    def inliers(self, rule: _OutlierRule) -> NDArray[np.bool_]:
        """A mask of the spheres that lie within the fence, and in no axis's tails."""
        distances = np.linalg.norm(self.centers - np.median(self.centers, axis=0), axis=1)
        in_fence = distances <= _FENCE * np.percentile(distances + self.radii, rule.bulk_percent)
        lows, highs = self.centers - self.radii[:, None], self.centers + self.radii[:, None]
        low = np.percentile(lows[in_fence], _TAIL_PERCENT, axis=0, method="lower")
        high = np.percentile(highs[in_fence], 100 - _TAIL_PERCENT, axis=0, method="higher")
        margin = rule.margin * (high - low).max()
        return np.asarray(in_fence & ((lows >= low - margin) & (highs <= high + margin)).all(1))

    def remove_outliers(self, rule: _OutlierRule) -> "SceneBounds":
        """The bounds without sky and floaters. Outlying parts that are solid, such as a mast, stay."""
        offsets = self.centers - np.median(self.centers, axis=0)
        distances = np.linalg.norm(offsets, axis=1)
        bulk_radius = np.percentile(distances + self.radii, rule.bulk_percent)
        in_fence, inliers = distances <= _FENCE * bulk_radius, self.inliers(rule)
        if inliers.all():
            return self
        spacings, local_radii = _knn_statistics(offsets, self.radii)
        dense = spacings <= 2 * np.median(spacings[inliers])
        large = (_LARGE_RADIUS * bulk_radius <= self.radii) & (self.radii <= distances)
        large &= distances <= _LARGE_DISTANCE * bulk_radius
        solid = dense | large | (spacings <= 2 * local_radii)
        if solid_angle_fraction(offsets[solid & ~in_fence], _SKY_CELLS) > _SKY_FRACTION:
            solid_parts = dense & in_fence  # a sky is solid too, but coarser than the subject
        else:
            solid_parts = solid & (distances <= _SKY_DISTANCE * bulk_radius)
        radii = np.where(
            inliers, self.radii, _OUTLIER_RADIUS_FRACTION * np.where(large, self.radii, local_radii)
        )
        inliers |= solid_parts
        return SceneBounds(self.centers[inliers], radii[inliers])

    @cached_property
    def center(self) -> Float64Array:
        """The centre of the spheres' AABB."""
        center: Float64Array = (
            (self.centers.T - self.radii).min(1) + (self.centers.T + self.radii).max(1)
        ) / 2
        return center

    def radius(self, point: Float64Array) -> float:
        """The radius of the smallest sphere about `point` that holds them all."""
        return float((np.linalg.norm(self.centers - point, axis=1) + self.radii).max())

    def camera_space_centers(self, viewmats: Iterable[Float64Array]) -> Iterator[Float64Array]:
        """The centres in each camera's space, `(3, N)`."""
        return (camera_coordinates(viewmat, self.centers) for viewmat in viewmats)


def _knn_statistics(centers: Float64Array, radii: Float64Array) -> tuple[Float64Array, Float64Array]:
    """Each sphere's k-NN distance, and its radius clamped to twice the median in that neighbourhood."""
    index, distances = ops.knn(torch.tensor(centers, dtype=torch.float32, device="cpu"), None, _NEIGHBORS + 1)
    return distances[:, -1].double().numpy(), np.minimum(radii, 2 * np.median(radii[index.numpy()], axis=1))


def _sampled_rows(model: Primitive3D) -> slice:
    return slice(None, None, model.count // _SAMPLES + 1)


def _position_bounds(model: Primitive3D) -> SceneBounds:
    """A sample of the primitives' positions, visible or not, as spheres of radius 0."""
    positions = model.arrays()[model.spec.ARRAYS[0]][_sampled_rows(model)].detach().double().cpu().numpy()
    positions = positions[np.abs(positions).max(1) < MAX_DISTANCE]
    return SceneBounds(model.to_world.apply(positions), np.zeros(len(positions)))


def _swept_bounds(model: Primitive3D) -> list[SceneBounds]:
    """The bounds of an object that is still, or those of the space that one sweeps; none if it is unseen."""
    if not model.animation:
        return [_object_bounds(model)]
    parts: list[SceneBounds] = []
    for posed, transforms in model.sample_motion():
        unplaced = copy.copy(posed)
        unplaced.to_world = Similarity()
        if len((bounds := _object_bounds(unplaced)).radii):
            parts += map(bounds.hull().transformed, transforms)
    return [SceneBounds.union(parts).hull()] if parts else []


def _object_bounds(model: Primitive3D) -> SceneBounds:
    """One object's bounds, without outliers."""
    bounds, rule = sample_world_spheres(model, model.bounding_spheres)
    return bounds.remove_outliers(rule) if rule else bounds


def sample_world_spheres(
    model: Primitive3D, bounding_spheres: Callable[[slice], tuple[Tensor, Tensor]]
) -> tuple[SceneBounds, _OutlierRule | None]:
    """A sample of an object's bounding spheres in world space, and its outlier rule if it has one."""
    centers, radii = (
        values.detach().double().cpu().numpy() for values in bounding_spheres(_sampled_rows(model))
    )
    rule = (
        _OUTLIER_RULES[kind]
        if (kind := model.outlier_kind()) and len(radii) > _MAX_UNFILTERED_COUNT
        else None
    )
    return SceneBounds(model.to_world.apply(centers), model.to_world.scale * radii), rule


def auto_frame(camera: CameraSpec, bounds: SceneBounds, size: tuple[int, int], *, orbit: bool) -> CameraSpec:
    """Fills in every key that the spec leaves out, and turns its `elevation` into a pose.

    With `orbit`, the subject stays in view all round.
    """

    def fill(**values: Any) -> CameraSpec:
        return camera.model_copy(update=values)

    if camera.keyframes:
        camera = fill(**camera.keyframes[0].animated_values())
    if not (camera.K or camera.fov or camera.model == "ortho"):
        camera = fill(fov=DEFAULT_FOV)
    if not (camera.viewmat or camera.look_at):
        camera = fill(look_at=bounds.center.tolist())
    revolutions = np.arange(_ORBIT_SAMPLES if orbit else 1) / _ORBIT_SAMPLES
    if not (camera.viewmat or camera.position):
        camera = fill(position=_auto_position(camera, bounds, size, revolutions).tolist())
    camera = _apply_elevation(camera, bounds)
    if not (camera.K or camera.fov or camera.height):
        camera = fill(height=_auto_ortho_height(camera, bounds, size, revolutions))
    return camera if camera.near else fill(near=_auto_near(camera, bounds))


def orbit_pivot(camera: CameraSpec, bounds: SceneBounds) -> Float64Array:
    """The orbit's centre: `look_at`, or else the point of the optical axis nearest the bounds' centre."""
    if camera.look_at:
        return np.array(camera.look_at)
    viewmat = spec_viewmat(camera)
    return point_on_optical_axis(viewmat, point_depth(viewmat, bounds.center))


def _apply_elevation(camera: CameraSpec, bounds: SceneBounds) -> CameraSpec:
    """The spec without `elevation`, with its pose and that of each keyframe moved there."""
    if camera.elevation is None:
        return camera
    degrees = min(max(camera.elevation, -_MAX_ELEVATION), _MAX_ELEVATION)

    def elevated(pose: CameraSpec) -> dict[str, Any]:
        viewmat = elevate_viewmat(spec_viewmat(pose), orbit_pivot(pose, bounds), pose.up, degrees)
        return (
            {"viewmat": viewmat.tolist()} if pose.viewmat else {"position": camera_position(viewmat).tolist()}
        )

    pose, keyframes = camera, []
    for keyframe in camera.keyframes or ():
        pose = pose.model_copy(update=keyframe.animated_values())
        keyframes.append(keyframe.model_copy(update=elevated(pose)))
    return camera.model_copy(update={**elevated(camera), "keyframes": keyframes or None, "elevation": None})


def _auto_position(
    camera: CameraSpec, bounds: SceneBounds, size: tuple[int, int], revolutions: Float64Array
) -> Float64Array:
    """A camera position in front of the subject, from which it fits at each of the orbit's `revolutions`.

    By default the elevation rises with the subject's flatness: 0 for a wall, and 45 degrees for a floor.
    """
    look_at, axes = np.array(camera.look_at), upright_axes(camera.up)
    _, height, depth = np.ptp(axes @ bounds.centers.T, axis=1)
    elevation = math.atan2(depth, height) / 2 if camera.elevation is None else math.radians(camera.elevation)
    back = math.sin(elevation) * axes[1] + math.cos(elevation) * axes[2]
    distance = _MIN_DISTANCE * bounds.radius(look_at)
    if camera.model != "ortho":
        start, angles = look_along(look_at, -back, camera.up), _half_angles(camera, size)[:, None]
        viewmats = (orbit_viewmat(start, look_at, camera.up, phase) for phase in revolutions)
        for centers in bounds.camera_space_centers(viewmats):
            needed = np.abs(centers[:2]) / np.tan(angles) + bounds.radii / np.sin(angles) - centers[2]
            distance = max(distance, needed.max())
    position: Float64Array = look_at + distance * back
    return position


def _half_angles(camera: CameraSpec, size: tuple[int, int]) -> Float64Array:
    """The horizontal and the vertical angle from the optical axis within which the subject must lie."""
    intrinsics = spec_intrinsics(camera, size)
    principal_point = intrinsics[:2, 2]
    to_edge = np.minimum(principal_point, size - principal_point)
    # With the principal point outside the image, no distance brings the subject in.
    half_extent = (
        _FILL_FRACTION * np.where(to_edge > 0, to_edge, np.divide(size, 2)) / intrinsics.diagonal()[:2]
    )
    angles: Float64Array = (
        np.minimum(half_extent, _MAX_FISHEYE_ANGLE) if camera.model == "fisheye" else np.arctan(half_extent)
    )
    return angles


def _auto_ortho_height(
    camera: CameraSpec, bounds: SceneBounds, size: tuple[int, int], revolutions: Float64Array
) -> float:
    """The orthographic height at which the subject fits at each of the orbit's `revolutions`."""
    start, pivot = spec_viewmat(camera), orbit_pivot(camera, bounds)
    to_height = np.array([[size[1] / size[0]], [1]])
    scale = viewmat_scale(start)
    viewmats = (orbit_viewmat(start, pivot, camera.up, phase) for phase in revolutions)
    half_height = max(
        ((np.abs(centers[:2]) + scale * bounds.radii) * to_height).max()
        for centers in bounds.camera_space_centers(viewmats)
    )
    return 2 * (float(half_height) or scale * bounds.radius(bounds.center)) / _FILL_FRACTION


def _auto_near(camera: CameraSpec, bounds: SceneBounds) -> float:
    """The default near plane: a fraction of the least of the subject's radius, its distance and `far`."""
    viewmat = spec_viewmat(camera)
    distance = abs(point_depth(viewmat, orbit_pivot(camera, bounds)))
    radius = viewmat_scale(viewmat) * bounds.radius(bounds.center)
    return _NEAR_FRACTION * min(filter(None, [radius, distance, camera.far]))
