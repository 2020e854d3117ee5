"""A small capture that renderkit renders itself: a coloured sphere on a patterned floor, with z up."""

import functools
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from renderkit import ops
from tests.capture_files import look_at, write_colmap_binary

SIZE, PINHOLE = (64, 48), (70.0, 66.0, 33.5, 22.5)  # fx is not fy, and the principal point is off centre
VIEWS = 17


@functools.cache
def true_gaussians(floor=True):
    """The scene that the photos show, as means, quats, scales, opacities and colours."""
    rng = np.random.RandomState(0)
    sphere = rng.normal(size=(500, 3))
    sphere *= 0.6 / np.linalg.norm(sphere, axis=1, keepdims=True)
    x, y = np.meshgrid(*[np.linspace(-7, 7, 57)] * 2)
    ground = np.stack([x.ravel(), y.ravel(), np.full(x.size, -0.7)], 1)[: x.size * floor]
    means = np.concatenate([sphere, ground])
    scales = np.concatenate([np.full_like(sphere, 0.07), np.tile([0.2, 0.2, 0.01], (len(ground), 1))])
    waves = rng.normal(size=(3, 3, 3)) * np.array([1, 2, 3])[:, None, None]
    colors = 0.5 + 0.15 * np.sin(means @ waves + [0, 1, 2]).sum(0)
    arrays = means, np.tile([1, 0, 0, 0], (len(means), 1)), scales, np.full(len(means), 0.95), colors
    return [torch.tensor(array, dtype=torch.float32) for array in arrays]


def viewmats(count=VIEWS):
    angles = 2 * np.pi * np.arange(count) / count
    return np.stack([look_at((2.5 * np.cos(a), 2.5 * np.sin(a), 2.6 + 0.3 * np.sin(5 * a))) for a in angles])


def camera(viewmat, intrinsics=PINHOLE, size=SIZE, model="pinhole"):
    fx, fy, cx, cy = intrinsics
    matrices = viewmat, [[fx, 0, cx], [0, fy, cy], [0, 0, 1]]
    return ops.Camera(*(torch.tensor(matrix, dtype=torch.float32) for matrix in matrices), *size, model)


def render_view(view_camera, alpha=False):
    """Renders the true scene as floats from 0 to 1. With `alpha`, the sphere alone, with straight alpha."""
    frame = ops.gaussians3d(*true_gaussians(floor=not alpha), view_camera)
    if not alpha:
        return frame.color.numpy()
    return torch.cat(
        [frame.color / frame.alpha[..., None].clamp(min=1e-6), frame.alpha[..., None]], 2
    ).numpy()


def photo_name(index):
    return f"{index:03d}.png"


def write_photo(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.rint(pixels.clip(0, 1) * 255).astype(np.uint8)).save(path)


def write_capture(
    folder="capture", *, write=write_colmap_binary, intrinsics=("PINHOLE", SIZE, PINHOLE), poses=None,
    render_photo=None, points=True, alpha=False, to_world=None,
):  # fmt: skip
    """Writes the capture's photos, poses and SfM points.

    `render_photo(index, viewmat)` gives a photo, `poses` are stated in place of the true ones, and `to_world`
    is a similarity that takes the true scene to the capture's coordinates.
    """
    folder, true, to_world = Path(folder), viewmats(), np.eye(4) if to_world is None else to_world
    for index, viewmat in enumerate(true):
        pixels = render_photo(index, viewmat) if render_photo else render_view(camera(viewmat), alpha)
        write_photo(folder / "images" / photo_name(index), pixels)
    stated = (true if poses is None else poses) @ np.linalg.inv(to_world)
    stated[:, :3] *= np.cbrt(np.linalg.det(to_world))
    means, *_, colors = (array.numpy()[::3] for array in true_gaussians(floor=not alpha))
    near = np.abs(means).max(1) < 4
    cloud = means[near] @ to_world[:3, :3].T + to_world[:3, 3], np.rint(255 * colors[near].clip(0, 1))
    return write(folder, [*map(photo_name, range(VIEWS))], stated, *intrinsics, *(cloud if points else ()))
