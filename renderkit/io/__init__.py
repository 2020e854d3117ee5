"""Files in and out, as NumPy arrays and plain data. Nothing here imports torch."""

# Here, so that a path can be told for a splat file without importing the readers.
SPLAT_SUFFIXES = (".ply", ".splat", ".spz")
