"""Optimising a scene to match a target, and the run folder that results."""
