"""Synthetic point clouds and float64 reference cameras, for the tests of spheres and points."""

import numpy as np
import pytest

FRONT = {"position": [0, 0, 4], "look_at": [0, 0, 0]}
TRANSFORM = {"scale": 1.3, "rotate": [25, -70, 140], "translate": [0.3, -0.1, 0.2]}
# Its camera is at (-0.1, -0.2, 4), and looks along -z.
VIEWMAT = np.array([[1, 0, 0, 0.1], [0, -1, 0, -0.2], [0, 0, -1, 4], [0, 0, 0, 1]])
SIZE = (48, 32)

both_types = pytest.mark.parametrize("kind", ["spheres", "points"])
all_camera_models = pytest.mark.parametrize("camera_model", ["pinhole", "ortho", "fisheye"])


def asymmetric_camera(camera_model):
    """A `camera` block with an off-centre principal point, and fx unlike fy."""
    fx, fy = (13, 10.75) if camera_model == "ortho" else (52, 43)
    return {"viewmat": VIEWMAT, "K": [[fx, 0, 20.4], [0, fy, 17.7], [0, 0, 1]], "model": camera_model}


def camera_rays(camera):
    """Ray origins and unit directions, `(H, W, 3)` in camera space."""
    (fx, _, cx), (_, fy, cy), _ = camera["K"]
    x, y = np.meshgrid((np.arange(SIZE[0]) + 0.5 - cx) / fx, (np.arange(SIZE[1]) + 0.5 - cy) / fy)
    zero, angle = np.zeros_like(x), np.hypot(x, y)
    if camera["model"] == "ortho":
        return np.dstack([x, y, zero]), np.dstack([zero, zero, zero + 1])
    z = angle / np.tan(angle) if camera["model"] == "fisheye" else zero + 1
    return np.dstack([zero] * 3), np.dstack([x, y, z]) / np.hypot(angle, z)[..., None]


def world_to_camera(position):
    """A world position in the camera space of `VIEWMAT`."""
    return VIEWMAT[:3, :3] @ position + VIEWMAT[:3, 3]


def trace_sphere(position, radius, camera):
    """Each ray's first hit on the sphere and the normal there, in camera space; NaN for a miss."""
    (origins, directions), center = camera_rays(camera), world_to_camera(position)
    along = ((center - origins) * directions).sum(2)
    with np.errstate(invalid="ignore"):
        half_chord = np.sqrt(radius**2 - np.square(center - origins).sum(2) + along**2)
    half_chord[along < 0] = np.nan
    hits = origins + (along - half_chord)[..., None] * directions
    return hits, (hits - center) / radius


def grid_points(side=21):
    """A grid from -1 to 1 in x and y."""
    x, y = np.meshgrid(*[np.linspace(-1, 1, side)] * 2)
    return np.stack([x.ravel(), y.ravel(), np.zeros(side**2)], 1)


def sphere_points(count=2000):
    """Uniform random points on the unit sphere."""
    directions = np.random.default_rng(0).normal(size=(count, 3))
    return directions / np.linalg.norm(directions, axis=1, keepdims=True)


def write_xyz(name, *columns):
    np.savetxt(name, np.hstack(columns), "%.10g")
    return name


def to_numpy(tensor):
    return tensor.detach().cpu().numpy()
