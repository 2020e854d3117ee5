"""The `nn.Module` of a hash grid and its MLP decoder."""

import math
from collections.abc import Mapping
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from renderkit import ops
from renderkit.geometry.tensor_math import device_constant
from renderkit.io.tensors import Arrays
from renderkit.primitives.base import RenderSettings, Tensors
from renderkit.primitives.base2d import Primitive2D
from renderkit.primitives.fields import ObjectSpec
from renderkit.primitives.hashgrid.layout import resolve_layout
from renderkit.primitives.hashgrid.schema import HashGridSpec
from renderkit.primitives.parameter import ParamSpec

# The features per level and the MLP's width, for grids that are generated or fitted.
FEATURES, HIDDEN_UNITS = 2, 32
# In a generated grid, features fall as this power of the resolution, which gives a cloudy image.
_SMOOTHNESS, _CONTRAST = 0.8, 0.3
# Samples are decoded this many at a time: on a CPU they then stay in the cache.
_CHUNK_SIZE = {"cpu": 2**15, "cuda": 2**22}
# An image smaller than the canvas is supersampled, with up to this many samples along each side of a pixel.
_MAX_SUPERSAMPLING = 16


class HashGrid(Primitive2D):
    """A 2D neural field: a multiresolution hash encoding, decoded by an MLP with one hidden ReLU layer."""

    PARAMETERS: ClassVar[Mapping[str, ParamSpec]] = {
        "table": ParamSpec((("features",),)),
        "hidden_weights": ParamSpec((("inputs",),)),
        "hidden_biases": ParamSpec(((),)),
        "output_weights": ParamSpec((("units",),)),
        "output_biases": ParamSpec(((),)),
    }

    spec: HashGridSpec
    table: Tensor
    hidden_weights: Tensor
    hidden_biases: Tensor
    output_weights: Tensor
    output_biases: Tensor

    @classmethod
    def random_arrays(cls, spec: ObjectSpec, rng: np.random.RandomState, count: int) -> Arrays:
        assert isinstance(spec, HashGridSpec)
        spec = resolve_layout(spec, count)
        assert spec.growth and spec.offsets
        amplitudes = spec.growth ** (-_SMOOTHNESS * np.arange(spec.levels))
        amplitudes *= math.sqrt(spec.levels) / np.linalg.norm(amplitudes)
        arrays = random_decoder(rng, spec.levels, 3)
        arrays["output_weights"] *= _CONTRAST
        arrays["output_biases"] += 0.5
        by_row = np.repeat([0, *amplitudes], np.diff([0, *spec.offsets]))
        return {**arrays, "table": rng.normal(size=(count, FEATURES)) * by_row[:, None]}

    @classmethod
    def from_arrays(cls, spec: ObjectSpec, arrays: Tensors) -> Self:
        assert isinstance(spec, HashGridSpec)
        if missing := [key for key in spec.ARRAYS if key not in arrays]:
            raise ValueError(f"needs the decoder's {', '.join(missing)}")
        spec = resolve_layout(spec, len(arrays["table"]))
        units, channels = len(arrays["hidden_biases"]), len(arrays["output_biases"])
        if not 1 <= channels <= 4:
            raise ValueError(f"output_biases: expected 1 to 4 channels, got {channels}")
        inputs = spec.levels * arrays["table"].shape[1]
        for key, shape in (("hidden_weights", (units, inputs)), ("output_weights", (channels, units))):
            if arrays[key].shape != shape:
                raise ValueError(f"{key}: expected shape {shape}, got {tuple(arrays[key].shape)}")
        return cls(spec, arrays)

    def extra_repr(self) -> str:
        return (
            f"{super().extra_repr()}, levels={self.spec.levels}, features={self.table.shape[1]}, "
            f"hidden_units={len(self.hidden_biases)}"
        )

    def aabb(self) -> list[list[float]] | None:
        return [[0, 0], list(self.canvas)]

    def render_image(self, settings: RenderSettings) -> Tensor:
        (x, samples_x), (y, samples_y) = map(
            self._sample_axis, self.canvas, (settings.width, settings.height)
        )
        strips = y.split(max(_CHUNK_SIZE[x.device.type] // (len(x) * samples_y), 1) * samples_y)
        with torch.autocast(x.device.type, enabled=False):
            chunks = [
                self._decode(torch.stack(torch.meshgrid(x, rows, indexing="xy"), -1), samples_x, samples_y)
                for rows in strips
            ]
        return chunks[0] if len(chunks) == 1 else torch.cat(chunks)

    def _sample_axis(self, canvas_pixels: int, pixels: int) -> tuple[Tensor, int]:
        """Sample coordinates along one axis, and the samples per pixel. The canvas's longer side is 1."""
        per_pixel = min(math.ceil(canvas_pixels / pixels / self.spec.transform.scale), _MAX_SUPERSAMPLING)
        steps = torch.arange(pixels * per_pixel, dtype=torch.float32, device=self.table.device) + 0.5
        return steps * (canvas_pixels / max(self.canvas) / (pixels * per_pixel)), per_pixel

    def _decode(self, coords: Tensor, samples_x: int, samples_y: int) -> Tensor:
        """Evaluates the field at `(H, W, 2)` coordinates, and averages each pixel's samples."""
        spec = self.spec
        assert spec.offsets and spec.growth
        if not spec.transform.is_identity:  # past the canvas, a pixel that it partly covers takes its edge
            side = max(self.canvas)
            coords = (self.transform_points(coords * side, inverse=True) / side).clamp(min=0)
            coords = coords.minimum(
                device_constant(np.array, self.canvas, coords.device, coords.dtype) / side
            )
        features = ops.hashgrid(coords, self.table, spec.offsets, spec.growth, spec.base_resolution)
        hidden = functional.linear(features, self.hidden_weights, self.hidden_biases).relu()
        values: Tensor = functional.linear(hidden, self.output_weights, self.output_biases)
        if samples_x * samples_y > 1:
            values = values.unflatten(1, (-1, samples_x)).unflatten(0, (-1, samples_y)).mean((1, 3))
        return values


def random_decoder(rng: np.random.RandomState, levels: int, channels: int) -> Arrays:
    """Random MLP weights, scaled so that the outputs vary about as much as the features do."""
    inputs = levels * FEATURES
    output_weights = rng.normal(0, math.sqrt(2 / HIDDEN_UNITS), (channels, HIDDEN_UNITS))
    return {
        "hidden_weights": rng.normal(0, math.sqrt(1 / inputs), (HIDDEN_UNITS, inputs)),
        "hidden_biases": np.zeros(HIDDEN_UNITS),
        "output_weights": output_weights - output_weights.mean(1, keepdims=True),
        "output_biases": np.zeros(channels),
    }
