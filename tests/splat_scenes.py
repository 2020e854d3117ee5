"""Synthetic 3D Gaussians, and measurements of their images."""

import numpy as np
import torch


def splat_arrays(count=40, degree=0, seed=0):
    """The arrays of a `gaussians3d` block, within about 1 of the origin."""
    rng = np.random.default_rng(seed)
    arrays = {
        "means": rng.uniform(-0.6, 0.6, (count, 3)),
        "quats": rng.normal(size=(count, 4)),
        "scales": rng.uniform(0.04, 0.2, (count, 3)),
        "opacities": rng.uniform(0.3, 0.9, count),
        "colors": rng.uniform(0.3, 0.9, (count, 3)),
    }
    if degree:
        arrays["harmonics"] = rng.normal(0, 0.2, (count, (degree + 1) ** 2 - 1, 3))
    return arrays


def centroid(weights):
    """The weighted centre of an `(H, W)` image, as (x, y) in pixels."""
    weights = torch.as_tensor(weights).detach().cpu().double()
    rows, columns = (torch.arange(length) + 0.5 for length in weights.shape)
    return [float((weights * at).sum() / weights.sum()) for at in (columns, rows[:, None])]


def covered_box(alpha, threshold=0.1):
    """The covered pixels' bounding box (left, top, right, bottom), as fractions of the image."""
    rows, columns = np.nonzero(torch.as_tensor(alpha).detach().cpu().numpy() > threshold)
    height, width = alpha.shape
    return columns.min() / width, rows.min() / height, (columns.max() + 1) / width, (rows.max() + 1) / height


def assert_fills(alpha, fraction=0.7):
    """Asserts that the subject is not cropped, and spans that fraction of the width or the height."""
    left, top, right, bottom = covered_box(alpha)
    assert min(left, top) > 0 and max(right, bottom) < 1, (left, top, right, bottom)
    assert max(right - left, bottom - top) > fraction, (left, top, right, bottom)


def assert_same_frame(actual, expected, tolerance=5e-3):
    """Asserts that two frames match. The tolerance lets one Gaussian cross the op's alpha threshold."""
    assert expected.alpha.max() > 0.5
    for output in (lambda f: f.color, lambda f: f.alpha, lambda f: f.depth * f.alpha / expected.depth.max()):
        error = (output(actual) - output(expected)).abs()
        assert error.max() < tolerance
        assert error.mean() < tolerance / 100
