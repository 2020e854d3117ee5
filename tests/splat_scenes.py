"""Made-up 3D Gaussians, and measurements of their pictures."""

import numpy as np
import torch


def cloud(count=40, degree=0, seed=0):
    """The arrays of a `gaussians3d` block, within about 1 of the origin."""
    draw = np.random.default_rng(seed)
    block = {
        "means": draw.uniform(-0.6, 0.6, (count, 3)),
        "quats": draw.normal(size=(count, 4)),
        "scales": draw.uniform(0.04, 0.2, (count, 3)),
        "opacities": draw.uniform(0.3, 0.9, count),
        "colors": draw.uniform(0.3, 0.9, (count, 3)),
    }
    if degree:
        block["harmonics"] = draw.normal(0, 0.2, (count, (degree + 1) ** 2 - 1, 3))
    return block


def centroid(weights):
    """(x, y) in pixels of an `(H, W)` picture."""
    weights = torch.as_tensor(weights).detach().cpu().double()
    rows, columns = (torch.arange(length) + 0.5 for length in weights.shape)
    return [float((weights * at).sum() / weights.sum()) for at in (columns, rows[:, None])]


def covered_box(alpha, least=0.1):
    """Left, top, right and bottom of what is covered, as shares of the picture."""
    rows, columns = np.nonzero(torch.as_tensor(alpha).detach().cpu().numpy() > least)
    height, width = alpha.shape
    return columns.min() / width, rows.min() / height, (columns.max() + 1) / width, (rows.max() + 1) / height


def assert_fills(alpha, share=0.7):
    """The subject is whole, and spans that share of the width or the height."""
    left, top, right, bottom = covered_box(alpha)
    assert min(left, top) > 0 and max(right, bottom) < 1, (left, top, right, bottom)
    assert max(right - left, bottom - top) > share, (left, top, right, bottom)


def assert_same_frame(actual, wanted, tolerance=5e-3):
    """The tolerance lets one Gaussian fall on either side of the op's alpha threshold."""
    assert wanted.alpha.max() > 0.5
    for plane in (lambda f: f.color, lambda f: f.alpha, lambda f: f.depth * f.alpha / wanted.depth.max()):
        error = (plane(actual) - plane(wanted)).abs()
        assert error.max() < tolerance
        assert error.mean() < tolerance / 100
