"""Fitting one object in space to a capture: photos with known cameras."""
