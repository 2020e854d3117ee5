"""Point clouds, drawn as discs that face the camera."""
