"""Maps the browser's orbit camera to a camera in the scene.

The browser orbits in a space of its own, with z up and the subject at the origin, `HOME_DISTANCE` away. So
its controls feel alike for a molecule and a city, and map coordinates never pass through its float32.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import yaml

from renderkit.geometry.camera_math import camera_axes, camera_position, normalize, span_to_fov
from renderkit.geometry.sim3 import Float64Array, Similarity
from renderkit.scene.camera_matrices import spec_intrinsics, spec_viewmat
from renderkit.scene.camera_schema import MAX_FOV, MIN_FOV, CameraSpec
from renderkit.scene.framing import pivot_of
from renderkit.scene.rig import Rig

HOME_DISTANCE = 3.0
BROWSER_FOV = math.radians(45)
# The height that the browser's camera sees at a distance of 1.
SPREAD = 2 * math.tan(BROWSER_FOV / 2)

# An orbit stays this many radians from its poles, where it would have no azimuth.
_POLE_MARGIN = 1e-3
_MAX_ELEVATION = math.pi / 2 - _POLE_MARGIN
# Positions keep this many digits relative to the camera's distance, which is well under a pixel.
_DIGITS = 6
# Poses are the same if they differ by no more than this fraction of the camera's distance.
_SAME_PLACE = 1e-3


@dataclass(frozen=True)
class Pose:
    """A camera pose in the browser's space."""

    position: Float64Array
    look_at: Float64Array
    wxyz: Float64Array | None = None
    """Its orientation, with x to the right, if the browser has given one."""

    @classmethod
    def home(cls, elevation: float = 0.0) -> "Pose":
        """The initial pose, which looks at the origin from `elevation` radians above the -y axis."""
        return cls(HOME_DISTANCE * np.array([0, -math.cos(elevation), math.sin(elevation)]), np.zeros(3))

    @property
    def distance(self) -> float:
        return math.dist(self.position, self.look_at)

    def direction(self) -> Float64Array:
        """The unit vector from `look_at` to `position`, kept off the poles at the same azimuth."""
        x, y, z = self.position - self.look_at
        azimuth, elevation = math.atan2(y, x), math.atan2(z, math.hypot(x, y))
        if self.wxyz is not None:  # at a pole, the position's lag during a pan swamps x and y
            right = Similarity(quat=tuple(self.wxyz / np.linalg.norm(self.wxyz))).rotation_matrix()[:, 0]
            azimuth = math.atan2(-right[0], right[1])
        elevation = min(max(elevation, -_MAX_ELEVATION), _MAX_ELEVATION)
        level = math.cos(elevation)
        return np.array([level * math.cos(azimuth), level * math.sin(azimuth), math.sin(elevation)])

    def is_near(self, other: "Pose") -> bool:
        shift = max(math.dist(self.position, other.position), math.dist(self.look_at, other.look_at))
        return shift <= _SAME_PLACE * self.distance


@dataclass(frozen=True)
class Stage:
    """The transform from the browser's space to the scene's, with the scene camera's intrinsics."""

    home: Pose
    """The browser pose that maps to the scene's own camera."""
    pivot: Float64Array
    """The world position of the browser's origin."""
    axes: Float64Array
    """The browser's x, y and z axes in world space, as rows."""
    distance: float
    """The distance from the pivot to the scene's own camera."""
    own: CameraSpec
    """The scene's own camera, with every key filled in."""
    span: float
    """Its image's height over its focal length."""
    is_framed: bool
    """Whether the span is an orthographic height that automatic framing chose."""

    @classmethod
    def of(cls, rig: Rig) -> "Stage":
        """The transform whose home pose gives the scene's own camera."""
        camera = rig.resolved(rig.size)
        viewmat = spec_viewmat(camera)
        position = camera_position(viewmat)
        right, down, forward = camera_axes(viewmat)
        ahead = float((pivot_of(camera, rig.subject) - position) @ forward)
        distance = ahead if ahead > 0 else rig.subject.reach(position)  # the subject may lie behind
        # An orbit has no roll, so its axis is the one nearest to `up` that keeps the image level and upright.
        rise, lean = float(-normalize(camera.up) @ down), float(-normalize(camera.up) @ forward)
        elevation = math.atan2(lean, rise) if rise > -_POLE_MARGIN else 0.0
        elevation = min(max(elevation, -_MAX_ELEVATION), _MAX_ELEVATION)
        up = -math.cos(elevation) * down - math.sin(elevation) * forward
        axes = np.stack([right, np.cross(up, right), up])
        span = float(rig.size[1] / spec_intrinsics(camera, rig.size)[1, 1])
        is_framed = camera.model == "ortho" and not (rig.spec.height or rig.spec.K)
        pivot = position + distance * forward
        return cls(Pose.home(elevation), pivot, axes, distance, camera, span, is_framed)

    def with_lens_of(self, other: "Stage", pose: Pose) -> "Stage":
        """A copy with the other's intrinsics and depth range, in which `pose` keeps its position."""
        span = self.span if self.is_framed and other.is_framed else other.span
        stage = replace(self, own=other.own, span=span, is_framed=other.is_framed)
        return replace(stage, pivot=self.pivot + self._pan(pose) - stage._pan(pose))

    @property
    def _height(self) -> float:
        """The world-space height that the home camera sees at the pivot."""
        return self.span if self.own.model == "ortho" else self.span * self.distance

    def _pan(self, pose: Pose) -> Float64Array:
        """The look-at point's offset from the pivot, such that the subject follows a drag."""
        return np.asarray(self._height / (SPREAD * HOME_DISTANCE) * pose.look_at @ self.axes)

    def camera(self, pose: Pose) -> CameraSpec:
        """The scene's camera for a browser pose, with a central principal point.

        Its numbers are rounded, so that a copy as YAML renders the same image.
        """
        own, span, zoom = self.own, self.span, pose.distance / HOME_DISTANCE
        if own.model == "ortho":  # it zooms by its height, as a dolly would only clip the subject
            lens, distance = {"height": span * zoom}, self.distance
        else:
            fov = own.fov or span_to_fov(span, fisheye=own.model == "fisheye")
            lens, distance = {"fov": min(max(fov, MIN_FOV), MAX_FOV)}, zoom * self.distance
        look_at, direction = self.pivot + self._pan(pose), pose.direction()
        position = look_at + distance * direction @ self.axes
        # Near a pole the azimuth rests on a small offset from the axis, which needs more digits.
        digits = _DIGITS - round(math.log10(math.hypot(*direction[:2])))
        places = digits - math.ceil(math.log10(min(distance, self._height * zoom)))
        lengths = {**lens, "near": own.near, "far": own.far, "blend_range": own.blend_range}
        block: dict[str, Any] = {
            "position": _rounded(position, places),
            "look_at": _rounded(look_at, places),
            "up": _rounded(self.axes[2], digits),
            "model": own.model,
            **{key: float(f"{value:.{_DIGITS}g}") for key, value in lengths.items() if value},
        }
        return CameraSpec.model_construct(**block)


def _rounded(values: Float64Array, places: int) -> list[float]:
    return [round(value, places) + 0.0 for value in values.tolist()]  # the sum has no negative zero


def as_yaml(camera: CameraSpec) -> str:
    """The camera as the `camera` block of a scene file."""
    block = camera.model_dump(mode="json", exclude_defaults=True)
    return yaml.safe_dump({"camera": block}, sort_keys=False, default_flow_style=None, width=math.inf)
