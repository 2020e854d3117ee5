"""Choosing what a camera's block leaves out, so that the subject fills the picture."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from renderkit.primitives.similarity import Doubles
from renderkit.primitives.spatial import SpatialPrimitive
from renderkit.scene.camera_schema import DEFAULT_FOV, CameraSpec
from renderkit.scene.optics import circled, facing, intrinsics_of, upright_axes, viewmat_of

# Of each object, about this many items are looked at. One with no more than `_FEW` is shown whole.
_SAMPLES = 20_000
_FEW = 100
# Sky is what lies over this many times as far from the median as the bulk of the items do.
_FENCE = 2.0
# Floaters are among this outermost percent on each side of each axis.
_FRINGE = 1.0
# The share of the picture's width or height that the rest takes up.
_FILL = 0.88
# Radians off its axis within which a fisheye keeps the subject.
_WIDEST = 1.2
# In the subject's radii: the camera stays outside it, with room for the fringe.
_LEAST_DISTANCE = 1.25
_NEAR_SHARE = 0.01
_ORBIT_PROBES = 36


@dataclass(frozen=True)
class _Trim:
    bulk: float
    """The percent of the items that are sure not to be sky."""
    margin: float
    """How far the fringe may reach and still be shown, in widths of the rest."""


# Splats come with a sky and floaters. A scan's far walls have few of its points, and yet are the subject.
_TRIMS = {"splats": _Trim(bulk=75, margin=0.0), "scans": _Trim(bulk=95, margin=0.25)}


@dataclass(frozen=True)
class Subject:
    """Balls, in the scene's coordinates, that hold what is worth showing."""

    centres: Doubles
    radii: Doubles

    @classmethod
    def of(cls, models: Iterable[SpatialPrimitive]) -> "Subject":
        """Each object is trimmed by itself, so that a small one is not taken for a large one's floaters."""
        parts = [part for part in map(_sample, models) if len(part.radii)]
        if not parts:
            return cls(np.zeros((1, 3)), np.ones(1))
        centres = np.concatenate([part.centres for part in parts])
        radii = np.concatenate([part.radii for part in parts])
        is_a_point = not radii.any() and not np.ptp(centres, axis=0).any()
        return cls(centres, radii + is_a_point)

    def trimmed(self, trim: _Trim) -> "Subject":
        distances = np.linalg.norm(self.centres - np.median(self.centres, axis=0), axis=1)
        near = distances <= _FENCE * np.percentile(distances + self.radii, trim.bulk)
        lows, highs = self.centres - self.radii[:, None], self.centres + self.radii[:, None]
        low = np.percentile(lows[near], _FRINGE, axis=0, method="lower")
        high = np.percentile(highs[near], 100 - _FRINGE, axis=0, method="higher")
        margin = trim.margin * (high - low).max()
        kept = near & ((lows >= low - margin) & (highs <= high + margin)).all(1)
        return Subject(self.centres[kept], self.radii[kept])

    @cached_property
    def middle(self) -> Doubles:
        middle: Doubles = ((self.centres.T - self.radii).min(1) + (self.centres.T + self.radii).max(1)) / 2
        return middle

    def reach(self, point: Doubles) -> float:
        return float((np.linalg.norm(self.centres - point, axis=1) + self.radii).max())

    def seen_by(self, viewmats: Iterable[Doubles]) -> Iterator[Doubles]:
        """The centres' x, y and z in each camera."""
        return (viewmat[:3, :3] @ self.centres.T + viewmat[:3, 3:] for viewmat in viewmats)


def _sample(model: SpatialPrimitive) -> Subject:
    rows = slice(None, None, model.count // _SAMPLES + 1)
    centres, radii = (values.detach().double().cpu().numpy() for values in model.balls(rows))
    whole = Subject(model.stance.apply(centres), model.stance.scale * radii)
    strays = model.strays()
    return whole.trimmed(_TRIMS[strays]) if strays and len(radii) > _FEW else whole


def framed(camera: CameraSpec, subject: Subject, size: tuple[int, int], *, orbit: bool) -> CameraSpec:
    """The block with nothing left out. For an orbit, the subject stays in view all the way round."""

    def fill(**values: Any) -> CameraSpec:
        return camera.model_copy(update=values)

    if camera.keyframes:
        camera = fill(**camera.keyframes[0].given())
    if not (camera.K or camera.fov or camera.model == "ortho"):
        camera = fill(fov=DEFAULT_FOV)
    if not (camera.viewmat or camera.look_at):
        camera = fill(look_at=subject.middle.tolist())
    turns = np.arange(_ORBIT_PROBES if orbit else 1) / _ORBIT_PROBES
    if not (camera.viewmat or camera.position):
        camera = fill(position=_position(camera, subject, size, turns).tolist())
    if not (camera.K or camera.fov or camera.height):
        camera = fill(height=_ortho_height(camera, subject, size, turns))
    return camera if camera.near else fill(near=_near(camera, subject))


def pivot_of(camera: CameraSpec, subject: Subject) -> Doubles:
    """`look_at`, or else the point of the camera's axis that is nearest to the subject's middle."""
    if camera.look_at:
        return np.array(camera.look_at)
    viewmat = viewmat_of(camera)
    depth = viewmat[2, :3] @ subject.middle + viewmat[2, 3]
    pivot: Doubles = np.linalg.pinv(viewmat[:3, :3]) @ ((0, 0, depth) - viewmat[:3, 3])
    return pivot


def _position(camera: CameraSpec, subject: Subject, size: tuple[int, int], turns: Doubles) -> Doubles:
    """In front, and raised as the subject is flat: level with a wall, and 45 degrees above a floor."""
    look_at, axes = np.array(camera.look_at), upright_axes(camera.up)
    _, tall, deep = np.ptp(axes @ subject.centres.T, axis=1)
    elevation = math.atan2(deep, tall) / 2
    back = math.sin(elevation) * axes[1] + math.cos(elevation) * axes[2]
    distance = _LEAST_DISTANCE * subject.reach(look_at)
    if camera.model != "ortho":
        start, angles = facing(look_at, -back, camera.up), _half_angles(camera, size)[:, None]
        for seen in subject.seen_by(circled(start, look_at, camera.up, turn) for turn in turns):
            needed = np.abs(seen[:2]) / np.tan(angles) + subject.radii / np.sin(angles) - seen[2]
            distance = max(distance, needed.max())
    position: Doubles = look_at + distance * back
    return position


def _half_angles(camera: CameraSpec, size: tuple[int, int]) -> Doubles:
    """How far off the axis the subject may lie, across and down."""
    intrinsics = intrinsics_of(camera, size)
    centre = intrinsics[:2, 2]
    room = np.minimum(centre, size - centre)
    # With the principal point outside the picture, no distance brings the subject in.
    spread = _FILL * np.where(room > 0, room, np.divide(size, 2)) / intrinsics.diagonal()[:2]
    angles: Doubles = np.minimum(spread, _WIDEST) if camera.model == "fisheye" else np.arctan(spread)
    return angles


def _ortho_height(camera: CameraSpec, subject: Subject, size: tuple[int, int], turns: Doubles) -> float:
    start, pivot = viewmat_of(camera), pivot_of(camera, subject)
    as_heights = np.array([[size[1] / size[0]], [1]])
    half = max(
        ((np.abs(seen[:2]) + subject.radii) * as_heights).max()
        for seen in subject.seen_by(circled(start, pivot, camera.up, turn) for turn in turns)
    )
    return 2 * (float(half) or subject.reach(subject.middle)) / _FILL


def _near(camera: CameraSpec, subject: Subject) -> float:
    viewmat = viewmat_of(camera)
    distance = abs(float(viewmat[2, :3] @ pivot_of(camera, subject) + viewmat[2, 3]))
    return _NEAR_SHARE * min(filter(None, [subject.reach(subject.middle), distance, camera.far]))
