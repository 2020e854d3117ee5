"""Balls, blended by a softmax over their depths."""
