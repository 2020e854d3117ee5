"""Seeded benchmark scenes for 3D Gaussian splatting.

The scenes are synthetic, shaped like the result of training: Gaussians lie on
surfaces, in clumps, flat and elongated, with heavy-tailed sizes, mostly faint
or nearly opaque, with SH of degree 3, and stored in no spatial order.

    object_100k   100,000 at  800 x  800   one object, empty background
    room_1m     1,000,000 at 1920 x 1080   cameras inside a furnished room
    garden_5m   5,000,000 at 1920 x 1080   lawn, shrubs, trees and sky

Each has eight cameras.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from renderkit.io.splats.data import SH_C0, Splats

F32 = NDArray[np.float32]
F64 = NDArray[np.float64]
Vec3 = tuple[float, float, float]

N_CAMERAS = 8


@dataclass(frozen=True)
class SplatScene:
    """Activated parameters, ready for a rasterizer. World z points up."""

    means: F32  # [N, 3]
    quats: F32  # [N, 4], (w, x, y, z), unit length
    scales: F32  # [N, 3], standard deviations
    opacities: F32  # [N], inside (0, 1)
    sh: F32  # [N, 16, 3]
    viewmats: F32  # [8, 4, 4], world to camera, OpenCV axes
    Ks: F32  # [8, 3, 3]
    width: int
    height: int

    def splats(self) -> Splats:
        """The Gaussians as files and models hold them: the base colour apart from the higher SH bands."""
        colors, sh_rest = 0.5 + SH_C0 * self.sh[:, 0], self.sh[:, 1:].copy()
        return Splats(self.means, self.quats, self.scales, self.opacities, colors, sh_rest)


@dataclass(frozen=True)
class _Surface:
    """A surface and the fraction of the Gaussians that it receives."""

    shape: Literal["ellipsoid", "rectangle", "ring"]
    center: Vec3
    size: Vec3  # semi-axes; half-sides, one of them 0; or (inner, outer, 0)
    fraction: float
    roughness: float = 0.0  # 0 is a hard surface, 1 is foliage


def _map_to_surface(surface: _Surface, uv: F64) -> tuple[F64, F64, float]:
    """Maps the unit square onto a surface: points, unit normals and the area."""
    size = np.array(surface.size)
    angle = 2 * np.pi * uv[:, 0]
    normals = np.zeros((len(uv), 3))
    if surface.shape == "ellipsoid":
        z = 2 * uv[:, 1] - 1
        r = np.sqrt(1 - z * z)
        unit = np.stack([r * np.cos(angle), r * np.sin(angle), z], axis=1)
        points, normals = unit * size, unit / size
        normals /= np.linalg.norm(normals, axis=1, keepdims=True)
        area = 4 * np.pi * np.mean(size * np.roll(size, 1))
    elif surface.shape == "rectangle":
        points = np.zeros_like(normals)
        points[:, size > 0] = (2 * uv - 1) * size[size > 0]
        normals[:, size == 0] = 1
        area = 4 * np.prod(size[size > 0])
    else:
        r = np.sqrt(size[0] ** 2 + uv[:, 1] * (size[1] ** 2 - size[0] ** 2))
        points = np.stack([r * np.cos(angle), r * np.sin(angle), 0 * r], axis=1)
        normals[:, 2] = 1
        area = np.pi * (size[1] ** 2 - size[0] ** 2)
    return points + surface.center, normals, float(area)


def _normals_to_quats(normals: F64, spin: F64) -> F64:
    """Quaternions that rotate by `spin` about z, then take z to each normal or its opposite."""
    x, y, z = (normals * np.where(normals[:, 2:] < 0, -1.0, 1.0)).T
    w = z + np.sqrt(x * x + y * y + z * z)
    c, s = np.cos(spin / 2), np.sin(spin / 2)
    q = np.stack([w * c, x * s - y * c, x * c + y * s, w * s], axis=1)
    return np.asarray(q / np.linalg.norm(q, axis=1, keepdims=True))


def _sample_gaussians(rng: np.random.Generator, surface: _Surface, n: int) -> F32:
    """Gaussians on a surface, as rows of mean (3), quaternion (4), scale (3), opacity (1), colour (3)."""
    # Half are spread evenly; the rest are smaller and gather in clumps.
    uv = rng.random((n, 2))
    clumped = rng.random(n) < 0.5
    n_clumps = max(1, n // 2000)
    clump_ids = rng.integers(n_clumps, size=n)
    spread = 0.1 / np.sqrt(n_clumps) * rng.lognormal(0, 0.5, (n_clumps, 2))
    clump_uv = rng.random((n_clumps, 2))[clump_ids] + spread[clump_ids] * rng.normal(size=(n, 2))
    points, normals, area = _map_to_surface(surface, np.where(clumped[:, None], clump_uv % 1, uv))

    # Sizes follow the spacing, with a tail heavier than log-normal.
    spacing = np.sqrt(area / n)
    log_size = np.clip(0.85 * rng.standard_t(10, n), -4.0, 3.4) - 0.5 * clumped
    major = np.minimum(1.3 * spacing * np.exp(log_size), 0.05 * np.sqrt(area))
    middle = major * np.exp(-rng.gamma(2.5, 0.55, n))
    minor = middle * np.exp(-rng.gamma(2.0, 0.7, n))
    thickness = spacing + 0.03 * surface.roughness * np.sqrt(area)
    points += normals * (thickness * np.clip(rng.laplace(0, 0.7, n), -3, 3))[:, None]
    normals = normals + (0.25 + surface.roughness) * rng.normal(size=(n, 3))
    quats = _normals_to_quats(normals, rng.uniform(0, 2 * np.pi, n))

    # Faint, middling and opaque populations; large ones tend to be fainter.
    kind = rng.choice(3, size=n, p=[0.55, 0.25, 0.20])
    logit = rng.normal(np.array([-2.4, -0.2, 4.5])[kind], np.array([1.0, 1.1, 2.2])[kind])
    logit = np.clip(logit - 0.5 * np.maximum(log_size, 0), -5.8, 12.0)
    opacity = 1 / (1 + np.exp(-logit))

    waves = np.sin(points @ rng.normal(0, 12 / np.sqrt(area), (3, 3)))
    color = rng.uniform(0.25, 0.65, 3) + 0.12 * waves + rng.normal(0, 0.17, (n, 3))
    columns = [points, quats, major, middle, minor, opacity, color]
    return np.column_stack(columns).astype(np.float32)


def _ellipsoids(
    rng: np.random.Generator,
    count: int,
    fraction: float,
    distance: tuple[float, float],
    height: tuple[float, float],
    radius: float,
    roughness: float,
) -> list[_Surface]:
    """Ellipsoids scattered around the vertical axis."""
    surfaces = []
    for i in range(count):
        angle = 2 * np.pi * (i + rng.random()) / count
        d = rng.uniform(*distance)
        center = (d * np.cos(angle), d * np.sin(angle), rng.uniform(*height))
        a, b, c = radius * rng.uniform(0.5, 1.3, 3)
        surfaces.append(_Surface("ellipsoid", center, (a, b, c), fraction / count, roughness))
    return surfaces


def _object(rng: np.random.Generator) -> list[_Surface]:
    return [
        _Surface("rectangle", (0, 0, -0.55), (0.95, 0.75, 0), 0.2),
        *_ellipsoids(rng, 6, 0.5, (0.1, 0.5), (-0.3, 0.3), 0.36, 0.0),
        *_ellipsoids(rng, 16, 0.3, (0.3, 0.9), (-0.4, 0.8), 0.13, 0.2),
    ]


def _room(rng: np.random.Generator) -> list[_Surface]:
    return [
        _Surface("rectangle", (0, 0, 0), (4, 3.5, 0), 0.22),
        _Surface("rectangle", (0, 0, 2.8), (4, 3.5, 0), 0.01),
        *[_Surface("rectangle", (x, 0, 1.4), (0, 3.5, 1.4), 0.04) for x in (-4, 4)],
        *[_Surface("rectangle", (0, y, 1.4), (4, 0, 1.4), 0.04) for y in (-3.5, 3.5)],
        _Surface("rectangle", (0, 0, 0.7), (0.7, 0.5, 0), 0.08),
        *_ellipsoids(rng, 10, 0.17, (0.0, 0.5), (0.8, 1.1), 0.13, 0.3),
        *_ellipsoids(rng, 24, 0.36, (2.7, 3.4), (0.2, 1.3), 0.42, 0.1),
    ]


def _garden(rng: np.random.Generator) -> list[_Surface]:
    lawn = [(0, 2, 0.12), (2, 4, 0.14), (4, 8, 0.10), (8, 16, 0.03), (16, 45, 0.01)]
    return [
        *[_Surface("ring", (0, 0, 0), (a, b, 0), fraction, 0.03) for a, b, fraction in lawn],
        _Surface("ring", (0, 0, 0.8), (0, 0.9, 0), 0.03),
        *_ellipsoids(rng, 8, 0.04, (0.0, 0.4), (0.9, 1.3), 0.15, 0.6),
        *_ellipsoids(rng, 40, 0.33, (5.5, 8.5), (0.3, 1.4), 0.9, 1.0),
        *_ellipsoids(rng, 40, 0.19, (11.0, 22.0), (1.0, 5.0), 2.6, 1.0),
        _Surface("ellipsoid", (0, 0, 5), (50, 50, 30), 0.01),
    ]


@dataclass(frozen=True)
class _SceneConfig:
    """A scene's surfaces, its number of Gaussians, and its ring of cameras."""

    surfaces: Callable[[np.random.Generator], list[_Surface]]
    count: int
    width: int
    height: int
    focal: float
    orbit_radius: float
    eye_z: float
    target_z: float


_CONFIGS = {
    "object_100k": _SceneConfig(_object, 100_000, 800, 800, 1111.0, 3.5, 2.0, 0.0),
    "room_1m": _SceneConfig(_room, 1_000_000, 1920, 1080, 1700.0, 1.9, 1.5, 0.8),
    "garden_5m": _SceneConfig(_garden, 5_000_000, 1920, 1080, 1420.0, 3.3, 1.7, 0.7),
}
NAMES = tuple(_CONFIGS)


def _cameras(config: _SceneConfig) -> tuple[F32, F32]:
    viewmats = np.tile(np.eye(4), (N_CAMERAS, 1, 1))
    for i, viewmat in enumerate(viewmats):
        angle = 2 * np.pi * (i + 0.3) / N_CAMERAS
        z = config.eye_z * (1 + 0.15 * np.sin(3 * angle))
        eye = np.array([config.orbit_radius * np.cos(angle), config.orbit_radius * np.sin(angle), z])
        forward = np.array([0, 0, config.target_z]) - eye
        forward /= np.linalg.norm(forward)
        right = np.cross(forward, [0, 0, 1])
        right /= np.linalg.norm(right)
        viewmat[:3, :3] = [right, np.cross(forward, right), forward]
        viewmat[:3, 3] = -viewmat[:3, :3] @ eye
    f = config.focal
    k = np.array([[f, 0, config.width / 2], [0, f, config.height / 2], [0, 0, 1]])
    return viewmats.astype(np.float32), np.tile(k, (N_CAMERAS, 1, 1)).astype(np.float32)


def make_scene(name: str) -> SplatScene:
    """Generates one of `NAMES`, the same each time."""
    config = _CONFIGS[name]
    n = config.count
    rng = np.random.default_rng([0, NAMES.index(name)])
    surfaces = config.surfaces(rng)
    fractions = np.array([surface.fraction for surface in surfaces])
    counts = rng.multinomial(n, fractions / fractions.sum())
    rows = np.concatenate(
        [_sample_gaussians(rng, p, int(k)) for p, k in zip(surfaces, counts, strict=True) if k]
    )
    rows = rows[rng.permutation(n)]

    sh = rng.standard_normal((n, 16, 3), dtype=np.float32)
    sh *= np.repeat([0, 0.05, 0.04, 0.03], [1, 3, 5, 7]).astype(np.float32)[:, None]
    sh[:, 0] = (rows[:, 11:] - 0.5) / SH_C0
    viewmats, ks = _cameras(config)
    return SplatScene(
        means=rows[:, 0:3].copy(),
        quats=rows[:, 3:7].copy(),
        scales=rows[:, 7:10].copy(),
        opacities=rows[:, 10].copy(),
        sh=sh,
        viewmats=viewmats,
        Ks=ks,
        width=config.width,
        height=config.height,
    )
