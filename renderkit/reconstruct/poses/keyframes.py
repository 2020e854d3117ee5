"""Choosing a video's keyframes, sharp and evenly spread over the camera's motion, and saving them."""

import warnings
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from renderkit.io.threads import background_pool, thread_count
from renderkit.io.video_reader import read_frames

# The default count: one for each 6% of the image that the motion covers, within these bounds.
_MOTION_PER_KEYFRAME, _MIN_KEYFRAMES, _MAX_KEYFRAMES = 0.06, 48, 300
# Sharpness is measured at this size, and motion at a tenth of it, where a frame moves under two pixels.
_SHARPNESS_SIDE, _MOTION_SIDE = 640, 64
# A cut or a flash counts as this much motion, and a still frame as this fraction of the mean.
_MAX_MOTION, _MIN_RELATIVE_MOTION = 0.04, 0.1
# At the ends of its window a frame must be this much sharper than the one in the middle to be chosen.
_EDGE_PENALTY = 0.3
_JPEG_QUALITY = 95


def extract_keyframes(
    video: Path, folder: Path, count: int | None, progress: Callable[[float], None]
) -> dict[Path, float]:
    """Saves the keyframes as JPEGs that are named by their frame numbers. Returns their times in seconds."""
    sharpness, motion = _measure(video, lambda done: progress(done / 2))
    if count is None:
        count = int(np.clip(motion.sum() / _MOTION_PER_KEYFRAME, _MIN_KEYFRAMES, _MAX_KEYFRAMES))
    chosen, times = set(select_keyframes(sharpness, motion, count)), {}
    with background_pool(thread_count(), backlog=thread_count()) as submit, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*damaged or cut short")  # the first pass has said so
        for number, frame in enumerate(read_frames(video)):
            if number in chosen:
                times[path := folder / f"{number:06}.jpg"] = frame.seconds
                submit(partial(frame.image().save, path, quality=_JPEG_QUALITY, subsampling="4:4:4"))
                progress((1 + len(times) / len(chosen)) / 2)
    return times


def select_keyframes(sharpness: NDArray[np.float64], motion: NDArray[np.float64], count: int) -> list[int]:
    """The sharpest frame in each of `count` windows of equal motion, or every frame if there are no more."""
    if count >= len(motion):
        return list(range(len(motion)))
    steps = np.maximum(motion, _MIN_RELATIVE_MOTION * motion.mean() + 1e-9)
    starts = np.searchsorted(np.cumsum(steps) - steps, np.arange(count) * steps.sum() / count)
    # Where the camera moves by over a window a frame, the windows that would be empty take the next frames.
    order = np.arange(count)
    starts = np.minimum(np.maximum.accumulate(starts - order), len(motion) - count) + order
    chosen = []
    for start, stop in pairwise([*starts, len(motion)]):
        offsets = (2 * np.arange(stop - start) + 1) / (stop - start) - 1
        chosen.append(int(start + np.argmax(sharpness[start:stop] * (1 - _EDGE_PENALTY * offsets**2))))
    return chosen


def _measure(
    video: Path, progress: Callable[[float], None]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Each frame's sharpness, as the variance of its Laplacian, and its motion since the frame before."""
    sharpness, motion, previous = [], [], None
    for frame in read_frames(video):
        gray = frame.gray(_SHARPNESS_SIDE).astype(np.float32)
        padded = np.pad(gray, 1, "edge")
        laplacian = padded[2:, 1:-1] + padded[:-2, 1:-1] + padded[1:-1, 2:] + padded[1:-1, :-2] - 4 * gray
        sharpness.append(laplacian.var())
        thumbnail = np.asarray(
            Image.fromarray(gray).resize((_MOTION_SIDE, _MOTION_SIDE), Image.Resampling.BOX)
        )
        thumbnail = thumbnail - thumbnail.mean()  # a change of exposure is no motion
        motion.append(0.0 if previous is None else _normal_flow(previous, thumbnail))
        previous = thumbnail
        progress(frame.fraction)
    return np.array(sharpness, np.float64), np.array(motion, np.float64)


def _normal_flow(before: NDArray[np.float32], after: NDArray[np.float32]) -> float:
    """The mean motion along the image's gradient, in image widths, by brightness constancy."""
    gradient = np.hypot(*np.gradient((before + after) / 2))
    return min(float(np.abs(after - before).sum() / (gradient.sum() + 1e-6)) / _MOTION_SIDE, _MAX_MOTION)
