"""Scenes: their YAML form, building them, and drawing their objects into one picture."""
