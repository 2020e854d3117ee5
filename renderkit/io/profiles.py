"""Colour management."""

from renderkit.io.images.profiles import (
    SRGB_CURVE,
    convert_colors,
    count_out_of_gamut,
    image_to_srgb,
    in_one_color_space,
    levels_to_srgb,
    profile_name,
    same_color_space,
    to_linear_srgb,
    to_srgb,
)

__all__ = [
    "SRGB_CURVE",
    "convert_colors",
    "count_out_of_gamut",
    "image_to_srgb",
    "in_one_color_space",
    "levels_to_srgb",
    "profile_name",
    "same_color_space",
    "to_linear_srgb",
    "to_srgb",
]
