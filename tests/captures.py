"""A small capture that renderkit draws itself: a coloured ball on a patterned floor, with z up."""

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
def subject(floor=True):
    """Means, quats, scales, opacities and colours."""
    draw = np.random.RandomState(0)
    ball = draw.normal(size=(500, 3))
    ball *= 0.6 / np.linalg.norm(ball, axis=1, keepdims=True)
    x, y = np.meshgrid(*[np.linspace(-7, 7, 57)] * 2)
    ground = np.stack([x.ravel(), y.ravel(), np.full(x.size, -0.7)], 1)[: x.size * floor]
    means = np.concatenate([ball, ground])
    scales = np.concatenate([np.full_like(ball, 0.07), np.tile([0.2, 0.2, 0.01], (len(ground), 1))])
    waves = draw.normal(size=(3, 3, 3)) * np.array([1, 2, 3])[:, None, None]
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


def picture(through, alpha=False):
    """From 0 to 1. With alpha, straight, the ball is alone."""
    frame = ops.gaussians3d(*subject(floor=not alpha), through)
    if not alpha:
        return frame.color.numpy()
    return torch.cat(
        [frame.color / frame.alpha[..., None].clamp(min=1e-6), frame.alpha[..., None]], 2
    ).numpy()


def name_of(index):
    return f"{index:03d}.png"


def write_photo(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.rint(pixels.clip(0, 1) * 255).astype(np.uint8)).save(path)


def write_capture(
    folder="capture", *, write=write_colmap_binary, lens=("PINHOLE", SIZE, PINHOLE), poses=None, shoot=None,
    points=True, alpha=False, to_world=None,
):  # fmt: skip
    """`shoot(index, viewmat)` gives a photo, `poses` are stated in place of the true ones, and `to_world` is
    a similarity that takes the subject to the capture's coordinates."""
    folder, true, to_world = Path(folder), viewmats(), np.eye(4) if to_world is None else to_world
    for index, viewmat in enumerate(true):
        pixels = shoot(index, viewmat) if shoot else picture(camera(viewmat), alpha)
        write_photo(folder / "images" / name_of(index), pixels)
    stated = (true if poses is None else poses) @ np.linalg.inv(to_world)
    stated[:, :3] *= np.cbrt(np.linalg.det(to_world))
    means, *_, colors = (array.numpy()[::3] for array in subject(floor=not alpha))
    near = np.abs(means).max(1) < 4
    cloud = means[near] @ to_world[:3, :3].T + to_world[:3, 3], np.rint(255 * colors[near].clip(0, 1))
    return write(folder, [*map(name_of, range(VIEWS))], stated, *lens, *(cloud if points else ()))
