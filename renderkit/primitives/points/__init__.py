"""Point clouds, rendered as discs that face the camera."""
