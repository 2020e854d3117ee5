"""The compositors of a `PointsRenderer`, which add a background to `compositing.py`."""

from typing import Any

import torch
from torch import Tensor

from renderkit.compat.pytorch3d.renderer.compositing import alpha_composite, norm_weighted_sum


class _Compositor(torch.nn.Module):
    def __init__(self, background_color: Any = None) -> None:
        """The background fills the pixels with no fragment: a number, C values, or C - 1 and then a 1."""
        super().__init__()
        self.background_color = background_color

    def background(self, channels: int, device: torch.device, kwargs: dict[str, Any]) -> Tensor | None:
        """The background as `(channels,)`. A `background_color` in `kwargs` stands in for this one's."""
        color = kwargs.get("background_color", self.background_color)
        if color is None:
            return None
        color = torch.as_tensor(color, dtype=torch.float32, device=device)
        if color.shape not in ((), (channels,), (channels - 1,)):
            raise ValueError(
                f"background_color: expected a number, or {channels} or {channels - 1} values for the "
                f"features, got shape {tuple(color.shape)}"
            )
        if color.shape == (channels - 1,):
            return torch.nn.functional.pad(color, (0, 1), value=1.0)
        return color.expand(channels)

    def _fill_background(self, fragments: Tensor, images: Tensor, kwargs: dict[str, Any]) -> Tensor:
        color = self.background(images.shape[1], images.device, kwargs)
        return images if color is None else torch.where(fragments[:, :1] < 0, color[:, None, None], images)


class AlphaCompositor(_Compositor):
    """Composites fragments with `alpha_composite`."""

    def forward(self, fragments: Tensor, alphas: Tensor, ptclds: Tensor, **kwargs: Any) -> Tensor:
        return self._fill_background(fragments, alpha_composite(fragments, alphas, ptclds), kwargs)


class NormWeightedCompositor(_Compositor):
    """Composites fragments with `norm_weighted_sum`."""

    def forward(self, fragments: Tensor, alphas: Tensor, ptclds: Tensor, **kwargs: Any) -> Tensor:
        return self._fill_background(fragments, norm_weighted_sum(fragments, alphas, ptclds), kwargs)
