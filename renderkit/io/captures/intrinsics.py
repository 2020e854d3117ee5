"""Camera intrinsics, lens distortion models, and undistortion maps."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from renderkit.errors import InputError

FloatArray = NDArray[np.floating[Any]]

EQUIRECTANGULAR, EQUAL_AREA = "equirectangular", "equal-area cylindrical"

_MAX_PINHOLE_ANGLE = math.radians(87)
_RADIUS_SAMPLES, _EDGE_SAMPLES = 4096, 129
_MIN_ZOOM, _MAX_ZOOM = 1 / 16, 16.0
_MAX_PARAM = 1e12


@dataclass(frozen=True)
class Intrinsics:
    """A camera's intrinsics and distortion coefficients.

    A ray at an angle `a` to the optical axis projects to the radius `tan a` in a pinhole, and `a` in a
    fisheye. It is distorted there as in OpenCV, and then scaled by the focal lengths. A panorama has no
    distortion, and its focal lengths scale the longitude and the latitude, or for equal areas the latitude's
    sine.
    """

    size: tuple[int, int]
    """Width and height."""
    fx: float
    fy: float
    cx: float
    """The principal point's x in pixels, whose centres are at +0.5."""
    cy: float
    model: str = "pinhole"
    """`pinhole`, `fisheye`, `ortho`, or for a panorama `EQUIRECTANGULAR` or `EQUAL_AREA`."""
    radial: tuple[float, ...] = ()
    """The parameters of `radial_model`. A polynomial multiplies the radius by `1 + radial[0] r² + ...`."""
    rational: tuple[float, ...] = ()
    """The coefficients of a polynomial of the same form that divides the radius: OpenCV's k4, k5 and k6."""
    tangential: tuple[float, float] = (0.0, 0.0)
    """OpenCV's p1 and p2."""
    prism: tuple[float, float, float, float] = (0.0, 0.0, 0.0, 0.0)
    """OpenCV's thin-prism s1 to s4: the coefficients of r² and r⁴ that are added to x, and then to y."""
    radial_first: bool = False
    """Whether `tangential` and `prism` act on the radially distorted point, as in Fisheye624."""
    radial_model: Literal["polynomial", "fov", "division", "unified"] = "polynomial"
    """A polynomial, or COLMAP's FOV (ω), DIVISION (k) or EUCM (alpha, beta)."""

    @property
    def distorted(self) -> bool:
        return self.radial_model != "polynomial" or any(self._coefficients)

    @property
    def is_panorama(self) -> bool:
        return self.model in (EQUIRECTANGULAR, EQUAL_AREA)

    @property
    def _coefficients(self) -> tuple[float, ...]:
        return *self.radial, *self.rational, *self.tangential, *self.prism

    def validation_error(self) -> str | None:
        """Why the parameters are invalid, as after a calibration that diverged; `None` if they are valid."""
        params = self.fx, self.fy, self.cx, self.cy, *self._coefficients
        if not all(abs(value) < _MAX_PARAM for value in params):
            return f"a parameter is NaN or beyond ±{_MAX_PARAM:g}"
        if min(self.fx, self.fy) < 1 / _MAX_PARAM:
            return f"focal lengths must be positive, got {self.fx:g} and {self.fy:g}"
        return None

    def matrix(self) -> NDArray[np.float64]:
        """The intrinsic matrix K, `(3, 3)`."""
        return np.array([[self.fx, 0, self.cx], [0, self.fy, self.cy], [0, 0, 1]], np.float64)

    def resize(self, size: tuple[int, int]) -> "Intrinsics":
        """The intrinsics of the same image resampled to `size`."""
        x, y = size[0] / self.size[0], size[1] / self.size[1]
        return replace(self, size=size, fx=self.fx * x, fy=self.fy * y, cx=self.cx * x, cy=self.cy * y)

    def distort_to_pixels(self, x: FloatArray, y: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Distorts normalised image coordinates, and returns their pixel coordinates in the photo."""
        r2 = x * x + y * y
        factor = self._radial_factor(r2)
        u, v = x * factor, y * factor
        if self.radial_first:
            x, y, r2 = u, v, u * u + v * v
        if any(self.tangential):
            p1, p2 = self.tangential
            shear = 2 * p2 * x + 2 * p1 * y
            u, v = u + x * shear + p2 * r2, v + y * shear + p1 * r2
        if any(self.prism):
            s1, s2, s3, s4 = self.prism
            u, v = u + (s1 + s2 * r2) * r2, v + (s3 + s4 * r2) * r2
        return u * self.fx + self.cx, v * self.fy + self.cy

    def fov_mask(self, angle: float) -> NDArray[np.bool_]:
        """`(H, W)`, a mask of an undistorted fisheye's pixels within `angle` radians of the optical axis."""
        x = (np.arange(self.size[0]) + 0.5 - self.cx) / self.fx
        y = (np.arange(self.size[1])[:, None] + 0.5 - self.cy) / self.fy
        inside: NDArray[np.bool_] = x * x + y * y < angle**2
        return inside

    def undistorted(self) -> "Intrinsics":
        """The intrinsics that `undistort` gives, without its map."""
        if not (self.distorted and self.model == "pinhole"):
            return Intrinsics(self.size, self.fx, self.fy, self.cx, self.cy, self.model)
        with np.errstate(all="ignore"):
            return self._inscribed_pinhole(self._monotonic_radii())

    def undistort(self) -> tuple["Intrinsics", NDArray[np.float32] | None]:
        """The undistorted intrinsics, and an `(H, W, 2)` map from their pixels to x and y in the photo.

        The map is `None` if there is no distortion. A pinhole's focal lengths and principal point are
        adjusted until every pixel maps between the centres of the photo's outer pixels. A fisheye keeps its
        matrix, and a pixel with no source maps to NaN.
        """
        if not self.distorted:
            return self, None
        width, height = self.size
        with np.errstate(all="ignore"):
            undistorted = self.undistorted()
            x = ((np.arange(width) + 0.5 - undistorted.cx) / undistorted.fx).astype(np.float32)
            y = ((np.arange(height) + 0.5 - undistorted.cy) / undistorted.fy).astype(np.float32)[:, None]
            u, v = self.distort_to_pixels(x, y)
            if self.model == "pinhole":  # only rounding is clipped
                u, v = u.clip(0.5, width - 0.5), v.clip(0.5, height - 0.5)
            remap = np.stack([u, v], 2, dtype=np.float32)
            if self.model == "fisheye":
                valid = x * x + y * y <= self._monotonic_radii()[-1] ** 2
                valid &= (u >= 0) & (u <= width) & (v >= 0) & (v <= height)
                remap[~valid] = np.nan
        return undistorted, remap

    def _radial_factor(self, r2: FloatArray) -> FloatArray:
        """The ratio of the distorted radius to the undistorted one, whose square is `r2`."""
        if self.radial_model != "polynomial":
            return _RADIAL_FACTORS[self.radial_model](np.sqrt(np.maximum(r2, 1e-20)), *self.radial)
        factor = _polynomial(self.radial, r2)
        return factor / _polynomial(self.rational, r2) if any(self.rational) else factor

    def _monotonic_radii(self) -> FloatArray:
        """Undistorted radii from 0 to where the distortion stops being monotonic. It is invalid beyond."""
        radii: FloatArray = np.linspace(
            0, math.pi if self.model == "fisheye" else _MAX_PINHOLE_ANGLE, _RADIUS_SAMPLES
        )
        if self.model == "pinhole":
            radii = np.tan(radii)
        increasing = np.diff(radii * self._radial_factor(radii * radii)) > 0
        return radii if increasing.all() else radii[: increasing.argmin() + 1]

    def _inscribed_pinhole(self, radii: FloatArray) -> "Intrinsics":
        """The undistorted pinhole with the widest view that samples nothing outside the photo."""
        size, focal = np.array(self.size), np.array([self.fx, self.fy])
        margin = np.where(size > 1, 0.5, 0)
        along = np.linspace(0, 1, _EDGE_SAMPLES)
        zeros, ones = np.zeros_like(along), np.ones_like(along)
        outline = np.array([[*along, *along, *zeros, *ones], [*zeros, *ones, *along, *along]])

        def fits(box: FloatArray) -> bool:
            x, y = box[0, :, None] + (box[1] - box[0])[:, None] * outline
            pixels = np.stack(self.distort_to_pixels(x, y), 1)
            inside = (pixels >= margin) & (pixels <= size - margin)
            return bool(inside.all() and (x * x + y * y).max() <= radii[-1] ** 2)

        center = (size / 2 - (self.cx, self.cy)) / focal
        if radius := np.hypot(*center):
            center *= np.interp(radius, radii * self._radial_factor(radii * radii), radii) / radius
        half_extent = np.array([[-0.5], [0.5]]) * size / focal
        if not fits(center + _MIN_ZOOM * half_extent):
            raise InputError(
                f"the lens distortion {self.radial + self.rational + self.tangential} folds over in the "
                "middle of the photo, so it cannot be taken out; calibrate the camera again"
            )
        low, high = _largest_box(fits, center, half_extent)
        focal = (size - 2 * margin) / (high - low)
        return Intrinsics(self.size, *focal.tolist(), *(margin - low * focal).tolist())


def _polynomial(coefficients: tuple[float, ...], r2: FloatArray) -> FloatArray:
    """Evaluates `1 + c[0] r² + c[1] r⁴ + ...` by Horner's rule."""
    total = np.zeros_like(r2)
    for value in reversed(coefficients):
        total += value
        total *= r2
    return total + 1


def _fov_factor(radius: FloatArray, omega: float) -> FloatArray:
    """The field-of-view model of Devernay and Faugeras (2001)."""
    omega = max(abs(omega), 1e-6)
    return np.asarray(np.arctan(2 * math.tan(omega / 2) * radius) / (omega * radius))


def _division_factor(radius: FloatArray, k: float) -> FloatArray:
    """The division model of Fitzgibbon (2001), in which the undistorted radius is d / (1 + k d²)."""
    return np.asarray(2 / (1 + np.sqrt(1 - 4 * k * radius * radius)))


def _unified_factor(angle: FloatArray, alpha: float, beta: float) -> FloatArray:
    """The enhanced unified model of Khomutenko, Garcia and Martinet (2016)."""
    sine, cosine = np.sin(angle), np.cos(angle)
    depth: FloatArray = alpha * np.sqrt(beta * sine * sine + cosine * cosine) + (1 - alpha) * cosine
    return np.asarray(sine / angle / depth)


_RADIAL_FACTORS: dict[str, Callable[..., FloatArray]] = {
    "fov": _fov_factor,
    "division": _division_factor,
    "unified": _unified_factor,
}


def covered_fraction(remap: NDArray[np.float32]) -> float:
    """The fraction of the photo's area that a map from `Intrinsics.undistort` samples."""
    if min(remap.shape[:2]) < 2:
        return 1.0
    step_x, step_y = np.diff(remap[:-1], axis=1), np.diff(remap[:, :-1], axis=0)
    areas = np.abs(step_x[..., 0] * step_y[..., 1] - step_x[..., 1] * step_y[..., 0])
    return float(np.nansum(areas, dtype=np.float64)) / areas.size


def _largest_box(
    fits: Callable[[FloatArray], bool], center: FloatArray, half_extent: FloatArray
) -> FloatArray:
    """The minimum and maximum corners of a large box that `fits`.

    A uniform scale of `half_extent` is found by bisection, and then each side is moved out greedily.
    """
    low, high = _MIN_ZOOM, _MAX_ZOOM
    while high - low > 1e-4:
        zoom = (low + high) / 2
        low, high = (zoom, high) if fits(center + zoom * half_extent) else (low, zoom)
    box = center + low * half_extent
    sides = np.eye(4).reshape(4, 2, 2) * [[-1], [1]]
    for step in 4.0 ** -np.arange(3, 8):
        movable = list(sides)
        while movable:
            side = movable.pop(0)
            if fits(grown := box + step * side * (box[1] - box[0])):
                box = grown
                movable.append(side)
    return box
