"""The coordinates that a capture is trained in: upright, with the subject at the origin and one unit away.

They follow from the cameras and the capture's own points, in float64. So one set of rates serves any
capture, and map coordinates lose nothing in float32.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from renderkit.fitting.capture.plates import Plate
from renderkit.geometry.camera_math import normalize, span_to_fov
from renderkit.geometry.sim3 import Float64Array, Similarity
from renderkit.scene.camera_schema import MAX_FOV, MIN_FOV

_X, _Y, _Z = np.eye(3)
# The mean squared sine by which the cameras' axes must spread, in every direction, to have a meeting point.
_LEAST_SPREAD = 0.005
# Where the axes meet counts as the subject only within these multiples of the points' depth.
_PLAUSIBLE = 0.1, 3.0
# Cameras that are this near each other, over their distance from the origin, are in one spot.
_ROUNDING = 1e-9
# A photo whose principal point is further than this fraction of a side from its centre is an off-axis crop.
_MAX_OFF_CENTRE = 0.25
_POINT_PROBES, _CAMERA_PROBES = 4000, 64
# People hold a camera level, but tilt it. So the pictures' own up is only a hint, with this weight.
_UP_HINT = 0.02
# The cosine within which a camera looks at the origin. An orbit from any other turns about a point this near.
_FACING, _PIVOT_AHEAD = 0.85, 0.1
# In degrees: photos with no wider gap between them go all round, and any capture bears the least swing.
_WIDEST_GAP, _LEAST_SWING = 90, 10


@dataclass(frozen=True)
class Site:
    to_capture: Similarity

    @classmethod
    def of(
        cls,
        plates: Sequence[Plate],
        points: Float64Array | None,
        measure: Callable[[Sequence[Plate], "Site"], float],
    ) -> "Site":
        """`measure` is asked for the subject's depth in a trial site, if neither points nor axes tell it."""
        centres, forwards = centres_and_forwards(np.stack([_aimed_viewmat(plate) for plate in plates]))
        reach = float(np.linalg.norm(centres - centres.mean(0), axis=1).max())
        in_one_spot = reach <= _ROUNDING * np.abs(centres).max()
        focus = None if in_one_spot else _meeting_point(centres, forwards)
        ahead = 0.0 if focus is None else float(np.median(((focus - centres) * forwards).sum(1)))
        depth = None if points is None else _depth_of(points, plates)
        if depth is None and in_one_spot:
            depth = 1.0
        elif depth is None and ahead > _PLAUSIBLE[0] * reach:
            depth = ahead
        elif depth is None:
            depth = reach * measure(
                plates, cls(Similarity(reach, translation=tuple(centres.mean(0).tolist())))
            )
        if focus is None or not _PLAUSIBLE[0] < ahead / depth < _PLAUSIBLE[1]:
            focus = centres.mean(0) + depth * forwards.mean(0)
        level = _turn(_Y, _up(plates), _X)
        front = -level.inverse().apply(forwards.mean(0)) * (1, 0, 1)
        return cls(Similarity(depth, level.compose(_turn(_Z, front, _Y)).quat, tuple(focus.tolist())))

    def viewmat(self, of_capture: Float64Array) -> Float64Array:
        return _seeing(of_capture, self.to_capture)

    def viewmat_in_capture(self, viewmat: Float64Array) -> Float64Array:
        return _seeing(viewmat, self.to_capture.inverse())

    def lookout(self, plates: Sequence[Plate]) -> tuple[dict[str, Any], tuple[int, int]]:
        """A level camera's block and its picture's size, at the photo that best shows the subject."""
        plates = [plate for plate in plates if plate.shot.face not in ("up", "down")] or plates
        centres, forwards = centres_and_forwards(
            np.stack([self.viewmat(_aimed_viewmat(one)) for one in plates])
        )
        facing = -(centres * forwards).sum(1) / np.linalg.norm(centres, axis=1).clip(min=1e-9)
        best = int((2 * facing + forwards @ forwards.mean(0)).argmax())
        lens, position = plates[best].lens, centres[best]
        look_at = np.zeros(3) if facing[best] > _FACING else position + _PIVOT_AHEAD * forwards[best]
        (width, height), focal = (lens.size[::-1], lens.fx) if plates[best].up[0] else (lens.size, lens.fy)
        fov = min(max(span_to_fov(height / focal, fisheye=lens.model == "fisheye"), MIN_FOV), MAX_FOV - 1)
        block = {"model": lens.model, "position": position.tolist(), "look_at": look_at.tolist(), "fov": fov}
        return block, (width, height)

    def swing(self, plates: Sequence[Plate]) -> int | None:
        """The degrees, centred on the lookout, that have photos. None if they go round, or face outwards."""
        lookout, _ = self.lookout(plates)
        centres, _ = centres_and_forwards(np.stack([self.viewmat(one.shot.viewmat) for one in plates]))
        x, _, z = np.vstack([lookout["position"], centres]).T
        bearings = np.degrees(np.arctan2(x, z))
        stops = np.append(np.sort((bearings - bearings[0]) % 360), 360)
        gaps = np.flatnonzero(np.diff(stops) > _WIDEST_GAP)
        if any(lookout["look_at"]) or not len(gaps) or any(plate.shot.face for plate in plates):
            return None
        return max(round(2 * min(stops[gaps[0]], 360 - stops[gaps[-1] + 1])), _LEAST_SWING)


def _aimed_viewmat(plate: Plate) -> Float64Array:
    """Its view matrix, which for an off-axis crop is rotated to look through the centre of the photo."""
    lens = plate.lens
    offset = np.divide(lens.size, 2) - (lens.cx, lens.cy)
    if (np.abs(offset) <= np.multiply(lens.size, _MAX_OFF_CENTRE)).all():
        return plate.shot.viewmat
    x, y = offset / (lens.fx, lens.fy)
    radius = math.hypot(x, y)
    angle = radius if lens.model == "fisheye" else math.atan(radius)
    return (
        Similarity.from_axis_angle(normalize([y, -x, 0]), math.degrees(angle)).matrix() @ plate.shot.viewmat
    )


def _seeing(viewmat: Float64Array, move: Similarity) -> Float64Array:
    """The rigid view matrix that shows points as this one shows them after the move."""
    moved: Float64Array = viewmat @ move.matrix()
    moved[:3] /= move.scale
    return moved


def _turn(start: Float64Array, end: Float64Array, fallback: Float64Array) -> Similarity:
    """The shortest from one direction to another, which is about `fallback` if they lie on one line."""
    axis = np.cross(start, end)
    degrees = math.degrees(math.atan2(np.linalg.norm(axis), start @ end))
    return Similarity.from_axis_angle(normalize(axis) if axis.any() else fallback, degrees)


def centres_and_forwards(viewmats: Float64Array) -> tuple[Float64Array, Float64Array]:
    return -np.einsum("nij,ni->nj", viewmats[:, :3, :3], viewmats[:, :3, 3]), viewmats[:, 2, :3]


def _meeting_point(centres: Float64Array, forwards: Float64Array) -> Float64Array | None:
    """The nearest to all the axes, by least squares."""
    across, middle = np.eye(3) - forwards[:, :, None] * forwards[:, None], centres.mean(0)
    if np.linalg.eigvalsh(across.mean(0))[0] < _LEAST_SPREAD:
        return None
    point: Float64Array = middle + np.linalg.solve(
        across.sum(0), np.einsum("nij,nj->i", across, centres - middle)
    )
    return point


def _depth_of(points: Float64Array, plates: Sequence[Plate]) -> float | None:
    """The median over the cameras of the median over the points that each has in view."""
    points, depths = points[:: len(points) // _POINT_PROBES + 1], []
    for plate in plates[:: len(plates) // _CAMERA_PROBES + 1]:
        viewmat, lens = _aimed_viewmat(plate), plate.lens
        with np.errstate(over="ignore", invalid="ignore"):  # a point that overflows is out of view
            x, y, z = (points @ viewmat[:3, :3].T + viewmat[:3, 3]).T
            seen = (2 * lens.fx * np.abs(x) < lens.size[0] * z) & (2 * lens.fy * np.abs(y) < lens.size[1] * z)
        if seen.any():
            depths.append(np.median(z[seen]))
    return float(np.median(depths)) if depths else None


def _up(plates: Sequence[Plate]) -> Float64Array:
    """The direction that is most nearly square to the photos' horizontals."""
    axes = np.stack([plate.shot.viewmat[:3, :3] for plate in plates])
    x, y = np.array([plate.up for plate in plates]).T[..., None]
    ups, rights = x * axes[:, 0] + y * axes[:, 1], x * axes[:, 1] - y * axes[:, 0]
    hint = (ups - _UP_HINT * axes[:, 2]).mean(0)  # photos from straight above look down
    hint = normalize(hint) if hint.any() else ups[0]
    up: Float64Array = np.linalg.eigh(rights.T @ rights / len(plates) - _UP_HINT * np.outer(hint, hint))[1][
        :, 0
    ]
    return up if up @ hint > 0 else -up
