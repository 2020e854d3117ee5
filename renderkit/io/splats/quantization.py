"""Bit packing and quaternion quantisation, shared by the compact splat formats."""

import numpy as np
from numpy.typing import NDArray

from renderkit.io.images.buffer import Floats

Uint8Array = NDArray[np.uint8]
Uint32Array = NDArray[np.uint32]

# The "smallest three" encoding of a unit quaternion: 2 bits for the index of the largest component, and 10
# for each of the others.
QUAT_BITS = (2, 10, 10, 10)
_OTHER_COMPONENTS = np.array([[1, 2, 3], [0, 2, 3], [0, 1, 3], [0, 1, 2]])


def round_to_uint8(values: NDArray[np.floating]) -> Uint8Array:
    return np.asarray(np.rint(values.clip(0, 255)), np.uint8)


def _bit_offsets(widths: tuple[int, ...]) -> Uint32Array:
    return np.array([sum(widths[index + 1 :]) for index in range(len(widths))], np.uint32)


def unpack_bit_fields(words: Uint32Array, widths: tuple[int, ...]) -> list[Uint32Array]:
    """Splits each uint32 into fields of these widths, the most significant first."""
    return [
        words >> shift & np.uint32((1 << width) - 1)
        for width, shift in zip(widths, _bit_offsets(widths), strict=True)
    ]


def pack_bit_fields(fields: NDArray[np.number], widths: tuple[int, ...]) -> Uint32Array:
    """Packs `(N, len(widths))` fields into `(N,)` uint32, the first in the most significant bits."""
    return np.asarray(np.bitwise_or.reduce(fields.astype(np.uint32) << _bit_offsets(widths), 1))


def smallest_three(unit_quats: NDArray[np.float64]) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """Each quaternion's largest component as an index `(N, 1)`, and the other three `(N, 3)`.

    The quaternion is negated if need be, so that the largest is positive.
    """
    largest = np.abs(unit_quats).argmax(1)[:, None]
    sign = np.sign(np.take_along_axis(unit_quats, largest, 1))
    return largest, sign * np.take_along_axis(unit_quats, _OTHER_COMPONENTS[largest[:, 0]], 1)


def unpack_quats(words: Uint32Array, lut: Floats) -> Floats:
    """Decodes smallest-three quaternions, in the file's component order. `lut` decodes 10 bits."""
    largest, *codes = unpack_bit_fields(words, QUAT_BITS)
    return expand_smallest_three(largest, *(lut.take(code) for code in codes))


def expand_smallest_three(largest: NDArray[np.integer], a: Floats, b: Floats, c: Floats) -> Floats:
    """Unit quaternions from the index of the largest component, and the other three in order."""
    quats = np.empty((len(largest), 4), np.float32)
    flat, starts = quats.reshape(-1), np.arange(0, quats.size, 4)
    flat[starts + largest] = np.sqrt(np.maximum(1 - a * a - b * b - c * c, 0))
    for index, component in enumerate((a, b, c)):
        flat[starts + index + (largest <= index)] = component
    return quats
