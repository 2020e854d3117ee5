"""Other renderers' call signatures over renderkit's kernels, so that changing one import is the whole port."""

from renderkit.compat import gsasr

__all__ = ["gsasr"]
