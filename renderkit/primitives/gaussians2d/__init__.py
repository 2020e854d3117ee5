"""Additive Gaussians in the picture's plane."""
