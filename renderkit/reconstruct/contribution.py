"""What each splat contributes to a set of views, from one backward pass of the rasteriser for each view.

Two identities make that so. The sum over pixels of a splat's blend weight times e is the gradient of a dummy
colour channel whose image gradient is e. And a pixel is linear in a splat's alpha, so removing the splat
changes it by minus its derivative by log opacity; under an image gradient of random signs, the square of that
gradient is an unbiased estimate of the sum of those changes' squares (Hutchinson's estimator).
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from renderkit.geometry.camera_math import camera_position
from renderkit.ops import Camera, Frame
from renderkit.ops.gaussians3d import DEFAULT_FAR, Gaussians, ProjectedGaussians, render_split_sh
from renderkit.ops.gaussians3d_pipeline import DEPTH_COLUMN, OPACITY_COLUMN, rasterize_binned
from renderkit.reconstruct.run_cameras import RunCamera

# A view is sampled at up to this many pixels, or at this many for each splat if that is more.
_MAX_PIXELS, _PIXELS_PER_SPLAT = 2**17, 0.25
# In the fit's units.
_NEAR = 0.02
# As csrc/gaussians3d/splat.h has it. The logarithm is to base 2.
_LOG_OPACITY_COLUMN = OPACITY_COLUMN - 2
# An orthonormal basis of RGB. A view takes the first axis and one of the others, which frees a third channel.
_LUMA, *_CHROMAS = (np.divide(axis, np.linalg.norm(axis)) for axis in ((1, 1, 1), (1, -1, 0), (1, 1, -2)))
# A pixel has a surface from this alpha on, and a splat hides it from within this fraction of its depth.
_MIN_SURFACE_ALPHA, _MAX_DEPTH_FRACTION = 0.3, 0.85


class Contribution(NamedTuple):
    """Each splat's contribution to the views. Every array is `(N,)`."""

    pixels: Tensor
    """Its blend weights' sum over all the views."""
    views: Tensor
    """The effective number of views that this is spread over: (Σw)² / Σw²."""
    best_view: Tensor
    """The index of the view that has the most of it."""
    error: Tensor
    """The mean squared error that removing it alone would cause."""


class Occlusion(NamedTuple):
    """How each splat hides a surface that lies behind it in the views. Both arrays are `(N,)`."""

    fraction: Tensor
    """Of its weight over the surface, the fraction in views where it is well in front."""
    error: Tensor
    """The mean squared change that removing it alone would make there."""


@dataclass(frozen=True)
class Views:
    """Cameras in the splats' coordinates, and the RGB background that they see."""

    cameras: Sequence[RunCamera]
    background: Sequence[float]
    progress: Callable[[float, str], None]
    stage: str = ""
    """The name under which a pass over the views is reported."""

    def centers(self, device: torch.device) -> Tensor:
        centers = np.stack([camera_position(camera.viewmat) for camera in self.cameras])
        return torch.tensor(centers, dtype=torch.float32, device=device)

    def contribution(self, gaussians: Gaussians) -> Contribution:
        total, squares, best, error = gaussians.means.new_zeros(4, len(gaussians.means))
        best_view = torch.zeros_like(total, dtype=torch.int64)
        for index, view in enumerate(self._sample(gaussians)):
            chroma = math.sqrt(len(_CHROMAS)) * _CHROMAS[index % len(_CHROMAS)]
            image_grad = view.random_signs(3)
            image_grad[..., 2] = 1
            errors, sums, _ = view.backward(gaussians, np.stack([_LUMA, chroma, np.zeros(3)]), image_grad)
            weights = sums[:, 2]
            total += weights
            squares += weights.square()
            error += errors
            best_view.masked_fill_(weights > best, index)
            best = best.maximum(weights)
        views = total.square() / squares.clamp(min=torch.finfo(squares.dtype).tiny)
        return Contribution(total, views, best_view, error / len(self.cameras))

    def occlusion(self, gaussians: Gaussians, is_surface: Tensor) -> Occlusion:
        """How the splats hide the surface that those of the mask `is_surface` make by themselves."""
        surface = with_mask(gaussians._replace(sh_rest=gaussians.sh_rest[:, :0]), is_surface)
        over, in_front, error = gaussians.means.new_zeros(3, len(gaussians.means))
        for view in self._sample(gaussians):
            _, alpha, depth = view.render(surface)
            alpha = alpha * (alpha > _MIN_SURFACE_ALPHA)
            planes = alpha * view.random_signs(1)[..., 0], alpha, alpha / depth.clamp(min=view.near)
            basis = np.stack([_LUMA, np.zeros(3), np.zeros(3)])
            errors, sums, depths = view.backward(gaussians, basis, torch.stack(planes, 2))
            hides = depths * sums[:, 2] < _MAX_DEPTH_FRACTION * sums[:, 1]
            over += sums[:, 1]
            in_front += sums[:, 1] * hides
            error += errors * hides
        return Occlusion(in_front / over.clamp(min=torch.finfo(over.dtype).tiny), error / len(self.cameras))

    def images(self, gaussians: Gaussians) -> Iterator[Tensor]:
        """Each view's colours, over the background."""
        for view in self._sample(gaussians):
            color, alpha, _ = view.render(gaussians)
            yield (color + (1 - alpha[..., None]) * view.background).clamp(0, 1)

    def _sample(self, gaussians: Gaussians) -> Iterator["_SampledView"]:
        new, max_pixels = (
            gaussians.means.new_tensor,
            max(_MAX_PIXELS, _PIXELS_PER_SPLAT * len(gaussians.means)),
        )
        generator = torch.Generator(gaussians.means.device).manual_seed(0)
        for index, photo in enumerate(self.cameras):
            self.progress(index / len(self.cameras), self.stage)
            zoom = min(math.sqrt(max_pixels / math.prod(photo.size)), 1)
            width, height = (math.ceil(zoom * side) for side in photo.size)
            camera = Camera(
                new(photo.viewmat), new(photo.K * [[zoom], [zoom], [1]]), width, height, photo.model
            )
            blur = gaussians.blur * zoom**2  # so that the pixels are samples of the photo's own image
            yield _SampledView(camera, _NEAR * photo.unit, blur, new(self.background), generator)


class _SampledView(NamedTuple):
    camera: Camera
    near: float
    blur: float
    background: Tensor
    generator: torch.Generator

    def random_signs(self, channels: int) -> Tensor:
        signs = self.background.new_empty(self.camera.height, self.camera.width, channels)
        return signs.random_(2, generator=self.generator) * 2 - 1

    def render(self, gaussians: Gaussians) -> Frame:
        return render_split_sh(gaussians._replace(blur=self.blur), self.camera, self.near)

    def backward(
        self, gaussians: Gaussians, basis: np.ndarray, image_grad: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Backpropagates `(H, W, 3)` through an image whose channels are the rows of `basis` in RGB.

        Returns:
            The square of each splat's gradient by log opacity, over the image's values; its sums of blend
            weight times the image gradient, `(N, 3)`; and its depth.
        """
        splats = ProjectedGaussians([gaussians._replace(blur=self.blur)], self.camera, self.near, DEFAULT_FAR)
        colors = (splats.colors - self.background) @ self.background.new_tensor(basis).T
        inputs = splats.geometry.requires_grad_(), colors.requires_grad_()
        with torch.enable_grad():
            image = rasterize_binned((*inputs, splats.tile_lists, None), splats.size)[0]
        geometry_grad, sums = torch.autograd.grad(image, inputs, image_grad)
        errors = (geometry_grad[:, _LOG_OPACITY_COLUMN] / math.log(2)).square() / image.numel()
        return errors, sums, splats.geometry.detach()[:, DEPTH_COLUMN]


def with_mask(gaussians: Gaussians, keep: Tensor) -> Gaussians:
    """The same rows, of which those that are not kept are transparent."""
    return gaussians._replace(opacities=gaussians.opacities * keep)


def select_rows(gaussians: Gaussians, rows: Tensor) -> Gaussians:
    return Gaussians._make(value[rows] if isinstance(value, Tensor) else value for value in gaussians)
