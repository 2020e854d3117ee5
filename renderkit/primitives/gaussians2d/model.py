"""The `nn.Module` of 2D Gaussians, with the low-pass filter that antialiases a downscaled render."""

import math
from collections.abc import Mapping
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from renderkit import ops
from renderkit.geometry.tensor_math import device_constant
from renderkit.io.tensors import Arrays
from renderkit.ops.native import kernels
from renderkit.primitives.base import Limits, Tensors, View
from renderkit.primitives.fields import ObjectSpec
from renderkit.primitives.gaussians2d.schema import Spec
from renderkit.primitives.goal import Goal
from renderkit.primitives.parameter import LogSpace, Parameter
from renderkit.primitives.plane import PlanePrimitive

# The low-pass filter's sigma in output pixels, which keeps a much smaller image from aliasing: a pattern with
# the pixels' own pitch keeps under 1% of its contrast.
_FILTER_SIGMA = 0.5
# Added to a Gaussian's mass within the image, so that one far outside does not give 0 / 0.
_FAR_OUTSIDE = 1e-6
# In the target's pixels.
_MOST_SIGMA = 1e9
_SCALE_PER_COLOR: float = kernels.gaussians2d.scale_per_color


class Model(PlanePrimitive):
    """A sum of anisotropic 2D Gaussians, in pixel units."""

    PARAMETERS: ClassVar[Mapping[str, Parameter]] = {
        "means": Parameter(((2,),), rate=0.05),  # in sigmas
        "scales": Parameter(((2,),), rate=0.035, space=LogSpace()),
        "angles": Parameter(((),), rate=3.0),
        "colors": Parameter(((3,), (1,)), rate=0.004),
        "alphas": Parameter(((),), rate=0.004),
    }

    spec: Spec
    means: Tensor
    scales: Tensor
    angles: Tensor
    colors: Tensor
    alphas: Tensor

    @classmethod
    def generate(cls, spec: ObjectSpec, draw: np.random.RandomState, count: int) -> Arrays:
        assert isinstance(spec, Spec) and spec.size
        spacing = math.sqrt(math.prod(spec.size) / count)
        return {
            "means": draw.uniform(0, spec.size, (count, 2)),
            "scales": 0.2 * spacing * draw.lognormal(0, 0.4, (count, 2)),
            "angles": draw.uniform(0, 180, count),
            "colors": draw.uniform(0, 1, (count, 3)),
        }

    def draw(self, view: View) -> Tensor:
        zoom = view.width / self.canvas[0], view.height / self.canvas[1]
        means: Tensor = self.means
        if zoom != (1, 1):
            means = means * device_constant(np.array, zoom, means.device, means.dtype)
        cholesky, dimming = _footprints(means, self.scales, self.angles, zoom, view)
        channels = self.colors if self.spec.opaque else torch.cat([self.colors, self.alphas[:, None]], 1)
        if dimming is not None:
            channels = channels * dimming[:, None]
        return ops.gaussians2d(means, cholesky, channels, view.width, view.height, cutoff=self.spec.cutoff)

    def rate_units(self, goal: Goal) -> Tensors:
        # As in the fused step: in an HDR target, a colour's step is proportional to its own magnitude.
        brightest = self.colors.detach().abs().amax(1, keepdim=True)
        return {
            "means": self.scales.detach().prod(1, keepdim=True).sqrt(),
            "colors": (_SCALE_PER_COLOR * brightest).clamp_(goal.level * goal.peak, goal.peak),
        }

    def limits(self, goal: Goal) -> Limits:
        target_pixel = math.sqrt(math.prod(self.canvas) / math.prod(goal.size))
        return {"scales": (self.spec.min_sigma * target_pixel, _MOST_SIGMA * target_pixel)}


def _footprints(
    means: Tensor, scales: Tensor, angles: Tensor, zoom: tuple[float, float], view: View
) -> tuple[Tensor, Tensor | None]:
    """The covariances' Cholesky factors in output pixels, and the colours' compensation if downscaling.

    Downscaling convolves with a low-pass filter that fades out as the zoom nears 1. That adds its variance to
    the covariance [[xx, xy], [xy, yy]], and the peak falls as the area grows. The determinant is summed from
    positive terms, as xx·yy - xy² would cancel for a needle. Float64 holds the squares of any scale.
    """
    first, second = scales.double().square().unbind(1)
    turn = torch.deg2rad(angles.double())
    cos, sin = turn.cos(), turn.sin()
    xx = zoom[0] ** 2 * (first * cos * cos + second * sin * sin)
    xy = zoom[0] * zoom[1] * (first - second) * cos * sin
    determinant = (zoom[0] * zoom[1]) ** 2 * first * second
    dimming = None
    if min(zoom) < 1:
        blur_x, blur_y = (_FILTER_SIGMA**2 * max(1 - factor**2, 0) for factor in zoom)
        yy = zoom[1] ** 2 * (first * sin * sin + second * cos * cos)
        blurred = determinant + blur_x * yy + blur_y * xx + blur_x * blur_y
        spill = _spill(means[:, 0], xx, blur_x, view.width) * _spill(means[:, 1], yy, blur_y, view.height)
        dimming, determinant, xx = ((determinant / blurred).sqrt() * spill).float(), blurred, xx + blur_x
    l11 = xx.sqrt()
    return torch.stack([l11, xy / l11, determinant.sqrt() / l11], 1).float(), dimming


def _spill(centres: Tensor, variances: Tensor, blur: float, length: int) -> Tensor:
    """The factor that restores the mass that the filter moves off the image, which would darken its edges."""

    def inside(variances: Tensor) -> Tensor:
        width = (2 * variances).sqrt()
        return torch.erf((length - centres) / width) + torch.erf(centres / width) + _FAR_OUTSIDE

    return inside(variances) / inside(variances + blur)
