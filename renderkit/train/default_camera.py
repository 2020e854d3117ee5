"""A capture's default camera: level, facing the subject, on an orbit that stays among the photos.

The poses alone give a first camera, for the fit to start with. The fitted scene then tells where the subject
is and how large. All is in normalised coordinates, with angles in degrees.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from renderkit.geometry.camera_math import camera_coordinates, look_along, span_to_fov
from renderkit.geometry.sim3 import Float64Array, Similarity
from renderkit.limits import MAX_FOV, MIN_FOV
from renderkit.scene.module import Scene, get_background, get_camera, rebuild
from renderkit.train.capture_views import LoadedView
from renderkit.train.frusta import Frusta, project
from renderkit.train.subject import find_subject

_ORIGIN, _UP = np.zeros(3), (0, 1, 0)
# Photos face a subject if this fraction has the origin in view, or if their mean direction is this long.
_MIN_FACING, _PARALLEL = 0.5, 0.9
# Photos that face none get a camera that looks around, about a pivot this far ahead of it.
_PIVOT_AHEAD = 0.1
# Photos with no wider gap between them go all round, and any capture bears the smallest swing.
_MAX_GAP, _MIN_SWING = 90, 10
# A photo shows what an orbit sees if it is within this angle of its elevation, and is no close-up: at least
# this fraction as far away. What lies behind a close-up is unconstrained.
_ELEVATION_BAND, _CLOSE_UP = 25, 0.8
_MAX_ELEVATION = 89.0
# Photos that cover a smaller arc are forward-facing. They saw little beyond their own framing, so it stays.
_FORWARD_FACING = 30
# A shorter fit has no surfaces to find a subject by.
_MIN_STEPS = 100
# The subject's points beyond these may be floaters.
_PERCENTILES = 0.5, 99.5
# The fraction of the image's width or height that the subject's points may fill. They lack its silhouette.
_FILL_FRACTION = 0.8
# The factors by which the photos' field of view may widen for that, on the image plane.
_WIDENINGS = np.linspace(1, 1.4, 21)
_ORBIT_SAMPLES = 24


@dataclass(frozen=True)
class _Orbit:
    """A level camera's path about a pivot."""

    pivot: Float64Array
    distance: float
    elevation: float
    azimuth: float
    """Where it starts, from +z towards +x."""
    swing: int | None
    """None for a full turn."""

    def position(self, turn: float = 0) -> Float64Array:
        azimuth, elevation = math.radians(self.azimuth + turn), math.radians(self.elevation)
        x, z = math.cos(elevation) * math.sin(azimuth), math.cos(elevation) * math.cos(azimuth)
        return np.asarray(self.pivot + self.distance * np.array([x, math.sin(elevation), z]))

    def viewmat(self, turn: float = 0) -> Float64Array:
        return look_along(self.position(turn), self.pivot - self.position(turn), _UP)


@dataclass(frozen=True)
class _Lens:
    """A photo's projection, with the photo held upright."""

    model: str
    size: tuple[int, int]
    span: float
    """The image's height over its focal length."""

    @classmethod
    def typical(cls, views: Sequence[LoadedView]) -> "_Lens":
        """That of the view with the median field of view."""
        lenses = []
        for view in views:
            intrinsics, is_sideways = view.intrinsics, view.up[0]
            width, height = intrinsics.size[::-1] if is_sideways else intrinsics.size
            span = height / (intrinsics.fx if is_sideways else intrinsics.fy)
            lenses.append(cls(intrinsics.model, (width, height), span))
        return sorted(lenses, key=lambda lens: lens.span)[len(lenses) // 2]

    @property
    def half_extent(self) -> Float64Array:
        """Half the image's width and height, over its focal length."""
        return np.array([self.size[0] / self.size[1] * self.span / 2, self.span / 2])


def default_camera(
    views: Sequence[LoadedView], to_capture: Similarity
) -> tuple[dict[str, Any], tuple[int, int]]:
    """The keys of the camera that the poses alone give, and its image size."""
    frusta = Frusta.from_views(views, to_capture)
    facing = _facing_subject(frusta)
    lens = _Lens.typical((facing or frusta).views)
    return _camera_keys(_orbit_about(_ORIGIN, facing) if facing else _look_around(frusta), lens), lens.size


def frame_subject(scene: Scene, views: Sequence[LoadedView], to_capture: Similarity, steps: int) -> None:
    """Centres a fitted scene's default camera on the subject, and widens it until that stays in the frame.

    A camera that the scene brought, as an extended run does, is kept. It only gains a swing if it lacks one.
    """
    camera, (keys, _) = get_camera(scene), default_camera(views, to_capture)
    assert camera
    facing = _facing_subject(Frusta.from_views(views, to_capture))
    is_forward_facing = (keys["swing"] or 360) < _FORWARD_FACING
    if any(getattr(camera.spec, key) != value for key, value in keys.items()):
        keys = {"swing": camera.spec.swing or keys["swing"]}
    elif (
        facing
        and not is_forward_facing
        and steps >= _MIN_STEPS
        and (subject := find_subject(scene, facing)) is not None
    ):
        lens = _Lens.typical(facing.views)
        orbit = _orbit_about(_center(subject, lens, facing), facing)
        keys = _camera_keys(orbit, lens, _widening(subject, orbit, lens, facing))
    rebuild(scene, camera.spec.model_copy(update=keys), get_background(scene))


def _camera_keys(orbit: _Orbit, lens: _Lens, widening: float = 1) -> dict[str, Any]:
    fov = span_to_fov(widening * lens.span, fisheye=lens.model == "fisheye")
    return {
        "model": lens.model,
        "position": orbit.position().tolist(),
        "look_at": orbit.pivot.tolist(),
        "fov": min(max(fov, MIN_FOV), MAX_FOV - 1),
        "swing": None if orbit.swing is None else float(orbit.swing),
    }


def _facing_subject(frusta: Frusta) -> Frusta | None:
    """The views that face a subject at the origin. None if there is none, as when they face outwards."""
    sees_origin = frusta.contain(_ORIGIN[None])[:, 0]
    if not sees_origin.any():
        return None
    facing = frusta.select(sees_origin)
    if any(view.source.face for view in frusta.views):  # panoramas see everything, so their path must tell
        is_facing = _covered_arc(_angles(facing.centers)[0])[1] is None
    else:
        is_facing = sees_origin.mean() >= _MIN_FACING or math.hypot(*frusta.forwards.mean(0)) > _PARALLEL
    return facing if is_facing else None


def _orbit_about(pivot: Float64Array, frusta: Frusta) -> _Orbit:
    """The orbit at the photos' median elevation and distance, over the azimuths that they cover there."""
    offsets = frusta.centers - pivot
    azimuths, elevations = _angles(offsets)
    distances, elevation = np.linalg.norm(offsets, axis=1), _median_elevation(elevations)
    in_band = np.abs(elevations - elevation) <= _ELEVATION_BAND
    distance = float(np.median(distances[in_band]))
    azimuth, swing = _covered_arc(azimuths)
    if swing is not None:
        azimuth, swing = _covered_arc(azimuths[in_band & (distances >= _CLOSE_UP * distance)])
    return _Orbit(pivot, distance, elevation, azimuth, swing)


def _look_around(frusta: Frusta) -> _Orbit:
    """The orbit that pans through the photos' headings, from where the most central of them was taken."""
    sideways = np.array([view.source.face not in ("up", "down") for view in frusta.views])
    frusta = frusta.select(sideways) if sideways.any() else frusta
    azimuths, elevations = _angles(-frusta.forwards)
    offsets = frusta.centers - np.median(frusta.centers, axis=0)
    spot = frusta.centers[np.linalg.norm(offsets, axis=1).argmin()]
    return _Orbit(spot, _PIVOT_AHEAD, _median_elevation(elevations), *_covered_arc(azimuths))


def _angles(directions: Float64Array) -> tuple[Float64Array, Float64Array]:
    """The azimuths and elevations of directions `(N, 3)`."""
    x, y, z = directions.T
    return np.degrees(np.arctan2(x, z)), np.degrees(np.arctan2(y, np.hypot(x, z)))


def _median_elevation(elevations: Float64Array) -> float:
    """The median photo's own elevation, as no photo may lie between two rings of them."""
    return float(np.quantile(elevations, 0.5, method="lower").clip(-_MAX_ELEVATION, _MAX_ELEVATION))


def _covered_arc(azimuths: Float64Array) -> tuple[float, int | None]:
    """The middle and the width of the unbroken arc with the most azimuths.

    If they go all round, it is the one nearest to their mean, and None.
    """
    stops = np.sort(azimuths % 360)
    starts = np.flatnonzero(np.diff(stops, prepend=stops[-1] - 360) > _MAX_GAP)
    if not len(starts):
        directions = np.exp(1j * np.radians(stops))
        return float(stops[(directions * directions.mean().conjugate()).real.argmax()]), None
    arcs = np.split(np.append(stops[starts[0] :], stops[: starts[0]] + 360), starts[1:] - starts[0])
    first, last = max(arcs, key=len)[[0, -1]].tolist()
    return (first + last) / 2, max(round(last - first), _MIN_SWING)


def _center(subject: Float64Array, lens: _Lens, frusta: Frusta) -> Float64Array:
    """The subject's centre: halfway between that of its AABB and that of its image in an orbit.

    The first is too high if no photo saw its underside, and the second too low if it includes a pedestal.
    """
    center: Float64Array = np.percentile(subject, _PERCENTILES, axis=0).mean(0)
    orbit = _orbit_about(center, frusta)
    below_axis = _image_bounds(subject, orbit, lens)[:, 1].mean() * orbit.distance
    center[1] -= below_axis * math.cos(math.radians(orbit.elevation)) / 2
    return center


def _image_bounds(subject: Float64Array, orbit: _Orbit, lens: _Lens) -> Float64Array:
    """`(2, 2)`: the least and greatest x and y on the image plane that the subject reaches in an orbit."""
    bounds = []
    for turn in np.linspace(-0.5, 0.5, _ORBIT_SAMPLES + 1) * (orbit.swing or 360):
        offsets = project(camera_coordinates(orbit.viewmat(turn), subject), fisheye=lens.model == "fisheye")
        bounds.append(np.percentile(offsets, _PERCENTILES, axis=1))
    return np.stack([np.min(bounds, 0)[0], np.max(bounds, 0)[1]])


def _widening(subject: Float64Array, orbit: _Orbit, lens: _Lens, frusta: Frusta) -> float:
    """The factor on the lens's span at which the subject fits throughout the orbit.

    On an arc it stops where the image's edges would leave what the photos saw.
    """
    needed = max((np.abs(_image_bounds(subject, orbit, lens)) / lens.half_extent).max() / _FILL_FRACTION, 1)
    if orbit.swing is None:
        return float(min(needed, _WIDENINGS[-1]))
    to_edges = orbit.distance * lens.half_extent[:, None] * orbit.viewmat()[:2, :3]
    to_edges = np.concatenate([to_edges, -to_edges])
    is_seen = np.all(
        [frusta.contain(orbit.pivot + np.outer(_WIDENINGS, edge)).any(0) for edge in to_edges], 0
    )
    return float(min(needed, _WIDENINGS[is_seen].max(initial=1)))
