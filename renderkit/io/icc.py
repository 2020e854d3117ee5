"""Matrix/TRC ICC profiles."""

from renderkit.io.images.icc import D65, ParametricCurve, rgb_to_xyz, write_matrix_profile

__all__ = ["D65", "ParametricCurve", "rgb_to_xyz", "write_matrix_profile"]
