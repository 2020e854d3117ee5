"""View and intrinsic matrices in float64. A camera has x right, y down and z forward, as in OpenCV."""

import math

import numpy as np
from numpy.typing import ArrayLike

from renderkit.geometry.sim3 import Float64Array, Similarity

# The sine under which two directions are taken to be parallel.
PARALLEL_EPS = 1e-9
# The mean squared sine by which optical axes must spread, in every direction, to have a focus point.
_MIN_AXIS_SPREAD = 0.005


def normalize(vector: ArrayLike) -> Float64Array:
    values = np.asarray(vector, np.float64)
    return values / math.hypot(*values)


def upright_axes(up: ArrayLike) -> Float64Array:
    """An orthonormal basis with rows right, up and front. The front is towards +z, or -y if +z is up."""
    up = normalize(up)
    right = np.cross(up, (0, 0, 1))
    right = normalize(right) if np.linalg.norm(right) > PARALLEL_EPS else np.array([1.0, 0, 0])
    return np.stack([right, up, np.cross(right, up)])


def look_along(position: ArrayLike, forward: Float64Array, up: ArrayLike) -> Float64Array:
    """The view matrix of a camera at `position` that looks along `forward`.

    If `forward` is zero or parallel to `up`, the missing axes are those of a view from the front.
    """
    side, up, front = upright_axes(up)
    forward = normalize(forward) if forward.any() else -front
    right = np.cross(forward, up)
    right = normalize(right) if np.linalg.norm(right) > PARALLEL_EPS else side
    viewmat = np.eye(4)
    viewmat[:3, :3] = right, np.cross(forward, right), forward
    viewmat[:3, 3] = -viewmat[:3, :3] @ np.asarray(position)
    return viewmat


def camera_axes(viewmat: Float64Array) -> Float64Array:
    """The camera's right, down and forward unit vectors in world space, as rows."""
    return np.stack([normalize(row) for row in viewmat[:3, :3]])


def camera_position(viewmat: Float64Array) -> Float64Array:
    """The camera's centre in world space. The view matrix may carry a scale."""
    position: Float64Array = -np.linalg.pinv(viewmat[:3, :3]) @ viewmat[:3, 3]
    return position


def viewmat_scale(viewmat: Float64Array) -> float:
    """The view matrix's uniform scale: camera units per world unit."""
    return float(np.linalg.norm(viewmat[2, :3]))


def camera_coordinates(viewmat: Float64Array, points: Float64Array) -> Float64Array:
    """World points `(N, 3)` in camera space, as rows of x, y and z: `([B,] 3, N)` for `([B,] 4, 4)`."""
    return viewmat[..., :3, :3] @ points.T + viewmat[..., :3, 3:]


def point_depth(viewmat: Float64Array, point: Float64Array) -> float:
    """A world point's z in camera space."""
    return float(viewmat[2, :3] @ point + viewmat[2, 3])


def point_on_optical_axis(viewmat: Float64Array, depth: float) -> Float64Array:
    """The world point that lies at (0, 0, `depth`) in camera space."""
    point: Float64Array = np.linalg.pinv(viewmat[:3, :3]) @ ((0, 0, depth) - viewmat[:3, 3])
    return point


def _rotation_about(pivot: ArrayLike, axis: Float64Array, degrees: float) -> Float64Array:
    """The 4x4 matrix of a rotation about the line through `pivot` along the unit vector `axis`."""
    matrix = Similarity.from_axis_angle(axis, degrees).matrix()
    matrix[:3, 3] = pivot - matrix[:3, :3] @ np.asarray(pivot)
    return matrix


def orbit_viewmat(viewmat: Float64Array, pivot: ArrayLike, up: ArrayLike, revolutions: float) -> Float64Array:
    """The view matrix after orbiting the `up` axis through `pivot`, anticlockwise as seen from above."""
    return viewmat @ _rotation_about(pivot, normalize(up), -360 * revolutions)


def elevate_viewmat(viewmat: Float64Array, pivot: ArrayLike, up: ArrayLike, degrees: float) -> Float64Array:
    """The view matrix after a vertical arc about `pivot`, at whose end the camera looks `degrees` down."""
    (right, _, forward), up = camera_axes(viewmat), normalize(up)
    axis = np.cross(forward, up)
    present = math.degrees(math.atan2(-forward @ up, np.linalg.norm(axis)))
    axis = normalize(axis) if np.linalg.norm(axis) > PARALLEL_EPS else right
    return viewmat @ _rotation_about(pivot, axis, degrees - present)


def fov_to_span(degrees: float, *, fisheye: bool) -> float:
    """The extent of a field of view on the image plane, at a focal length of 1."""
    angle = math.radians(degrees)
    return angle if fisheye else 2 * math.tan(angle / 2)


def span_to_fov(span: float, *, fisheye: bool) -> float:
    """The field of view in degrees that covers `span` on the image plane, at a focal length of 1."""
    return math.degrees(span if fisheye else 2 * math.atan(span / 2))


def centered_intrinsics(size: tuple[int, int], span: float) -> Float64Array:
    """The intrinsic matrix with square pixels and a central principal point, whose height covers `span`."""
    width, height = size
    return np.array([[height / span, 0, width / 2], [0, height / span, height / 2], [0, 0, 1]])


def transform_viewmat(viewmat: Float64Array, transform: Similarity) -> Float64Array:
    """The rigid view matrix that shows points as a rigid `viewmat` shows them after the transform."""
    transformed: Float64Array = viewmat @ transform.matrix()
    transformed[:3] /= transform.scale
    return transformed


def centers_and_forwards(viewmats: Float64Array) -> tuple[Float64Array, Float64Array]:
    """The positions and the optical axes of cameras with rigid `(N, 4, 4)` view matrices."""
    return -np.einsum("nij,ni->nj", viewmats[:, :3, :3], viewmats[:, :3, 3]), viewmats[:, 2, :3]


def focus_point(centers: Float64Array, forwards: Float64Array) -> Float64Array | None:
    """The point nearest to all the optical axes, by least squares. None if they are about parallel."""
    across, centroid = np.eye(3) - forwards[:, :, None] * forwards[:, None], centers.mean(0)
    if np.linalg.eigvalsh(across.mean(0))[0] < _MIN_AXIS_SPREAD:
        return None
    offset = np.linalg.solve(across.sum(0), np.einsum("nij,nj->i", across, centers - centroid))
    point: Float64Array = centroid + offset
    return point


def stereo_neighbors(viewmats: Float64Array, index: int, baseline: float, count: int) -> list[int]:
    """The views that best tell a view's depth: those about `baseline` from it that face the same way."""
    centers, forwards = centers_and_forwards(viewmats)
    baselines = np.linalg.norm(centers - centers[index], axis=1).clip(min=1e-6)
    angles = np.arccos((forwards @ forwards[index]).clip(-1, 1))
    order = np.argsort(np.abs(np.log(baselines / baseline)) + 3 * angles, kind="stable").tolist()
    return [other for other in order if other != index][:count]
