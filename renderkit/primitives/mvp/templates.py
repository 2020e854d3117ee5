"""The procedural templates (`ball`, `box`, `noise`), and baked self-shadowing. Nothing here imports torch."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

# The opacity that a ray would accumulate through the centre of each, were it not to stop at 1.
_OPACITY = {"ball": 1.2, "box": 40.0, "noise": 2.6}
# `noise` is a ball whose surface is displaced by fractal value noise, with octaves of these many cells a
# side. Each octave's amplitude is this factor times the last's.
_OCTAVES, _PERSISTENCE = (4, 8, 16, 32), 0.6
_CORE_RADIUS, _DISPLACEMENT = 0.72, 0.2
# Light comes from +z, +y and -x. For each: the grid's axis, whether it runs against that, and its intensity.
_LIGHTS = (-3, True, 0.55), (-2, True, 0.9), (-1, False, 0.3)
# The light on a box's faces: those towards -x, -y and -z, and then the others.
_FACE_LIGHTS = (0.5, 0.0, 0.15), (0.3, 1.0, 0.75)
# The optical depth of the densest column, so that the shadows look the same at any density.
_SHADOW_DEPTH = 5.0


def procedural_templates(
    names: Sequence[str], scales: Floats, resolution: int, seed: int, shadow: float
) -> Floats:
    """Builds `(N, R, R, R, 2)` grey and density. The faces are empty, so that silhouettes have gradients."""
    axis = np.linspace(-1, 1, resolution, dtype=np.float32)
    z, y, x = axis[:, None, None], axis[:, None], axis
    radius = np.sqrt(x * x + y * y + z * z)
    kinds = np.broadcast_to(np.array(names), len(scales))
    templates = np.empty((len(scales), *radius.shape, 2), np.float32)
    for kind in set(kinds.tolist()):
        if kind == "noise":
            density = _displaced_ball(radius, _value_noise(int((kinds == kind).sum()), resolution, seed))
        elif kind == "ball":
            density = np.square(np.maximum(1 - radius * radius, 0)) * (15 / 16)
        else:
            density = (np.maximum(np.maximum(abs(x), abs(y)), abs(z)) < 1) * np.float32(0.5)
        templates[kinds == kind, ..., 1] = _OPACITY[kind] * density
        templates[kinds == kind, ..., 0] = (
            _flat_shade(scales[kinds == kind], axis, shadow)
            if kind == "box"
            else self_shadow(density, shadow if kind == "noise" else 0)  # a ball glows
        )
    templates[..., 1] /= scales.min(1)[:, None, None, None]
    return templates


def _flat_shade(scales: Floats, axis: Floats, shadow: float) -> Floats:
    """Flat-shades boxes: a voxel is as bright as its nearest face.

    The depth of a ray's first sample then does not show.
    """
    coords = np.stack(np.meshgrid(axis, axis, axis, indexing="ij")[::-1], -1)
    inner = 1 + (axis[1] - axis[0]) / 2  # so an edge goes to the larger of its faces
    nearest = ((inner - abs(coords)) * scales[:, None, None, None]).argmin(-1)[..., None]
    lights = np.where(coords < 0, _FACE_LIGHTS[0], _FACE_LIGHTS[1]).astype(np.float32)
    brightness: Floats = 1 - shadow + shadow * np.take_along_axis(lights[None], nearest, -1)[..., 0]
    return brightness


def _value_noise(count: int, resolution: int, seed: int) -> Floats:
    """`(count, R, R, R)` fractal value noise, with a mean of 0 and a standard deviation of about 1.

    A box's noise does not depend on how many boxes follow it.
    """
    total = np.zeros((count, resolution, resolution, resolution), np.float32)
    for octave, cells in enumerate(cells for cells in _OCTAVES if cells <= resolution):
        # RandomState's stream is frozen across versions.
        values = (
            np.random.RandomState([seed, octave]).normal(size=(count, *[cells + 1] * 3)).astype(np.float32)
        )
        hat = np.maximum(1 - abs(np.linspace(0, cells, resolution)[:, None] - np.arange(cells + 1)), 0)
        smoothstep = (hat * hat * (3 - 2 * hat)).astype(np.float32)
        for _ in range(3):
            values = np.tensordot(values, smoothstep, (1, 1))
        total += _PERSISTENCE**octave * values
    total -= total.mean((1, 2, 3), keepdims=True)
    return total


def _displaced_ball(radius: Floats, noise: Floats) -> Floats:
    """The density of a ball whose radius is displaced by the noise."""
    inside = np.clip(2 * (_CORE_RADIUS + _DISPLACEMENT * noise - radius), 0, 1)
    density: Floats = inside * np.clip(5 * (1 - radius), 0, 1)
    return density


def self_shadow(density: Floats, shadow: float) -> Floats:
    """Each voxel's brightness under self-shadowing, from 1 - `shadow` to 1. `density` is `(..., Z, Y, X)`."""
    light = np.zeros_like(density)
    for axis, backwards, intensity in _LIGHTS if shadow else ():
        from_light = np.flip(density, axis) if backwards else density
        depth = from_light.cumsum(axis)
        depth *= -_SHADOW_DEPTH / np.maximum(depth.max((-3, -2, -1), keepdims=True), 1e-30)
        np.exp(depth, out=depth)
        depth *= intensity
        light += np.flip(depth, axis) if backwards else depth
    brightness: Floats = 1 - shadow + shadow * light.clip(max=1)
    return brightness
