"""Additive 2D Gaussians in the image plane."""
