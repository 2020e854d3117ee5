"""A colour map for colouring a point cloud by height."""

import numpy as np
import torch
from torch import Tensor

from renderkit.geometry.axes import Axis
from renderkit.primitives.cloud.neighbors import subsample

# From low to high: blue, teal, green, yellow and coral. Each stands out from black and from white, also in
# the shade.
_COLORMAP = np.array(
    [[0.27, 0.36, 0.85], [0.16, 0.66, 0.84], [0.36, 0.82, 0.52], [0.97, 0.85, 0.3], [0.98, 0.45, 0.3]]
)
# The colour map spans these percentiles, so that a few outliers do not use up its range.
_PERCENTILES = (2, 98)


def height_colors(positions: Tensor, up: Axis) -> Tensor:
    """`(N, 3)`: each point's colour by its height along `up`. A level cloud gets the middle colour."""
    heights = positions[:, "xyz".index(up[-1])].double() * (-1 if up[0] == "-" else 1)
    low, high = np.percentile(subsample(heights).numpy(), _PERCENTILES) if len(heights) else (0, 0)
    normalized = (heights - low) / (high - low) if high > low else (1 + (heights - low).sign()) / 2
    stops = np.linspace(0, 1, len(_COLORMAP))
    channels = [np.interp(normalized.numpy(), stops, channel) for channel in _COLORMAP.T]
    return torch.from_numpy(np.stack(channels, 1, dtype=np.float32))
