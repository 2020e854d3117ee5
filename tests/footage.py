"""Footage that renderkit renders itself: a speckled ball on a speckled floor, and a video writer."""

import functools
from pathlib import Path

import numpy as np
import pytest
import torch

from renderkit import ops
from tests.capture_files import look_at
from tests.captures import camera

SIZE, FOCAL = (200, 150), 210.0


@functools.cache
def speckled_gaussians(seed=0, symmetric=False, grain=1):
    """Means, quats, scales, opacities and colours. A symmetric scene looks the same after half a turn."""
    rng = np.random.RandomState(seed)
    ball = rng.normal(size=(1500, 3))
    ball *= 0.6 / np.linalg.norm(ball, axis=1, keepdims=True)
    floor = np.column_stack([rng.uniform(-4, 4, (9000, 2)), np.full(9000, -0.6)])
    means = np.concatenate([ball, floor])
    scales = np.concatenate([np.full_like(ball, 0.03), np.tile([0.05, 0.05, 0.002], (len(floor), 1))])
    colors = rng.uniform(size=(len(means), 1)) * rng.uniform(0.6, 1, (len(means), 3))
    if symmetric:
        half = np.flatnonzero(means[:, 0] > 0)
        means = np.concatenate([means[half], means[half] * [-1, -1, 1]])
        scales, colors = (np.tile(array[half], (2, 1)) for array in (scales, colors))
    arrays = means, np.tile([1, 0, 0, 0], (len(means), 1)), grain * scales, np.full(len(means), 0.7), colors
    return [torch.tensor(array, dtype=torch.float32) for array in arrays]


def orbit(count, degrees):
    """World-to-camera matrices on an arc around the ball."""
    angles = np.radians(np.linspace(0, degrees, count))
    return np.stack([look_at((2 * np.cos(a), 2 * np.sin(a), 2.2)) for a in angles])


def pan(count, degrees):
    """World-to-camera matrices that turn on one spot."""
    angles = np.radians(np.linspace(0, degrees, count))
    return np.stack([look_at((0, 1.5, 2), (np.sin(a), 1.5 - np.cos(a), 0)) for a in angles])


def render_frame(view_camera, **scene):
    frame = ops.gaussians3d(*speckled_gaussians(**scene), view_camera)
    return np.rint(255 * (frame.color + 0.4 * (1 - frame.alpha[..., None])).numpy().clip(0, 1)).astype(
        np.uint8
    )


def render_frames(viewmats, size=SIZE, focal=FOCAL, **scene):
    intrinsics = focal, focal, size[0] / 2, size[1] / 2
    return [render_frame(camera(viewmat, intrinsics, size), **scene) for viewmat in viewmats]


def write_video(path, frames, codec="libx264", prepare=None, **options):
    """Encodes RGB arrays at 10 a second. `options` are FFmpeg's, and `prepare` may change the stream."""
    av = pytest.importorskip("av")
    quiet = {"x265-params": "log-level=none"} if codec == "libx265" else {}
    with Path(path).open("wb") as file, av.open(file, "w") as container:
        stream = container.add_stream(codec, 10, options={"crf": "12", **quiet, **options})
        stream.pix_fmt, (stream.height, stream.width) = "yuv420p", frames[0].shape[:2]
        if prepare:
            prepare(stream)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    return path


def rotation_errors(viewmats, truth):
    """Each camera's error in degrees, once the worlds are aligned."""
    found, true = np.asarray(viewmats)[:, :3, :3], np.asarray(truth)[:, :3, :3]
    u, _, v = np.linalg.svd((found.transpose(0, 2, 1) @ true).sum(0))
    cosines = (np.trace(found @ u @ v @ true.transpose(0, 2, 1), axis1=1, axis2=2) - 1) / 2
    return np.degrees(np.arccos(cosines.clip(-1, 1)))
