"""Other renderers' call signatures over renderkit's kernels, so that a port changes one import."""

from renderkit.compat import gsasr, gsplat, mvp, pointops, pulsar, pytorch3d, stylenerf

__all__ = ["gsasr", "gsplat", "mvp", "pointops", "pulsar", "pytorch3d", "stylenerf"]
