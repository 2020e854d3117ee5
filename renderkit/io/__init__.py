"""Files in and out, as NumPy arrays and plain data. Nothing here imports torch."""
