"""Fitting an image for a .g2d file: rate-aware steps, rate control and quantisation."""
