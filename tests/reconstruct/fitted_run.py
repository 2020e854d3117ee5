"""A run as a fit would leave it, with known splats: a ball on a floor under a sky, in a ring of cameras."""

import json

import numpy as np
import torch

import renderkit
from renderkit.geometry.camera_math import look_along, transform_viewmat
from renderkit.geometry.sim3 import Similarity
from renderkit.ops import Camera
from renderkit.scene.serialization import save_scene

TO_CAPTURE = Similarity.from_trs([3, -2, 5], [20, 70, -40], 2.5)
SIZE, K = (96, 64), [[90.0, 0, 48], [0, 90, 32], [0, 0, 1]]
VIEWS, HOLDOUT = 16, 8
POSITIONS = np.array([[np.sin(a), 0.2, np.cos(a)] for a in np.arange(VIEWS) * 2 * np.pi / VIEWS])
VIEWMATS = [look_along(position, -position, (0, 1, 0)) for position in POSITIONS]
HOME = {"position": [0.0, 0.3, 1.0], "look_at": [0.0, 0.0, 0.0], "fov": 50.0}


def fibonacci_sphere(count):
    y, angles = np.linspace(-1, 1, count), np.arange(count) * np.pi * (3 - 5**0.5)
    return np.stack([np.sqrt(1 - y * y) * np.cos(angles), y, np.sqrt(1 - y * y) * np.sin(angles)], 1)


def part(means, scales, opacity=0.9, colors=None):
    means = np.atleast_2d(means).astype(float)
    colors = np.random.RandomState(0).uniform(size=means.shape) if colors is None else colors
    arrays = {"means": means, "scales": scales, "colors": colors}
    rows = {key: np.broadcast_to(value, means.shape) for key, value in arrays.items()}
    return rows | {"opacities": np.full(len(means), opacity)}


def good_parts():
    x, z = np.mgrid[-0.6:0.6:25j, -0.6:0.6:25j].reshape(2, -1)
    sky = fibonacci_sphere(900)
    return {
        "ball": part(0.15 * fibonacci_sphere(1200), 0.008),
        "floor": part(np.stack([x, np.full_like(x, -0.16), z], 1), [0.03, 0.002, 0.03]),
        "sky": part(12 * sky[(sky[:, 1] > -0.15) & (sky[:, 1] < 0.15)], 0.8, colors=[0.5, 0.7, 1]),
    }


def arrays_of(parts):
    return {key: np.concatenate([p[key] for p in parts.values()]) for key in next(iter(parts.values()))}


def write_run(folder, parts, names=None):
    objects = {"capture": {"type": "gaussians3d", **arrays_of(parts)}}
    scene = renderkit.load({"image": {"size": list(SIZE)}, "camera": HOME, "objects": objects}, device="cpu")
    scene.scene_to_capture = TO_CAPTURE.matrix()
    save_scene(scene, folder)
    cameras = [
        {"name": names[i] if names else f"{i:02}.jpg", "held_out": i % HOLDOUT == 0, "model": "pinhole"}
        | {"size": SIZE, "K": K, "viewmat": transform_viewmat(viewmat, TO_CAPTURE.inverse()).tolist()}
        for i, viewmat in enumerate(VIEWMATS)
    ]
    document = {"scene_to_capture": TO_CAPTURE.matrix().tolist(), "cameras": cameras}
    (folder / "cameras.json").write_text(json.dumps(document))
    return folder


@torch.no_grad()
def render_photos(path):
    """What the cameras see of a run, or of a file that was converted from it."""
    camera = Camera(torch.tensor(np.stack(VIEWMATS)), torch.tensor(K), *SIZE)
    return renderkit.load(path, device="cpu").render(camera=camera).color
