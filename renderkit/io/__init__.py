"""Files in and out, as NumPy arrays and plain data. Only writing a SOG imports torch."""

from typing import Literal

VOLUME_SUFFIXES = (".npy",)

DEFAULT_BLUR = 0.3
"""The variance of the screen-space filter, in square pixels, that most trainers of splats use."""

SpzAxes = Literal["rub", "rdf"]
"""An SPZ file's axes: right, up, back, as its documents say, or right, down, forward, as in a PLY."""
DEFAULT_SPZ_AXES: SpzAxes = "rub"
