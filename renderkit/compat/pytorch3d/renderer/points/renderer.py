"""The point renderer: a rasteriser and then a compositor, as one call of `ops.points` where it can be."""

import numbers
from typing import Any

import torch
from torch import Tensor

from renderkit import ops
from renderkit.compat.pytorch3d.renderer.points.compositor import AlphaCompositor, NormWeightedCompositor
from renderkit.compat.pytorch3d.renderer.points.rasterize_points import pixel_radii
from renderkit.compat.pytorch3d.renderer.points.rasterizer import PointsRasterizer

_FUSED_MODES = {AlphaCompositor: "alpha", NormWeightedCompositor: "norm"}


class PointsRenderer(torch.nn.Module):
    """Renders clouds with features to `(N, H, W, C)`. A fragment's alpha is `1 - dists / radius²`."""

    def __init__(self, rasterizer: Any, compositor: Any) -> None:
        super().__init__()
        self.rasterizer, self.compositor = rasterizer, compositor

    def forward(self, point_clouds: Any, **kwargs: Any) -> Tensor:
        features = point_clouds.features_padded()
        if features is None:
            raise ValueError("point_clouds: they have no features to render")
        settings = kwargs.get("raster_settings", self.rasterizer.raster_settings)
        if not self._can_fuse():
            return self._render_in_steps(point_clouds, settings.radius, kwargs)
        points, camera = self.rasterizer.op_inputs(point_clouds, settings.image_size, kwargs)
        radii = pixel_radii(point_clouds, points, camera, settings.radius)
        mode = _FUSED_MODES[type(self.compositor)]
        background = self.compositor.background(features.shape[2], points.device, kwargs)
        return ops.points(points, radii, features, camera, mode, settings.points_per_pixel, background).color

    def _can_fuse(self) -> bool:
        """Whether both steps are the stock ones, with no hook that waits for their calls."""
        return (
            type(self.rasterizer).forward is PointsRasterizer.forward
            and type(self.compositor) in _FUSED_MODES
            and not any(
                step._forward_hooks or step._forward_pre_hooks for step in (self.rasterizer, self.compositor)
            )
        )

    def _render_in_steps(self, clouds: Any, radius: Any, kwargs: dict[str, Any]) -> Tensor:
        fragments = self.rasterizer(clouds, **kwargs)
        idx = fragments.idx.long()
        if not isinstance(radius, numbers.Real):
            radius = torch.as_tensor(radius, dtype=torch.float32, device=idx.device)
            if radius.ndim:  # each fragment's own, and 1 for the index -1
                packed = radius.flatten()[clouds.padded_to_packed_idx()]
                radius = torch.nn.functional.pad(packed, (0, 1), value=1.0)[idx]
        alphas = 1 - fragments.dists / radius**2
        images: Tensor = self.compositor(
            idx.permute(0, 3, 1, 2), alphas.permute(0, 3, 1, 2), clouds.features_packed().T, **kwargs
        )
        return images.permute(0, 2, 3, 1)


class PulsarPointsRenderer:
    """A name that renderkit lacks. It imports, as programs copy the imports of PyTorch3D's tutorial."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("renderkit lacks PulsarPointsRenderer; see Pulsar in its docs/porting.md")
