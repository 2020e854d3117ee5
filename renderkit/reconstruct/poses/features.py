"""SIFT features of each photo, and the measures of blur and contrast that explain a failure."""

import multiprocessing
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import numpy as np
import pycolmap
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image

from renderkit.io.captures import PosedImage, read_photo
from renderkit.io.threads import thread_count

FEATURE_SIDE = 1600
"""The longer side to which a larger photo is reduced. Keypoints, and so errors, are in those pixels."""

_MAX_FEATURES = 4096
# A third of COLMAP's threshold, for the faint texture of floors and walls.
_PEAK_THRESHOLD = 0.002
# A photo up to this size is searched at twice its size. A larger one only if it has few features otherwise.
_SMALL_SIDE, _FEW_FEATURES = 600, 300

_BLUR_SIDE, _DENOISE_SIGMA, _REBLUR_SIGMA = 640, 1.0, 3.0
_EDGE_FRACTION, _MIN_SLOPE_GAIN = 0.001, 0.01


@dataclass(frozen=True)
class Features:
    """What structure from motion needs of one photo."""

    size: tuple[int, int]
    """The width and height in which they were found."""
    keypoints: NDArray[np.float32]
    """`(N, 4)`: x, y, scale and orientation."""
    descriptors: NDArray[np.uint8]
    """`(N, 128)`, RootSIFT."""
    colors: NDArray[np.uint8]
    """`(N, 3)`, the photo at each keypoint."""
    blur: float
    """The standard deviation of the strongest edges' blur, as a fraction of the longer side or 640 pixels."""
    contrast: float
    """The height of those edges, from 0 to 1."""


def extract_features(photos: Sequence[PosedImage], progress: Callable[[float], None]) -> list[Features]:
    """Finds each photo's features, outside its mask. It takes processes, as the extractor holds the GIL."""
    found = []
    with ProcessPoolExecutor(thread_count(), multiprocessing.get_context("spawn"), _start_process) as pool:
        for features in pool.map(_extract, photos):
            found.append(features)
            progress(len(found) / len(photos))
    return found


def _start_process() -> None:
    warnings.simplefilter("ignore")  # about a photo's colours, of which the fit will warn
    pycolmap.logging.minloglevel = int(pycolmap.logging.FATAL)


def _extract(posed_image: PosedImage) -> Features:
    photo = read_photo(posed_image, FEATURE_SIDE)
    gray = Image.fromarray(photo.pixels[..., :3]).convert("L")
    is_small = max(gray.size) <= _SMALL_SIDE
    keypoints, descriptors = _sift(gray, first_octave=-1 if is_small else 0)
    if len(keypoints) < _FEW_FEATURES and not is_small:
        keypoints, descriptors = _sift(gray, first_octave=-1)
    x, y = keypoints[:, :2].astype(int).clip(0, np.subtract(gray.size, 1)).T
    keep = np.ones(len(x), bool) if photo.mask is None else photo.mask[y, x] > 127
    if photo.pixels.shape[2] == 4:
        keep &= photo.pixels[y, x, 3] > 127
    colors = photo.pixels[y, x, :3]
    return Features(gray.size, keypoints[keep], descriptors[keep], colors[keep], *measure_edges(gray))


def _sift(gray: Image.Image, first_octave: int) -> tuple[NDArray[np.float32], NDArray[np.uint8]]:
    sift = {
        "first_octave": first_octave,
        "max_num_features": _MAX_FEATURES,
        "peak_threshold": _PEAK_THRESHOLD,
    }
    extractor = pycolmap.FeatureExtractor.create(
        pycolmap.FeatureExtractionOptions(sift=sift), pycolmap.Device.cpu
    )
    keypoints, descriptors = extractor.extract_from_uint8_array(np.asarray(gray))
    matrix = pycolmap.keypoints_to_matrix(keypoints)
    largest = np.argsort(-matrix[:, 2], kind="stable")[:_MAX_FEATURES]  # COLMAP keeps whole levels
    return matrix[largest], np.array(descriptors.data).reshape(-1, 128)[largest]


def measure_edges(gray: Image.Image) -> tuple[float, float]:
    """The blur and the contrast of an image's strongest edges, as `Features` has them.

    Blurring an edge of width s again by r divides its slope by sqrt(1 + r² / s²) (Zhuo and Sim, 2011).
    Motion blurs along one direction, so the worst of four counts.
    """
    gray = gray.copy()
    gray.thumbnail((_BLUR_SIDE, _BLUR_SIDE), Image.Resampling.BOX)
    if min(gray.size) < 3:
        return 0, 0
    # The first blur, which is taken off again below, keeps noise from passing for sharp edges.
    once = _gaussian_blur(np.divide(np.asarray(gray), 255, dtype=np.float32), _DENOISE_SIGMA)
    slopes, softer = _edge_slopes(once), _edge_slopes(_gaussian_blur(once, _REBLUR_SIGMA))
    variances = _REBLUR_SIGMA**2 / np.maximum((slopes / (softer + 1e-9)) ** 2 - 1, _MIN_SLOPE_GAIN)
    blur = np.sqrt(np.maximum(variances - _DENOISE_SIGMA**2, 0)).max() / _BLUR_SIDE
    return float(blur), float(softer.max() * np.sqrt(2 * np.pi * (variances.min() + _REBLUR_SIGMA**2)))


def _edge_slopes(image: NDArray[np.float32]) -> NDArray[np.float64]:
    """The slope of the strongest edges, along x, y and both diagonals."""
    dy, dx = np.gradient(image)
    slopes = np.abs([dx, dy, (dx + dy) / np.sqrt(2), (dx - dy) / np.sqrt(2)]).reshape(4, -1)
    return np.asarray(np.quantile(slopes, 1 - _EDGE_FRACTION, axis=1), np.float64)


def _gaussian_blur(image: NDArray[np.float32], sigma: float) -> NDArray[np.float32]:
    """Blurs in floating point, which Pillow cannot."""
    radius = int(3 * sigma)
    kernel = np.exp(-0.5 * (np.arange(-radius, radius + 1, dtype=np.float32) / sigma) ** 2)
    for _ in range(2):
        padded = np.pad(image, ((radius, radius), (0, 0)), "edge")
        image = (sliding_window_view(padded, len(kernel), 0) @ (kernel / kernel.sum())).T
    return image
