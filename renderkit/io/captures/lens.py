"""Camera intrinsics, lens distortion models, and undistortion maps."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from renderkit.errors import InputError

Values = NDArray[np.floating[Any]]

EQUIRECTANGULAR, EQUAL_AREA = "equirectangular", "equal-area cylindrical"

_WIDEST_PINHOLE = math.radians(87)
_RADII, _SIDE_PROBES = 4096, 129
_LEAST_ZOOM, _MOST_ZOOM = 1 / 16, 16.0
_LARGEST_TERM = 1e12


@dataclass(frozen=True)
class Lens:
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
    """`pinhole`, `fisheye`, or for a panorama `EQUIRECTANGULAR` or `EQUAL_AREA`."""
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
    curve: Literal["polynomial", "fov", "division", "unified"] = "polynomial"
    """A polynomial, or COLMAP's FOV (ω), DIVISION (k) or EUCM (alpha, beta)."""

    @property
    def distorted(self) -> bool:
        return self.curve != "polynomial" or any(self._terms)

    @property
    def is_panorama(self) -> bool:
        return self.model in (EQUIRECTANGULAR, EQUAL_AREA)

    @property
    def _terms(self) -> tuple[float, ...]:
        return *self.radial, *self.rational, *self.tangential, *self.prism

    def problem(self) -> str | None:
        """Why the parameters are invalid, as after a calibration that diverged; `None` if they are valid."""
        if not all(abs(term) < _LARGEST_TERM for term in (self.fx, self.fy, self.cx, self.cy, *self._terms)):
            return f"a parameter is NaN or beyond ±{_LARGEST_TERM:g}"
        if min(self.fx, self.fy) < 1 / _LARGEST_TERM:
            return f"focal lengths must be positive, got {self.fx:g} and {self.fy:g}"
        return None

    def matrix(self) -> NDArray[np.float64]:
        """The intrinsic matrix K, `(3, 3)`."""
        return np.array([[self.fx, 0, self.cx], [0, self.fy, self.cy], [0, 0, 1]], np.float64)

    def resized(self, size: tuple[int, int]) -> "Lens":
        """The intrinsics of the same image resampled to `size`."""
        x, y = size[0] / self.size[0], size[1] / self.size[1]
        return replace(self, size=size, fx=self.fx * x, fy=self.fy * y, cx=self.cx * x, cy=self.cy * y)

    def pixels(self, x: Values, y: Values) -> tuple[Values, Values]:
        """Distorts normalised image coordinates, and returns their pixel coordinates in the photo."""
        squared = x * x + y * y
        gain = self._gain(squared)
        u, v = x * gain, y * gain
        if self.radial_first:
            x, y, squared = u, v, u * u + v * v
        if any(self.tangential):
            p1, p2 = self.tangential
            shear = 2 * p2 * x + 2 * p1 * y
            u, v = u + x * shear + p2 * squared, v + y * shear + p1 * squared
        if any(self.prism):
            s1, s2, s3, s4 = self.prism
            u, v = u + (s1 + s2 * squared) * squared, v + (s3 + s4 * squared) * squared
        return u * self.fx + self.cx, v * self.fy + self.cy

    def within(self, angle: float) -> NDArray[np.bool_]:
        """`(H, W)`, a mask of an undistorted fisheye's pixels within `angle` radians of the optical axis."""
        x = (np.arange(self.size[0]) + 0.5 - self.cx) / self.fx
        y = (np.arange(self.size[1])[:, None] + 0.5 - self.cy) / self.fy
        inside: NDArray[np.bool_] = x * x + y * y < angle**2
        return inside

    def straightened(self) -> tuple["Lens", NDArray[np.float32] | None]:
        """The undistorted intrinsics, and an `(H, W, 2)` map from their pixels to x and y in the photo.

        The map is `None` if there is no distortion. A pinhole's focal lengths and principal point are
        adjusted until every pixel maps between the centres of the photo's outer pixels. A fisheye keeps its
        matrix, and a pixel with no source maps to NaN.
        """
        if not self.distorted:
            return self, None
        width, height = self.size
        with np.errstate(all="ignore"):
            radii = self._unfolded_radii()
            straight = Lens(self.size, self.fx, self.fy, self.cx, self.cy, self.model)
            if self.model == "pinhole":
                straight = self._inscribed(radii)
            x = ((np.arange(width) + 0.5 - straight.cx) / straight.fx).astype(np.float32)
            y = ((np.arange(height) + 0.5 - straight.cy) / straight.fy).astype(np.float32)[:, None]
            u, v = self.pixels(x, y)
            if self.model == "pinhole":  # only rounding is clipped
                u, v = u.clip(0.5, width - 0.5), v.clip(0.5, height - 0.5)
            sources = np.stack([u, v], 2, dtype=np.float32)
            if self.model == "fisheye":
                seen = (x * x + y * y <= radii[-1] ** 2) & (u >= 0) & (u <= width) & (v >= 0) & (v <= height)
                sources[~seen] = np.nan
        return straight, sources

    def _gain(self, squared: Values) -> Values:
        """The ratio of the distorted radius to the undistorted one, whose square is `r2`."""
        if self.curve != "polynomial":
            return _CURVES[self.curve](np.sqrt(np.maximum(squared, 1e-20)), *self.radial)
        gain = _polynomial(self.radial, squared)
        return gain / _polynomial(self.rational, squared) if any(self.rational) else gain

    def _unfolded_radii(self) -> Values:
        """Undistorted radii from 0 to where the distortion stops being monotonic, and so valid."""
        radii: Values = np.linspace(0, math.pi if self.model == "fisheye" else _WIDEST_PINHOLE, _RADII)
        if self.model == "pinhole":
            radii = np.tan(radii)
        rising = np.diff(radii * self._gain(radii * radii)) > 0
        return radii if rising.all() else radii[: rising.argmin() + 1]

    def _inscribed(self, radii: Values) -> "Lens":
        """The undistorted pinhole with the widest view that samples nothing outside the photo."""
        size, focal = np.array(self.size), np.array([self.fx, self.fy])
        margin = np.where(size > 1, 0.5, 0)
        along = np.linspace(0, 1, _SIDE_PROBES)
        zeros, ones = np.zeros_like(along), np.ones_like(along)
        outline = np.array([[*along, *along, *zeros, *ones], [*zeros, *ones, *along, *along]])

        def fits(box: Values) -> bool:
            x, y = box[0, :, None] + (box[1] - box[0])[:, None] * outline
            pixels = np.stack(self.pixels(x, y), 1)
            inside = (pixels >= margin) & (pixels <= size - margin)
            return bool(inside.all() and (x * x + y * y).max() <= radii[-1] ** 2)

        centre = (size / 2 - (self.cx, self.cy)) / focal
        if radius := np.hypot(*centre):
            centre *= np.interp(radius, radii * self._gain(radii * radii), radii) / radius
        reach = np.array([[-0.5], [0.5]]) * size / focal
        if not fits(centre + _LEAST_ZOOM * reach):
            raise InputError(
                f"the lens distortion {self.radial + self.rational + self.tangential} folds over in the "
                "middle of the photo, so it cannot be taken out; calibrate the camera again"
            )
        low, high = _largest_box(fits, centre, reach)
        focal = (size - 2 * margin) / (high - low)
        return Lens(self.size, *focal.tolist(), *(margin - low * focal).tolist())


def _polynomial(terms: tuple[float, ...], squared: Values) -> Values:
    """Evaluates `1 + c[0] r² + c[1] r⁴ + ...` by Horner's rule."""
    total = np.zeros_like(squared)
    for term in reversed(terms):
        total += term
        total *= squared
    return total + 1


def _fov_gain(radius: Values, omega: float) -> Values:
    """The field-of-view model of Devernay and Faugeras (2001)."""
    omega = max(abs(omega), 1e-6)
    return np.asarray(np.arctan(2 * math.tan(omega / 2) * radius) / (omega * radius))


def _division_gain(radius: Values, k: float) -> Values:
    """The division model of Fitzgibbon (2001), in which the undistorted radius is d / (1 + k d²)."""
    return np.asarray(2 / (1 + np.sqrt(1 - 4 * k * radius * radius)))


def _unified_gain(angle: Values, alpha: float, beta: float) -> Values:
    """The enhanced unified model of Khomutenko, Garcia and Martinet (2016)."""
    sine, cosine = np.sin(angle), np.cos(angle)
    depth: Values = alpha * np.sqrt(beta * sine * sine + cosine * cosine) + (1 - alpha) * cosine
    return np.asarray(sine / angle / depth)


_CURVES: dict[str, Callable[..., Values]] = {
    "fov": _fov_gain,
    "division": _division_gain,
    "unified": _unified_gain,
}


def covered_fraction(sources: NDArray[np.float32]) -> float:
    """The fraction of the photo's area that a map from `Intrinsics.undistort` samples."""
    if min(sources.shape[:2]) < 2:
        return 1.0
    across, down = np.diff(sources[:-1], axis=1), np.diff(sources[:, :-1], axis=0)
    areas = np.abs(across[..., 0] * down[..., 1] - across[..., 1] * down[..., 0])
    return float(np.nansum(areas, dtype=np.float64)) / areas.size


def _largest_box(fits: Callable[[Values], bool], centre: Values, reach: Values) -> Values:
    """The minimum and maximum corners of a large box that `fits`.

    A uniform scale of `half_extent` is found by bisection, and then each side is moved out greedily.
    """
    least, most = _LEAST_ZOOM, _MOST_ZOOM
    while most - least > 1e-4:
        zoom = (least + most) / 2
        least, most = (zoom, most) if fits(centre + zoom * reach) else (least, zoom)
    box = centre + least * reach
    sides = np.eye(4).reshape(4, 2, 2) * [[-1], [1]]
    for step in 4.0 ** -np.arange(3, 8):
        free = list(sides)
        while free:
            side = free.pop(0)
            if fits(pushed := box + step * side * (box[1] - box[0])):
                box = pushed
                free.append(side)
    return box
