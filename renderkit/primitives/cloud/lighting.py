"""Lambert's law under one distant light."""

import math

import numpy as np
import torch
from torch import Tensor

from renderkit.geometry.sim3 import Float64Array, Similarity
from renderkit.geometry.tensor_math import device_constant, dot
from renderkit.primitives.base import View
from renderkit.primitives.cloud.schema import Light

# In the camera's axes: to its left, above it and behind it.
_WITH_CAMERA = (-0.4, -0.55, -0.73)


def towards_light(light: Light, view: View) -> Tensor:
    """`([B,] 3)`: a unit vector in the camera's axes."""
    assert view.camera
    viewmat = view.camera.viewmat
    if light.direction is None:
        return device_constant(_within, (_WITH_CAMERA, Similarity()), viewmat.device, viewmat.dtype)
    direction = device_constant(_within, (tuple(light.direction), view.frame), viewmat.device, viewmat.dtype)
    return torch.nn.functional.normalize(dot(viewmat[..., :3, :3], direction)[..., 0], dim=-1)


def _within(of: tuple[tuple[float, ...], Similarity]) -> Float64Array:
    """A direction as a unit vector in a frame's own axes."""
    direction, frame = of
    turned: Float64Array = (np.array(direction) / math.hypot(*direction)) @ frame.rotation_matrix()
    return turned


def lit(colors: Tensor, cosines: Tensor, light: Light) -> Tensor:
    return colors * (light.ambient + (1 - light.ambient) * cosines.clamp(0, 1))
