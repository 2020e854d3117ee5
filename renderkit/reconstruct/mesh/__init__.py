"""From a fitted scene to a mesh: pipeline.py has the stages in order."""
