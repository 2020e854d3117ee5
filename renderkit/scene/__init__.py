"""Scenes: the YAML schema, loading, camera framing, and compositing the objects into one image."""
