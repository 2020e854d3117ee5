"""Maps the browser's orbit camera to a camera in the scene.

The browser orbits in a space of its own, with z up and the subject at the origin, `HOME_DISTANCE` away. So
its controls feel alike for a molecule and a city, and map coordinates never pass through its float32.
"""

import copy
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import yaml

from renderkit.geometry.camera_math import camera_axes, camera_position, normalize, span_to_fov
from renderkit.geometry.sim3 import Float64Array, Similarity
from renderkit.reconstruct.run_cameras import RunCamera
from renderkit.scene.camera import SceneCamera
from renderkit.scene.camera_matrices import spec_intrinsics, spec_viewmat
from renderkit.scene.camera_schema import MAX_FOV, MIN_FOV, CameraSpec
from renderkit.scene.framing import orbit_pivot

HOME_DISTANCE = 3.0
BROWSER_FOV = math.radians(45)
# The height that the browser's camera then sees at a distance of 1.
BROWSER_SPAN = 2 * math.tan(BROWSER_FOV / 2)
# It takes the field of view of a pinhole within these, in radians. Beyond them its keys would feel wrong.
_MIN_MATCHED_FOV, _MAX_MATCHED_FOV = math.radians(5), math.radians(140)

# An orbit stays this many radians from its poles, where it would have no azimuth.
_POLE_MARGIN = 1e-3
_MAX_ELEVATION = math.pi / 2 - _POLE_MARGIN
# Positions keep this many digits relative to the camera's distance, which is well under a pixel.
_DIGITS = 6
# Poses are the same if they differ by no more than this fraction of the camera's distance.
_POSE_TOLERANCE = 1e-3


@dataclass(frozen=True)
class BrowserPose:
    """A camera pose in the browser's space."""

    position: Float64Array
    look_at: Float64Array
    wxyz: Float64Array | None = None
    """Its orientation, with x to the right, if the browser has given one."""

    @classmethod
    def home(cls, elevation: float = 0.0) -> "BrowserPose":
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
        horizontal = math.cos(elevation)
        return np.array([horizontal * math.cos(azimuth), horizontal * math.sin(azimuth), math.sin(elevation)])

    def is_close(self, other: "BrowserPose") -> bool:
        difference = max(math.dist(self.position, other.position), math.dist(self.look_at, other.look_at))
        return difference <= _POSE_TOLERANCE * self.distance


@dataclass(frozen=True)
class ViewerTransform:
    """The transform from the browser's space to the scene's, with the scene camera's intrinsics."""

    home: BrowserPose
    """The browser pose that maps to the scene's own camera."""
    pivot: Float64Array
    """The world position of the browser's origin."""
    axes: Float64Array
    """The browser's x, y and z axes in world space, as rows."""
    distance: float
    """The distance from the pivot to the scene's own camera."""
    spec: CameraSpec
    """The scene's own camera, with every key filled in."""
    span: float
    """Its image's height over its focal length."""
    is_auto_height: bool
    """Whether the span is an orthographic height that automatic framing chose."""

    @classmethod
    def from_camera(cls, scene_camera: SceneCamera) -> "ViewerTransform":
        """The transform whose home pose gives the scene's own camera."""
        camera = scene_camera.resolve(scene_camera.size)
        viewmat = spec_viewmat(camera)
        position = camera_position(viewmat)
        right, down, forward = camera_axes(viewmat)
        depth = float((orbit_pivot(camera, scene_camera.bounds) - position) @ forward)
        distance = depth if depth > 0 else scene_camera.bounds.radius(position)  # the subject may lie behind
        # An orbit has no roll, so its axis is the one nearest to `up` that keeps the image level and upright.
        upward, backward = float(-normalize(camera.up) @ down), float(-normalize(camera.up) @ forward)
        elevation = math.atan2(backward, upward) if upward > -_POLE_MARGIN else 0.0
        elevation = min(max(elevation, -_MAX_ELEVATION), _MAX_ELEVATION)
        up = -math.cos(elevation) * down - math.sin(elevation) * forward
        axes = np.stack([right, np.cross(up, right), up])
        span = float(scene_camera.size[1] / spec_intrinsics(camera, scene_camera.size)[1, 1])
        is_auto_height = camera.model == "ortho" and not (scene_camera.spec.height or scene_camera.spec.K)
        pivot = position + distance * forward
        return cls(BrowserPose.home(elevation), pivot, axes, distance, camera, span, is_auto_height)

    def at_photo(self, scene_camera: SceneCamera, photo: RunCamera) -> "ViewerTransform":
        """The transform whose home pose gives a photo's camera, with a pivot as far from it as this one."""
        pose = {"viewmat": photo.viewmat.tolist(), "look_at": self.pivot.tolist(), "up": self.spec.up}
        intrinsics = {
            "model": photo.model,
            "K": photo.K.tolist(),
            "near": self.spec.near,
            "far": self.spec.far,
        }
        moved = copy.copy(scene_camera)  # which keeps the bounds that it has measured
        moved.spec, moved.size = CameraSpec().model_copy(update=pose | intrinsics), photo.size
        return self.from_camera(moved)

    @property
    def _matched_fov(self) -> float | None:
        fov = 2 * math.atan(self.span / 2)
        return fov if self.spec.model == "pinhole" and _MIN_MATCHED_FOV <= fov <= _MAX_MATCHED_FOV else None

    @property
    def browser_fov(self) -> float:
        """The vertical field of view that the browser's camera must have, in radians."""
        return self._matched_fov or BROWSER_FOV

    @property
    def to_browser(self) -> Similarity | None:
        """The transform under which the browser draws a point where the image has it, if there is one."""
        if not self._matched_fov:
            return None
        matrix = np.eye(4)
        matrix[:3, :3], matrix[:3, 3] = self.distance / HOME_DISTANCE * self.axes.T, self.pivot
        return Similarity.from_matrix(matrix).inverse()

    def with_intrinsics(self, other: "ViewerTransform", pose: BrowserPose) -> "ViewerTransform":
        """A copy with the other's intrinsics and depth range, in which `pose` keeps its position."""
        span = self.span if self.is_auto_height and other.is_auto_height else other.span
        transform = replace(self, spec=other.spec, span=span, is_auto_height=other.is_auto_height)
        return replace(transform, pivot=self.pivot + self._pan_offset(pose) - transform._pan_offset(pose))

    @property
    def height(self) -> float:
        """The world-space height that the home camera sees at the pivot."""
        return self.span if self.spec.model == "ortho" else self.span * self.distance

    def _pan_offset(self, pose: BrowserPose) -> Float64Array:
        """The look-at point's offset from the pivot, such that the subject follows a drag."""
        browser_height = 2 * math.tan(self.browser_fov / 2) * HOME_DISTANCE
        return np.asarray(self.height / browser_height * pose.look_at @ self.axes)

    def camera(self, pose: BrowserPose) -> CameraSpec:
        """The scene's camera for a browser pose, with a central principal point.

        Its numbers are rounded, so that a copy as YAML renders the same image.
        """
        spec, span, zoom = self.spec, self.span, pose.distance / HOME_DISTANCE
        if spec.model == "ortho":  # it zooms by its height, as a dolly would only clip the subject
            intrinsics, distance = {"height": span * zoom}, self.distance
        else:
            fov = spec.fov or span_to_fov(span, fisheye=spec.model == "fisheye")
            intrinsics, distance = {"fov": min(max(fov, MIN_FOV), MAX_FOV)}, zoom * self.distance
        look_at, direction = self.pivot + self._pan_offset(pose), pose.direction()
        position = look_at + distance * direction @ self.axes
        # Near a pole the azimuth rests on a small offset from the axis, which needs more digits.
        digits = _DIGITS - round(math.log10(math.hypot(*direction[:2])))
        decimals = digits - math.ceil(math.log10(min(distance, self.height * zoom)))
        lengths = {**intrinsics, "near": spec.near, "far": spec.far, "blend_range": spec.blend_range}
        block: dict[str, Any] = {
            "position": _round_vector(position, decimals),
            "look_at": _round_vector(look_at, decimals),
            "up": _round_vector(self.axes[2], digits),
            "model": spec.model,
            "swing": spec.swing,
            **{key: float(f"{value:.{_DIGITS}g}") for key, value in lengths.items() if value},
        }
        return CameraSpec.model_construct(**block)


def _round_vector(values: Float64Array, decimals: int) -> list[float]:
    return [round(value, decimals) + 0.0 for value in values.tolist()]  # the sum has no negative zero


def camera_yaml(camera: CameraSpec) -> str:
    """The camera as the `camera` block of a scene file."""
    block = camera.model_dump(mode="json", exclude_defaults=True)
    return yaml.safe_dump({"camera": block}, sort_keys=False, default_flow_style=None, width=math.inf)
