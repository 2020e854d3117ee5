"""The viewer: a browser moves the camera, and is sent the pictures that the kernels draw."""
