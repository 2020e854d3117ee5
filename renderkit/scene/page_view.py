"""A scene's camera and background, as the view with which a page opens."""

import math
import warnings
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from renderkit.geometry.camera_math import (
    PARALLEL_EPS,
    camera_axes,
    camera_position,
    fov_to_span,
    normalize,
    span_to_fov,
    viewmat_scale,
)
from renderkit.geometry.sim3 import Similarity
from renderkit.io.images.profiles import convert_colors
from renderkit.io.page import PageView
from renderkit.io.splats.data import Vector
from renderkit.limits import DEFAULT_FOV
from renderkit.scene.camera_matrices import spec_intrinsics, spec_viewmat
from renderkit.scene.camera_schema import CameraSpec
from renderkit.scene.export import TO_FILE_UP
from renderkit.scene.framing import orbit_pivot
from renderkit.scene.module import Scene, get_background, get_camera, get_color_space

# The widest pinhole that stands in for a fisheye, in degrees.
_MAX_FISHEYE_FOV = 100.0
# A `K` that moves no pixel by more than this fraction of the image from a centred one passes for that.
_INTRINSICS_TOLERANCE = 0.01


def page_view(scene: Scene, to_file: Similarity | None = None) -> PageView:
    """The 3D scene's own view, in the coordinates that `merge_splats` gives with the same `to_file`."""
    camera = get_camera(scene)
    assert camera, "a 2D scene has no camera"
    spec = camera.resolve(scene.size)
    viewmat = spec_viewmat(spec)
    position, (right, down, forward) = camera_position(viewmat), camera_axes(viewmat)
    depth = float((orbit_pivot(spec, camera.bounds) - position) @ forward)
    distance = depth if depth > 0 else camera.bounds.radius(position)  # the subject may lie behind
    look_at = position + distance * forward
    # An orbit has no roll, so its axis is the one nearest to `up` that keeps the image level and upright.
    up = normalize(spec.up)
    up = normalize(up - (up @ right) * right) if -up @ down > PARALLEL_EPS else -down

    unit = 1 / viewmat_scale(viewmat)  # of the lengths in `spec`
    span = scene.size[1] / spec_intrinsics(spec, scene.size)[1, 1]
    fov = span_to_fov(span, fisheye=spec.model == "fisheye")
    if spec.model == "fisheye":
        fov = min(fov, _MAX_FISHEYE_FOV)
    elif spec.model == "ortho":  # the same height at the pivot
        fov = DEFAULT_FOV
        position = look_at - unit * span / fov_to_span(fov, fisheye=False) * forward
    _warn_unless_centered_pinhole(spec, scene.size)
    view = PageView(
        _vector(position),
        _vector(look_at),
        _vector(up),
        fov,
        scene.size[0] / scene.size[1],
        _srgb_background(scene),
    )
    if spec.model != "ortho":
        view = replace(view, near=spec.near and unit * spec.near, far=spec.far and unit * spec.far)
    return transform_view(view, to_file or TO_FILE_UP)


def transform_view(view: PageView, transform: Similarity) -> PageView:
    """The view that shows the transformed splats as this one shows the originals."""
    return replace(
        view,
        position=_vector(transform.apply(view.position)),
        look_at=_vector(transform.apply(view.look_at)),
        up=_vector(transform.rotation_matrix() @ view.up),
        near=view.near and transform.scale * view.near,
        far=view.far and transform.scale * view.far,
    )


def _warn_unless_centered_pinhole(spec: CameraSpec, size: tuple[int, int]) -> None:
    (fx, _, cx), (_, fy, cy), _ = spec_intrinsics(spec, size)
    error = math.hypot(cx / size[0] - 0.5, cy / size[1] - 0.5) + abs(fx / fy - 1) / 2
    if spec.model != "pinhole" or error > _INTRINSICS_TOLERANCE:
        replaced = "`K`" if spec.model == "pinhole" else f"`model: {spec.model}`"
        warnings.warn(
            f"a page has a centred pinhole camera with square pixels, in place of the scene's {replaced}",
            stacklevel=3,
        )


def _srgb_background(scene: Scene) -> Vector:
    """The background as RGB. A transparent one is black."""
    color = np.array(get_background(scene) or [0], np.float32)
    if (profile := get_color_space(scene).profile) and set(color) not in ({0}, {1}):
        color = convert_colors(color, profile)
    return _vector(np.broadcast_to(color, 3).clip(0, 1))


def _vector(values: ArrayLike) -> Vector:
    x, y, z = np.asarray(values, np.float64).tolist()
    return x, y, z
