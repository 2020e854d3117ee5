"""The `nn.Module` of a hash grid and its MLP decoder."""

import math
from collections.abc import Mapping
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from renderkit import ops
from renderkit.io.tensors import Arrays
from renderkit.primitives.base import Tensors, View
from renderkit.primitives.fields import ObjectSpec
from renderkit.primitives.goal import Goal
from renderkit.primitives.hashgrid.layout import laid_out
from renderkit.primitives.hashgrid.schema import Spec
from renderkit.primitives.parameter import Parameter
from renderkit.primitives.plane import PlanePrimitive

# The features per level and the MLP's width, for grids that are generated or fitted.
FEATURES, HIDDEN_UNITS = 2, 32
# In a generated grid, features fall as this power of the resolution, which gives a cloudy image.
_SMOOTHNESS, _CONTRAST = 0.8, 0.3
# Samples are decoded this many at a time: on a CPU they then stay in the cache.
_STRIP = {"cpu": 2**15, "cuda": 2**22}
# An image smaller than the canvas is supersampled, with up to this many samples along each side of a pixel.
_MOST_SUBSAMPLES = 16


class Model(PlanePrimitive):
    """A 2D neural field: a multiresolution hash encoding, decoded by an MLP with one hidden ReLU layer."""

    PARAMETERS: ClassVar[Mapping[str, Parameter]] = {
        "table": Parameter((("features",),), rate=0.05),
        "hidden_weights": Parameter((("inputs",),), rate=0.015),
        "hidden_biases": Parameter(((),), rate=0.015),
        "output_weights": Parameter((("units",),), rate=0.02),  # these two times the target's peak
        "output_biases": Parameter(((),), rate=0.02),
    }

    spec: Spec
    table: Tensor
    hidden_weights: Tensor
    hidden_biases: Tensor
    output_weights: Tensor
    output_biases: Tensor

    @classmethod
    def generate(cls, spec: ObjectSpec, draw: np.random.RandomState, count: int) -> Arrays:
        assert isinstance(spec, Spec)
        spec = laid_out(spec, count)
        assert spec.growth and spec.offsets
        strengths = spec.growth ** (-_SMOOTHNESS * np.arange(spec.levels))
        strengths *= math.sqrt(spec.levels) / np.linalg.norm(strengths)
        arrays = random_decoder(draw, spec.levels, 3)
        arrays["output_weights"] *= _CONTRAST
        arrays["output_biases"] += 0.5
        by_row = np.repeat([0, *strengths], np.diff([0, *spec.offsets]))
        return {**arrays, "table": draw.normal(size=(count, FEATURES)) * by_row[:, None]}

    @classmethod
    def completed(cls, spec: ObjectSpec, arrays: Tensors) -> Self:
        assert isinstance(spec, Spec)
        if missing := [key for key in spec.ARRAYS if key not in arrays]:
            raise ValueError(f"needs the decoder's {', '.join(missing)}")
        spec = laid_out(spec, len(arrays["table"]))
        units, channels = len(arrays["hidden_biases"]), len(arrays["output_biases"])
        if not 1 <= channels <= 4:
            raise ValueError(f"output_biases: expected 1 to 4 channels, got {channels}")
        inputs = spec.levels * arrays["table"].shape[1]
        for key, shape in (("hidden_weights", (units, inputs)), ("output_weights", (channels, units))):
            if arrays[key].shape != shape:
                raise ValueError(f"{key}: expected shape {shape}, got {tuple(arrays[key].shape)}")
        return cls(spec, arrays)

    def extent(self) -> list[list[float]] | None:
        return [[0, 0], list(self.canvas)]

    def draw(self, view: View) -> Tensor:
        (x, across), (y, down) = map(self._axis, self.canvas, (view.width, view.height))
        strips = y.split(max(_STRIP[x.device.type] // (len(x) * down), 1) * down)
        with torch.autocast(x.device.type, enabled=False):
            parts = [
                self._decode(torch.stack(torch.meshgrid(x, rows, indexing="xy"), -1), across, down)
                for rows in strips
            ]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _axis(self, own: int, pixels: int) -> tuple[Tensor, int]:
        """Sample coordinates along one axis, and the samples per pixel. The canvas's longer side is 1."""
        each = min(math.ceil(own / pixels), _MOST_SUBSAMPLES)
        steps = torch.arange(pixels * each, dtype=torch.float32, device=self.table.device) + 0.5
        return steps * (own / max(self.canvas) / (pixels * each)), each

    def _decode(self, places: Tensor, across: int, down: int) -> Tensor:
        """Evaluates the field at `(H, W, 2)` coordinates, and averages each pixel's samples."""
        spec = self.spec
        assert spec.offsets and spec.growth
        features = ops.hashgrid(places, self.table, spec.offsets, spec.growth, spec.base_resolution)
        hidden = functional.linear(features, self.hidden_weights, self.hidden_biases).relu()
        values: Tensor = functional.linear(hidden, self.output_weights, self.output_biases)
        if across * down > 1:
            values = values.unflatten(1, (-1, across)).unflatten(0, (-1, down)).mean((1, 3))
        return values

    def rate_units(self, goal: Goal) -> Tensors:
        units = goal.units[:, 0] if len(goal.units) == len(self.output_biases) else goal.units[:1, 0]
        return {"output_weights": units, "output_biases": units[:, 0]}


def random_decoder(draw: np.random.RandomState, levels: int, channels: int) -> Arrays:
    """Random MLP weights, scaled so that the outputs vary about as much as the features do."""
    inputs = levels * FEATURES
    output_weights = draw.normal(0, math.sqrt(2 / HIDDEN_UNITS), (channels, HIDDEN_UNITS))
    return {
        "hidden_weights": draw.normal(0, math.sqrt(1 / inputs), (HIDDEN_UNITS, inputs)),
        "hidden_biases": np.zeros(HIDDEN_UNITS),
        "output_weights": output_weights - output_weights.mean(1, keepdims=True),
        "output_biases": np.zeros(channels),
    }
