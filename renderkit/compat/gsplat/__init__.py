"""gsplat's API (Ye et al., 2025) over renderkit's kernels."""

from renderkit.compat.gsplat.rendering import rasterization

__all__ = ["rasterization"]
