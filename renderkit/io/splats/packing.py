"""Bit packing and quaternion quantisation, shared by the compact splat formats."""

import numpy as np
from numpy.typing import NDArray

from renderkit.io.picture import Floats

Bytes = NDArray[np.uint8]
Words = NDArray[np.uint32]

# The "smallest three" encoding of a unit quaternion: 2 bits for the index of the largest component, and 10
# for each of the others.
QUAT_FIELDS = (2, 10, 10, 10)
_OTHERS = np.array([[1, 2, 3], [0, 2, 3], [0, 1, 3], [0, 1, 2]])


def to_bytes(values: NDArray[np.floating]) -> Bytes:
    return np.asarray(np.rint(values.clip(0, 255)), np.uint8)


def _shifts(widths: tuple[int, ...]) -> Words:
    return np.array([sum(widths[at + 1 :]) for at in range(len(widths))], np.uint32)


def split_bits(words: Words, widths: tuple[int, ...]) -> list[Words]:
    """Splits each uint32 into fields of these widths, the most significant first."""
    return [
        words >> shift & np.uint32((1 << width) - 1)
        for width, shift in zip(widths, _shifts(widths), strict=True)
    ]


def join_bits(fields: NDArray[np.number], widths: tuple[int, ...]) -> Words:
    """Packs `(N, len(widths))` fields into `(N,)` uint32, the first in the most significant bits."""
    return np.asarray(np.bitwise_or.reduce(fields.astype(np.uint32) << _shifts(widths), 1))


def smallest_three(unit: NDArray[np.float64]) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """Each quaternion's largest component as an index `(N, 1)`, and the other three `(N, 3)`.

    The quaternion is negated if need be, so that the largest is positive.
    """
    largest = np.abs(unit).argmax(1)[:, None]
    sign = np.sign(np.take_along_axis(unit, largest, 1))
    return largest, sign * np.take_along_axis(unit, _OTHERS[largest[:, 0]], 1)


def unpack_quats(words: Words, values: Floats) -> Floats:
    """Decodes smallest-three quaternions, in the file's component order. `lut` decodes 10 bits."""
    largest, *codes = split_bits(words, QUAT_FIELDS)
    a, b, c = (values.take(code) for code in codes)
    quats = np.empty((len(words), 4), np.float32)
    flat, starts = quats.reshape(-1), np.arange(0, quats.size, 4)
    flat[starts + largest] = np.sqrt(np.maximum(1 - a * a - b * b - c * c, 0))
    for at, component in enumerate((a, b, c)):
        flat[starts + at + (largest <= at)] = component
    return quats
