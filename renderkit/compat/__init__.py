"""Other renderers' call signatures over renderkit's kernels, so that a port changes one import."""

from renderkit.compat import gsasr, gsplat, pointops, pulsar

__all__ = ["gsasr", "gsplat", "pointops", "pulsar"]
