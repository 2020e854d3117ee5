"""Lambert's law under one distant light."""

import math

import numpy as np
import torch
from torch import Tensor

from renderkit.primitives.base import View
from renderkit.primitives.cloud.schema import Light
from renderkit.primitives.lenses import dot
from renderkit.primitives.motion import constant
from renderkit.primitives.similarity import Doubles, Similarity

# In the camera's axes: to its left, above it and behind it.
_WITH_CAMERA = (-0.4, -0.55, -0.73)


def towards_light(light: Light, view: View) -> Tensor:
    """`([B,] 3)`: a unit vector in the camera's axes."""
    assert view.camera
    viewmat = view.camera.viewmat
    if light.direction is None:
        return constant(_within, (_WITH_CAMERA, Similarity()), viewmat.device, viewmat.dtype)
    direction = constant(_within, (tuple(light.direction), view.frame), viewmat.device, viewmat.dtype)
    return torch.nn.functional.normalize(dot(viewmat[..., :3, :3], direction)[..., 0], dim=-1)


def _within(of: tuple[tuple[float, ...], Similarity]) -> Doubles:
    """A direction as a unit vector in a frame's own axes."""
    direction, frame = of
    turned: Doubles = (np.array(direction) / math.hypot(*direction)) @ frame.rotation()
    return turned


def lit(colors: Tensor, cosines: Tensor, light: Light) -> Tensor:
    return colors * (light.ambient + (1 - light.ambient) * cosines.clamp(0, 1))
