"""SPZ's quantisation of each attribute, and the conversion between its coordinate systems."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from renderkit.geometry.quaternions import normalize_quats
from renderkit.io.images.buffer import Floats
from renderkit.io.splats.data import MIN_SCALE, SH_C0, Splats, sh_rest_count
from renderkit.io.splats.quantization import (
    QUAT_BITS,
    Uint8Array,
    pack_bit_fields,
    round_to_uint8,
    smallest_three,
    unpack_quats,
)

# SH keeps 5 bits in band 1 and 4 in the others, as in Niantic's writer.
_SH_BUCKET_SIZES = np.array([8] * 9 + [16] * 36, np.float32)
_COLOR_SCALE = 0.15 / SH_C0
MIN_LOG_SCALE, _SCALE_STEPS = -10, 16
_QUAT_SIGN_BIT, _QUAT_STEP = 512, math.sqrt(0.5) / 511

_CODES = np.arange(256)
_OPACITY_LUT = (_CODES / 255).astype(np.float32)
_COLOR_LUT = (0.5 + (_CODES / 255 - 0.5) / _COLOR_SCALE).astype(np.float32)
_SCALE_LUT = np.exp(_CODES / _SCALE_STEPS + MIN_LOG_SCALE).astype(np.float32)
_QUAT_LUT = np.outer([_QUAT_STEP, -_QUAT_STEP], np.arange(_QUAT_SIGN_BIT)).astype(np.float32).ravel()


@dataclass(frozen=True)
class AxisFlip:
    """The signs that convert each array from a file's coordinate system to the PLY's, and back."""

    means: Floats
    quats: Floats
    sh: Floats
    """One sign for each coefficient and channel."""

    def apply(self, splats: Splats) -> None:
        """Flips the arrays in place. The flip is its own inverse."""
        splats.means[:] *= self.means
        splats.quats[:] *= self.quats
        splats.harmonics[:] *= self.sh.reshape(-1, 3)[: splats.harmonics.shape[1]]


def is_z_vertical(axes: str) -> bool:
    return axes[2] in "ud"


def flip_to_ply_axes(axes: str) -> AxisFlip:
    """The flip from axes such as `rub` to a PLY's `rdf`, or to `rfu` if their z is vertical."""
    target = "rfu" if is_z_vertical(axes) else "rdf"
    x, y, z = (1 if have == want else -1 for have, want in zip(axes, target, strict=True))
    # Each SH basis function takes the signs of the coordinates in which it is odd.
    sh = [y, z, x, x * y, y * z, 1, x * z, 1, y, x * y * z, y, z, x, z, x]
    signs = [x, y, z], [1, y * z, x * z, x * y], np.repeat(sh, 3)
    return AxisFlip(*(np.array(values, np.float32) for values in signs))


@dataclass(frozen=True)
class Stream:
    """One attribute's byte stream."""

    array: str
    """The name of the array in `Splats`."""
    width: int
    """Bytes for each splat."""
    decode: Callable[[Uint8Array, Floats], object]
    """Takes `(N, width)` bytes, and fills those rows of the array."""


def stream_layout(version: int, degree: int, fractional_bits: int, flip: AxisFlip) -> list[Stream]:
    """The streams that a file of this version and SH degree has, in its order."""

    def decode_half_means(data: Uint8Array, out: Floats) -> None:
        np.multiply(data.view("<f2"), flip.means, out=out)

    def decode_fixed_means(data: Uint8Array, out: Floats) -> None:
        low, middle, high = data.reshape(-1, 3).T
        fixed_point = high.view(np.int8).astype(np.int32) << 16 | middle.astype(np.int32) << 8 | low
        np.multiply(fixed_point.reshape(-1, 3), flip.means * 0.5**fractional_bits, out=out, dtype=np.float32)

    def decode_first_three(data: Uint8Array, out: Floats) -> None:
        xyz = data / np.float32(127.5) - 1
        out[:, 0] = np.sqrt(np.maximum(1 - np.einsum("ij,ij->i", xyz, xyz), 0))
        np.multiply(xyz, flip.quats[1:], out=out[:, 1:])

    def decode_smallest_three(data: Uint8Array, out: Floats) -> None:
        np.multiply(np.roll(unpack_quats(data.view("<u4")[:, 0], _QUAT_LUT), 1, 1), flip.quats, out=out)

    def decode_sh(data: Uint8Array, out: Floats) -> None:
        flat = out.reshape(len(out), -1)
        flat[:] = (data[:, : flat.shape[1]] ^ 128).view(np.int8)
        flat *= flip.sh[: flat.shape[1]] / 128

    def lut_decoder(table: Floats) -> Callable[[Uint8Array, Floats], object]:
        return lambda data, out: table.take(data.reshape(out.shape), out=out, mode="clip")

    layout = [
        Stream("means", 6, decode_half_means) if version == 1 else Stream("means", 9, decode_fixed_means),
        Stream("opacities", 1, lut_decoder(_OPACITY_LUT)),
        Stream("colors", 3, lut_decoder(_COLOR_LUT)),
        Stream("scales", 3, lut_decoder(_SCALE_LUT)),
        Stream("quats", 3, decode_first_three) if version <= 2 else Stream("quats", 4, decode_smallest_three),
        Stream("harmonics", 3 * sh_rest_count(degree), decode_sh),
    ]
    return [stream for stream in layout if stream.width]


def encode_streams(part: Splats, fractional_bits: int, flip: AxisFlip) -> list[NDArray[np.unsignedinteger]]:
    """Quantises a block of splats into the streams of version 3. The positions must fit in 24 bits."""
    fixed_point = np.rint(part.means * flip.means * 2**fractional_bits).astype("<i4")
    largest, others = smallest_three(np.roll(normalize_quats(part.quats) * flip.quats, -1, 1))
    codes = np.rint(np.abs(others) / _QUAT_STEP) + _QUAT_SIGN_BIT * (others < 0)
    flat = part.harmonics.reshape(part.count, -1)
    buckets = _SH_BUCKET_SIZES[: flat.shape[1]]
    return [
        fixed_point.reshape(-1, 1).view(np.uint8)[:, :3],
        round_to_uint8(255 * part.opacities),
        round_to_uint8(255 * (0.5 + (part.colors - 0.5) * _COLOR_SCALE)),
        round_to_uint8((np.log(np.maximum(part.scales, MIN_SCALE)) - MIN_LOG_SCALE) * _SCALE_STEPS),
        pack_bit_fields(np.hstack([largest, codes]), QUAT_BITS).astype("<u4"),
        round_to_uint8(np.rint(128 * flat * flip.sh[: flat.shape[1]] / buckets) * buckets + 128),
    ]
