"""Lambertian shading under one directional light."""

import math

import numpy as np
import torch
from torch import Tensor

from renderkit.geometry.sim3 import Float64Array, Similarity
from renderkit.geometry.tensor_math import device_constant, dot
from renderkit.primitives.base import RenderSettings
from renderkit.primitives.cloud.schema import Light

# The default direction to the light, in camera space: to the camera's left, above it and behind it.
_DEFAULT_DIRECTION = (-0.4, -0.55, -0.73)


def light_direction(light: Light, settings: RenderSettings) -> Tensor:
    """`([B,] 3)`: the unit vector towards the light, in camera space."""
    assert settings.camera
    viewmat = settings.camera.viewmat
    if light.direction is None:
        return device_constant(
            _local_direction, (_DEFAULT_DIRECTION, Similarity()), viewmat.device, viewmat.dtype
        )
    direction = device_constant(
        _local_direction, (tuple(light.direction), settings.to_world), viewmat.device, viewmat.dtype
    )
    return torch.nn.functional.normalize(dot(viewmat[..., :3, :3], direction)[..., 0], dim=-1)


def _local_direction(key: tuple[tuple[float, ...], Similarity]) -> Float64Array:
    """Normalises a world direction and rotates it into local axes. Takes (direction, local-to-world)."""
    direction, to_world = key
    rotated: Float64Array = (np.array(direction) / math.hypot(*direction)) @ to_world.rotation_matrix()
    return rotated


def shade_lambert(colors: Tensor, cosines: Tensor, light: Light) -> Tensor:
    """Shades colours with an ambient and a diffuse term. `cosines` is n·l."""
    return colors * (light.ambient + (1 - light.ambient) * cosines.clamp(0, 1))
