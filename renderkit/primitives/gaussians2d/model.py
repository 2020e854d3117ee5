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
from renderkit.primitives.base import RenderSettings
from renderkit.primitives.base2d import Primitive2D
from renderkit.primitives.fields import ObjectSpec
from renderkit.primitives.gaussians2d.schema import Gaussians2DSpec
from renderkit.primitives.parameter import ExpActivation, ParamSpec

# The low-pass filter's sigma in output pixels, which keeps a much smaller image from aliasing: a pattern with
# the pixels' own pitch keeps under 1% of its contrast.
_FILTER_SIGMA = 0.5
# Added to a Gaussian's mass within the image, so that one far outside does not give 0 / 0.
_MIN_MASS = 1e-6


class Gaussians2D(Primitive2D):
    """A sum of anisotropic 2D Gaussians, in pixel units."""

    PARAMETERS: ClassVar[Mapping[str, ParamSpec]] = {
        "means": ParamSpec(((2,),)),
        "scales": ParamSpec(((2,),), activation=ExpActivation()),
        "angles": ParamSpec(((),)),
        "colors": ParamSpec(((3,), (1,))),
        "alphas": ParamSpec(((),)),
    }

    spec: Gaussians2DSpec
    means: Tensor
    scales: Tensor
    angles: Tensor
    colors: Tensor
    alphas: Tensor

    @classmethod
    def random_arrays(cls, spec: ObjectSpec, rng: np.random.RandomState, count: int) -> Arrays:
        assert isinstance(spec, Gaussians2DSpec) and spec.size
        spacing = math.sqrt(math.prod(spec.size) / count)
        return {
            "means": rng.uniform(0, spec.size, (count, 2)),
            "scales": 0.2 * spacing * rng.lognormal(0, 0.4, (count, 2)),
            "angles": rng.uniform(0, 180, count),
            "colors": rng.uniform(0, 1, (count, 3)),
        }

    @property
    def ends_at_canvas(self) -> bool:
        return self.spec.opaque

    def render_image(self, settings: RenderSettings) -> Tensor:
        zoom = settings.width / self.canvas[0], settings.height / self.canvas[1]
        means, angles, transform = self.means, self.angles, self.spec.transform
        if not transform.is_identity:
            means, angles = self.transform_points(means), angles + transform.rotate % 360
        if zoom != (1, 1):
            means = means * device_constant(np.array, zoom, means.device, means.dtype)
        if settings.sample_offset is not None:
            means = means - settings.sample_offset
        zoom = zoom[0] * transform.scale, zoom[1] * transform.scale
        cholesky, compensation = _project_covariances(means, self.scales, angles, zoom, settings)
        channels = self.colors if self.spec.opaque else torch.cat([self.colors, self.alphas[:, None]], 1)
        if compensation is not None:
            channels = channels * compensation[:, None]
        return ops.gaussians2d(
            means, cholesky, channels, settings.width, settings.height, cutoff=self.spec.cutoff
        )


def _project_covariances(
    means: Tensor, scales: Tensor, angles: Tensor, zoom: tuple[float, float], settings: RenderSettings
) -> tuple[Tensor, Tensor | None]:
    """The covariances' Cholesky factors in output pixels, and the colours' compensation if downscaling.

    Downscaling convolves with a low-pass filter that fades out as the zoom nears 1. That adds its variance to
    the covariance [[xx, xy], [xy, yy]], and the peak falls as the area grows. The determinant is summed from
    positive terms, as xx·yy - xy² would cancel for a needle. Float64 holds the squares of any scale.
    """
    var_u, var_v = scales.double().square().unbind(1)
    theta = torch.deg2rad(angles.double())
    cos, sin = theta.cos(), theta.sin()
    xx = zoom[0] ** 2 * (var_u * cos * cos + var_v * sin * sin)
    xy = zoom[0] * zoom[1] * (var_u - var_v) * cos * sin
    determinant = (zoom[0] * zoom[1]) ** 2 * var_u * var_v
    compensation = None
    if min(zoom) < 1:
        blur_x, blur_y = (_FILTER_SIGMA**2 * max(1 - factor**2, 0) for factor in zoom)
        yy = zoom[1] ** 2 * (var_u * sin * sin + var_v * cos * cos)
        blurred = determinant + blur_x * yy + blur_y * xx + blur_x * blur_y
        border_x = _border_compensation(means[:, 0], xx, blur_x, settings.width)
        border_y = _border_compensation(means[:, 1], yy, blur_y, settings.height)
        compensation = ((determinant / blurred).sqrt() * (border_x * border_y)).float()
        determinant, xx = blurred, xx + blur_x
    l11 = xx.sqrt()
    return torch.stack([l11, xy / l11, determinant.sqrt() / l11], 1).float(), compensation


def _border_compensation(centers: Tensor, variances: Tensor, blur: float, length: int) -> Tensor:
    """The factor that restores the mass that the filter moves off the image, which would darken its edges."""

    def mass_inside(variances: Tensor) -> Tensor:
        width = (2 * variances).sqrt()
        return torch.erf((length - centers) / width) + torch.erf(centers / width) + _MIN_MASS

    return mass_inside(variances) / mass_inside(variances + blur)
