"""A capture that is ray-traced from known shapes: a ball, a box and a thin plate on a floor, with z up.

Nothing here uses renderkit's renderers, so it is the truth that surfaces and meshes are measured against.
"""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from tests.capture_files import look_at, write_colmap_binary
from tests.captures import photo_name, write_photo

SIZE, FOCAL, VIEWS = (160, 120), 150.0, 40
BALL_CENTER, BALL_RADIUS = np.array([-0.5, -0.35, 0.4]), 0.4
# Each as its centre, its half sides and its turn about z. The plate is about one pixel thick.
FLOOR = (0, 0, -0.5), (1.25, 1.25, 0.5), 0.0
BOX = (0.5, -0.3, 0.25), (0.3, 0.22, 0.25), 0.5
PLATE = (0.0, 0.6, 0.3), (0.4, 0.01, 0.3), -0.3
_SUPERSAMPLING = 3


class Hits(NamedTuple):
    """What each pixel's ray meets. All is zero where it meets nothing."""

    depth: np.ndarray
    points: np.ndarray
    normals: np.ndarray


def viewmats(count=VIEWS):
    """Cameras on a spiral, from 25 to 60 degrees above the floor."""
    azimuths, elevations = np.arange(count) * np.pi * (3 - 5**0.5), np.radians(np.linspace(25, 60, count))
    eyes = np.stack([np.cos(azimuths), np.sin(azimuths), np.tan(elevations)], 1) * np.cos(elevations)[:, None]
    return np.stack([look_at(3.2 * eye + (0, 0, 0.1), (0, 0, 0.1)) for eye in eyes])


def turn(angle):
    return np.array([[np.cos(angle), -np.sin(angle), 0], [np.sin(angle), np.cos(angle), 0], [0, 0, 1]])


def _hit_box(origin, rays, center, half, angle):
    start, steps = (origin - center) @ turn(angle), rays @ turn(angle)
    with np.errstate(divide="ignore", invalid="ignore"):
        enter, leave = ((side * np.sign(steps) * half - start) / steps for side in (-1, 1))
    depth = np.nanmax(enter, -1)
    normals = -np.sign(steps) * (enter == depth[..., None])
    return np.where((depth > 0) & (depth < np.nanmin(leave, -1)), depth, np.inf), normals @ turn(angle).T


def _hit_ball(origin, rays):
    offset, squares = origin - BALL_CENTER, (rays**2).sum(-1)
    along = -(rays @ offset) / squares
    discriminant = along**2 - (offset @ offset - BALL_RADIUS**2) / squares
    depth = along - np.sqrt(discriminant.clip(min=0))
    return np.where(discriminant > 0, depth, np.inf), (offset + depth[..., None] * rays) / BALL_RADIUS


def trace(viewmat, size=SIZE):
    """Traces the rays through the pixel centres of an image of any size, with the capture's field of view."""
    x, y = np.meshgrid(
        *(((np.arange(n) + 0.5) / n - 0.5) * side / FOCAL for n, side in zip(size, SIZE, strict=True))
    )
    origin, rays = np.linalg.inv(viewmat)[:3, 3], np.stack([x, y, np.ones_like(x)], -1) @ viewmat[:3, :3]
    floor, up = _hit_box(origin, rays, *FLOOR)
    floor = np.where(up[..., 2] > 0, floor, np.inf)  # its top alone
    depths, normals = map(
        np.stack,
        zip(
            (floor, up),
            _hit_box(origin, rays, *BOX),
            _hit_box(origin, rays, *PLATE),
            _hit_ball(origin, rays),
            strict=True,
        ),
    )
    is_hit = np.isfinite(depths.min(0))
    depth, normal = (
        np.where(is_hit, depths.min(0), 0),
        np.take_along_axis(normals, depths.argmin(0)[None, ..., None], 0)[0],
    )
    return Hits(depth, (origin + depth[..., None] * rays) * is_hit[..., None], normal * is_hit[..., None])


def colors(points):
    """A solid texture, with wavelengths from 4 to 40 pixels."""
    rng = np.random.RandomState(1)
    waves = rng.normal(size=(3, 24))
    waves *= np.geomspace(7, 75, 24) / np.linalg.norm(waves, axis=0)
    tints = rng.normal(size=(24, 1)) + 0.7 * rng.normal(size=(24, 3))
    return (0.55 + 0.04 * np.sin(points @ waves + rng.uniform(0, 7, 24)) @ tints).clip(0, 1)


@functools.cache
def _photos(views):
    photos = []
    for viewmat in viewmats(views):
        hits = trace(viewmat, [side * _SUPERSAMPLING for side in SIZE])
        samples = colors(hits.points.astype(np.float32)) * (hits.depth > 0)[..., None]
        photos.append(samples.reshape(SIZE[1], _SUPERSAMPLING, SIZE[0], _SUPERSAMPLING, 3).mean((1, 3)))
    return photos


@functools.cache
def seen_surface(views=VIEWS):
    """The hits of all the views' pixels, as rows."""
    hits = [trace(viewmat) for viewmat in viewmats(views)]
    return Hits(
        *(
            np.concatenate([array[one.depth > 0] for array, one in zip(arrays, hits, strict=True)])
            for arrays in zip(*hits, strict=True)
        )
    )


def footprint():
    """The median length that a pixel spans on the surface."""
    return np.median(seen_surface().depth) / FOCAL


def write_capture(folder, *, views=VIEWS, points=2000, write=write_colmap_binary, **keys):
    """Writes the photos, their poses, and SfM points with half a pixel of noise."""
    folder, rng = Path(folder), np.random.RandomState(0)
    for index, photo in enumerate(_photos(views)):
        write_photo(folder / "images" / photo_name(index), photo)
    surface = seen_surface(views).points
    cloud = surface[rng.randint(len(surface), size=points)]
    cloud = (cloud + rng.normal(0, 0.01, cloud.shape), np.rint(255 * colors(cloud))) if points else ()
    camera = "PINHOLE", SIZE, (FOCAL, FOCAL, SIZE[0] / 2, SIZE[1] / 2)
    return write(folder, [*map(photo_name, range(views))], viewmats(views), *camera, *cloud, **keys)


def nearest_surface(points):
    """The distance of each point to the shapes, and the outward normal of the nearest."""
    offsets = points - BALL_CENTER
    lengths = np.linalg.norm(offsets, axis=1)
    found = [(np.abs(lengths - BALL_RADIUS), offsets / lengths[:, None])]
    beyond = (np.abs(points[:, :2]) - FLOOR[1][:2]).clip(min=0)
    found.append(
        (
            np.linalg.norm(np.column_stack([beyond, points[:, 2]]), axis=1),
            np.broadcast_to([0, 0, 1], points.shape),
        )
    )
    for center, half, angle in (BOX, PLATE):
        local = (points - center) @ turn(angle)
        excess = np.abs(local) - half
        distances = np.linalg.norm(excess.clip(min=0), axis=1) - excess.max(1).clip(max=0)
        found.append((distances, (np.sign(local) * (excess == excess.max(1, keepdims=True))) @ turn(angle).T))
    distances, normals = map(np.stack, zip(*found, strict=True))
    return distances.min(0), normals[distances.argmin(0), np.arange(len(points))]


class Errors(NamedTuple):
    """Mean distances in pixels, from the mesh to the truth and back, and the mean normal error in degrees."""

    accuracy: float
    completeness: float
    normals: float


def mesh_errors(mesh):
    """Measures a trimesh in the capture's coordinates: all of it one way, and what was seen the other."""
    points, faces = mesh.sample(600_000, return_index=True, seed=0)
    distances, normals = nearest_surface(points)
    angles = np.degrees(np.arccos((normals * mesh.face_normals[faces]).sum(1).clip(-1, 1)))
    missed = KDTree(points).query(seen_surface().points[::10])[0]
    return Errors(distances.mean() / footprint(), missed.mean() / footprint(), angles.mean())
