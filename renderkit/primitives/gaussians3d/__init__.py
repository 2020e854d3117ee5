"""Gaussian splats: Gaussians in space, blended from front to back."""
