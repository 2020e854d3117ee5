"""SPZ's quantisation of each attribute, and the conversion between its coordinate systems."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from renderkit.geometry.quaternions import normalize_quats
from renderkit.io.picture import Floats
from renderkit.io.splats.model import MIN_SCALE, Y0, Splats, coefficients
from renderkit.io.splats.packing import QUAT_FIELDS, Bytes, join_bits, smallest_three, to_bytes, unpack_quats

# SH keeps 5 bits in band 1 and 4 in the others, as in Niantic's writer.
_WRITTEN_STEPS = np.array([8] * 9 + [16] * 36, np.float32)
_COLOR_SCALE = 0.15 / Y0
LEAST_LOG_SCALE, _SCALE_STEPS = -10, 16
_QUAT_SIGN, _QUAT_STEP = 512, math.sqrt(0.5) / 511

_CODES = np.arange(256)
_OPACITIES = (_CODES / 255).astype(np.float32)
_COLORS = (0.5 + (_CODES / 255 - 0.5) / _COLOR_SCALE).astype(np.float32)
_SCALES = np.exp(_CODES / _SCALE_STEPS + LEAST_LOG_SCALE).astype(np.float32)
_QUAT_VALUES = np.outer([_QUAT_STEP, -_QUAT_STEP], np.arange(_QUAT_SIGN)).astype(np.float32).ravel()


@dataclass(frozen=True)
class Signs:
    """The signs that convert each array from a file's coordinate system to the PLY's, and back."""

    means: Floats
    quats: Floats
    harmonics: Floats
    """One sign for each coefficient and channel."""

    def apply(self, splats: Splats) -> None:
        """Flips the arrays in place. The flip is its own inverse."""
        splats.means[:] *= self.means
        splats.quats[:] *= self.quats
        splats.harmonics[:] *= self.harmonics.reshape(-1, 3)[: splats.harmonics.shape[1]]


def is_z_vertical(axes: str) -> bool:
    return axes[2] in "ud"


def signs_of(axes: str) -> Signs:
    """The flip from axes such as `rub` to a PLY's `rdf`, or to `rfu` if their z is vertical."""
    wanted = "rfu" if is_z_vertical(axes) else "rdf"
    x, y, z = (1 if have == want else -1 for have, want in zip(axes, wanted, strict=True))
    # Each SH basis function takes the signs of the coordinates in which it is odd.
    harmonics = [y, z, x, x * y, y * z, 1, x * z, 1, y, x * y * z, y, z, x, z, x]
    signs = [x, y, z], [1, y * z, x * z, x * y], np.repeat(harmonics, 3)
    return Signs(*(np.array(values, np.float32) for values in signs))


@dataclass(frozen=True)
class Stream:
    """One attribute's byte stream."""

    array: str
    """The name of the array in `Splats`."""
    width: int
    """Bytes for each splat."""
    decode: Callable[[Bytes, Floats], object]
    """Takes `(N, width)` bytes, and fills those rows of the array."""


def streams(version: int, degree: int, fraction_bits: int, signs: Signs) -> list[Stream]:
    """The streams that a file of this version and SH degree has, in its order."""

    def half_means(data: Bytes, out: Floats) -> None:
        np.multiply(data.view("<f2"), signs.means, out=out)

    def fixed_means(data: Bytes, out: Floats) -> None:
        low, middle, high = data.reshape(-1, 3).T
        whole = high.view(np.int8).astype(np.int32) << 16 | middle.astype(np.int32) << 8 | low
        np.multiply(whole.reshape(-1, 3), signs.means * 0.5**fraction_bits, out=out, dtype=np.float32)

    def xyz_quats(data: Bytes, out: Floats) -> None:
        xyz = data / np.float32(127.5) - 1
        out[:, 0] = np.sqrt(np.maximum(1 - np.einsum("ij,ij->i", xyz, xyz), 0))
        np.multiply(xyz, signs.quats[1:], out=out[:, 1:])

    def packed_quats(data: Bytes, out: Floats) -> None:
        np.multiply(np.roll(unpack_quats(data.view("<u4")[:, 0], _QUAT_VALUES), 1, 1), signs.quats, out=out)

    def harmonics(data: Bytes, out: Floats) -> None:
        flat = out.reshape(len(out), -1)
        flat[:] = (data[:, : flat.shape[1]] ^ 128).view(np.int8)
        flat *= signs.harmonics[: flat.shape[1]] / 128

    def look_up(table: Floats) -> Callable[[Bytes, Floats], object]:
        return lambda data, out: table.take(data.reshape(out.shape), out=out, mode="clip")

    every = [
        Stream("means", 6, half_means) if version == 1 else Stream("means", 9, fixed_means),
        Stream("opacities", 1, look_up(_OPACITIES)),
        Stream("colors", 3, look_up(_COLORS)),
        Stream("scales", 3, look_up(_SCALES)),
        Stream("quats", 3, xyz_quats) if version <= 2 else Stream("quats", 4, packed_quats),
        Stream("harmonics", 3 * coefficients(degree), harmonics),
    ]
    return [stream for stream in every if stream.width]


def encode(part: Splats, fraction_bits: int, signs: Signs) -> list[NDArray[np.unsignedinteger]]:
    """Quantises a block of splats into the streams of version 3. The positions must fit in 24 bits."""
    whole = np.rint(part.means * signs.means * 2**fraction_bits).astype("<i4")
    largest, others = smallest_three(np.roll(normalize_quats(part.quats) * signs.quats, -1, 1))
    codes = np.rint(np.abs(others) / _QUAT_STEP) + _QUAT_SIGN * (others < 0)
    flat = part.harmonics.reshape(part.count, -1)
    steps = _WRITTEN_STEPS[: flat.shape[1]]
    return [
        whole.reshape(-1, 1).view(np.uint8)[:, :3],
        to_bytes(255 * part.opacities),
        to_bytes(255 * (0.5 + (part.colors - 0.5) * _COLOR_SCALE)),
        to_bytes((np.log(np.maximum(part.scales, MIN_SCALE)) - LEAST_LOG_SCALE) * _SCALE_STEPS),
        join_bits(np.hstack([largest, codes]), QUAT_FIELDS).astype("<u4"),
        to_bytes(np.rint(128 * flat * signs.harmonics[: flat.shape[1]] / steps) * steps + 128),
    ]
