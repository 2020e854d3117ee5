"""Reading and writing matrix/TRC ICC profiles, as ICC.1:2022 defines them.

Pillow's LittleCMS converts only 8-bit colour, so deeper values are converted with a profile's own curves
and matrix.
"""

import struct
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np
from numpy.typing import NDArray

from renderkit.io.images.buffer import Floats

Matrix = NDArray[np.float64]
Chromaticity = tuple[float, float]

_HEADER_BYTES = 128
_LENGTH, _SPACE, _CONNECTION_SPACE, _SIGNATURE = slice(0, 4), slice(16, 20), slice(20, 24), slice(36, 40)
_FIXED_ONE = 65_536
_PARAMETER_COUNTS = (1, 3, 4, 5, 7)

D65 = (0.3127, 0.3290)
_D50_XYZ = np.array([0.9642, 1.0, 0.8249])
_BRADFORD = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])


@dataclass(frozen=True)
class ParametricCurve:
    """A tone curve from encoded to linear values: (ax + b)^gamma + e from d upwards, and cx + f below."""

    gamma: float
    a: float = 1
    b: float = 0
    c: float = 0
    d: float = 0
    e: float = 0
    f: float = 0

    def __call__(self, x: Floats) -> Floats:
        power = np.maximum(self.a * x + self.b, 0) ** self.gamma + self.e
        return np.where(x >= self.d, power, self.c * x + self.f)

    def inverse(self, linear: Floats) -> Floats:
        """The encoded values, for a continuous curve that has a linear segment, such as sRGB's."""
        power = (np.maximum(linear - self.e, 0) ** (1 / self.gamma) - self.b) / self.a
        return np.where(linear >= self.c * self.d + self.f, power, (linear - self.f) / self.c)


@dataclass(frozen=True)
class SampledCurve:
    """A tone curve from encoded to linear values, as evenly spaced samples. Past 1 it is extrapolated."""

    samples: Matrix

    def __call__(self, x: Floats) -> Floats:
        inside = np.interp(x, np.linspace(0, 1, len(self.samples)), self.samples)
        slope = (self.samples[-1] - self.samples[-2]) * (len(self.samples) - 1)
        return np.asarray(inside + slope * np.maximum(x - 1, 0), np.float32)


Curve = ParametricCurve | SampledCurve


@dataclass(frozen=True)
class MatrixProfile:
    """A matrix/TRC profile: tone curves to linear values, and then a matrix to XYZ."""

    curves: Sequence[Curve]
    """One for each channel."""
    to_xyz: Matrix
    """`(3, channels)`: from linear values to XYZ under D50."""


def color_space(profile: bytes) -> str | None:
    """The profile's colour space, such as `GRAY`, `RGB` or `CMYK`; None if the bytes are no whole profile."""
    if profile[_SIGNATURE] != b"acsp" or int.from_bytes(profile[_LENGTH]) > len(profile):
        return None
    return profile[_SPACE].decode("latin-1").strip()


def read_matrix_profile(profile: bytes) -> MatrixProfile | None:
    """The curves and matrix of a grey or RGB profile; None for one that needs lookup tables."""
    try:
        (count,) = struct.unpack_from(">I", profile, _HEADER_BYTES)
        entries = struct.iter_unpack(">4sII", profile[_HEADER_BYTES + 4 :][: 12 * count])
        tags = {name: memoryview(profile)[start : start + length] for name, start, length in entries}
        if b"A2B0" in tags or profile[_CONNECTION_SPACE] != b"XYZ ":
            return None
        if color_space(profile) == "GRAY":
            return MatrixProfile([_read_curve(tags[b"kTRC"])], _D50_XYZ[:, None])
        columns = [struct.unpack_from(">3i", tags[name], 8) for name in (b"rXYZ", b"gXYZ", b"bXYZ")]
        curves = [_read_curve(tags[name]) for name in (b"rTRC", b"gTRC", b"bTRC")]
        return MatrixProfile(curves, np.array(columns).T / _FIXED_ONE)
    except (LookupError, ValueError, ZeroDivisionError, struct.error):
        return None


def _read_curve(tag: memoryview) -> Curve:
    if bytes(tag[:4]) == b"curv":
        samples = np.frombuffer(tag, ">u2", int.from_bytes(tag[8:12]), 12)
        if len(samples) > 1:
            return SampledCurve(samples / 65_535)
        return ParametricCurve(int(samples[0]) / 256 if len(samples) else 1)
    kind = int.from_bytes(tag[8:10])
    values = [value / _FIXED_ONE for value in struct.unpack_from(f">{_PARAMETER_COUNTS[kind]}i", tag, 12)]
    if kind in (1, 2):  # these two start where ax + b is 0, and the second adds a constant throughout
        gamma, a, b, offset = (*values, 0.0)[:4]
        return ParametricCurve(gamma, a, b, 0, -b / a, offset, offset)
    return ParametricCurve(*values)


def rgb_to_xyz(primaries: Sequence[Chromaticity], white: Chromaticity) -> Matrix:
    """The matrix from linear RGB to XYZ, adapted to D50 by the Bradford transform."""
    *columns, white_xyz = (np.array([x, y, 1 - x - y]) for x, y in (*primaries, white))
    unscaled, white_xyz = np.stack(columns, 1), white_xyz / white_xyz[1]
    gains = np.diag(_BRADFORD @ _D50_XYZ / (_BRADFORD @ white_xyz))
    adapted: Matrix = np.linalg.inv(_BRADFORD) @ gains @ _BRADFORD @ unscaled
    return adapted * np.linalg.solve(unscaled, white_xyz)


def write_matrix_profile(name: str, to_xyz: Matrix, curve: Curve) -> bytes:
    """Serialises a version 4 RGB display profile, with one tone curve for all three channels."""

    def s15_fixed16(values: Sequence[float] | Matrix) -> bytes:
        return np.rint(np.multiply(values, _FIXED_ONE)).astype(">i4").tobytes()

    def text_tag(string: str) -> bytes:
        encoded = string.encode("utf-16-be")
        return struct.pack(">4s4xII4sII", b"mluc", 1, 12, b"enUS", len(encoded), 28) + encoded

    tags = {
        b"desc": text_tag(name),
        b"cprt": text_tag("No copyright"),
        b"wtpt": b"XYZ \0\0\0\0" + s15_fixed16(_D50_XYZ),
    }
    if isinstance(curve, ParametricCurve):
        trc = struct.pack(">4s4xH2x", b"para", 4) + s15_fixed16(astuple(curve))
    else:
        samples = np.rint(curve.samples * 65_535).astype(">u2")
        trc = struct.pack(">4s4xI", b"curv", len(samples)) + samples.tobytes()
    for channel, column in zip((b"r", b"g", b"b"), to_xyz.T, strict=True):
        tags[channel + b"XYZ"] = b"XYZ \0\0\0\0" + s15_fixed16(column)
        tags[channel + b"TRC"] = trc
    table, data, start = struct.pack(">I", len(tags)), b"", _HEADER_BYTES + 4 + 12 * len(tags)
    for signature, tag in tags.items():
        table += struct.pack(">4sII", signature, start + len(data), len(tag))
        data += tag + bytes(-len(tag) % 4)
    header = struct.pack(
        ">I4xI12s6H4s28x", start + len(data), 0x04000000, b"mntrRGB XYZ ", 2000, 1, 1, 0, 0, 0, b"acsp"
    )
    return (header + s15_fixed16(_D50_XYZ)).ljust(_HEADER_BYTES, b"\0") + table + data
