"""Files in and out, as NumPy arrays and plain data. Nothing here imports torch."""

from typing import Literal

# Here, so that a path's kind of file can be told without importing the readers.
HEIF_SUFFIXES = (".heic", ".heif")
PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".exr", ".gif", ".bmp", *HEIF_SUFFIXES)
SPLAT_SUFFIXES = (".ply", ".splat", ".spz")
TEXT_CLOUD_SUFFIXES = (".xyz", ".pts", ".csv", ".tsv", ".txt", ".asc", ".xyzrgb", ".xyzn")
CLOUD_SUFFIXES = (".ply", ".pcd", ".las", ".laz", *TEXT_CLOUD_SUFFIXES)
VOLUME_SUFFIXES = (".npy",)

DEFAULT_BLUR = 0.3
"""The variance of the screen-space filter, in square pixels, that most trainers of splats use."""

SpzAxes = Literal["rub", "rdf"]
"""An SPZ file's axes: right, up, back, as its documents say, or right, down, forward, as in a PLY."""
USUAL_SPZ_AXES: SpzAxes = "rub"
