"""The viewer: a browser moves the camera, and is sent the images that the kernels render."""
