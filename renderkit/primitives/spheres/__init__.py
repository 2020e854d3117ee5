"""Spheres, blended by a softmax over their depths as in Pulsar."""
