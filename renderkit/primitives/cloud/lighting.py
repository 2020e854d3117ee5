"""Lambertian shading under one directional light."""

import math

import numpy as np
import torch
from torch import Tensor

from renderkit.geometry.sim3 import Float64Array, Similarity
from renderkit.geometry.tensor_math import device_constant, dot
from renderkit.primitives.base import View
from renderkit.primitives.cloud.schema import Light

# The default direction to the light, in camera space: to the camera's left, above it and behind it.
_WITH_CAMERA = (-0.4, -0.55, -0.73)


def towards_light(light: Light, view: View) -> Tensor:
    """`([B,] 3)`: the unit vector towards the light, in camera space."""
    assert view.camera
    viewmat = view.camera.viewmat
    if light.direction is None:
        return device_constant(_within, (_WITH_CAMERA, Similarity()), viewmat.device, viewmat.dtype)
    direction = device_constant(_within, (tuple(light.direction), view.frame), viewmat.device, viewmat.dtype)
    return torch.nn.functional.normalize(dot(viewmat[..., :3, :3], direction)[..., 0], dim=-1)


def _within(of: tuple[tuple[float, ...], Similarity]) -> Float64Array:
    """Normalises a world direction and rotates it into local axes. Takes (direction, local-to-world)."""
    direction, frame = of
    turned: Float64Array = (np.array(direction) / math.hypot(*direction)) @ frame.rotation_matrix()
    return turned


def lit(colors: Tensor, cosines: Tensor, light: Light) -> Tensor:
    """Shades colours with an ambient and a diffuse term. `cosines` is n·l."""
    return colors * (light.ambient + (1 - light.ambient) * cosines.clamp(0, 1))
